"""The formulas against verl's, on random padded batches with holes in their masks."""

from itertools import product
from types import SimpleNamespace

import pytest
import torch

from spmd_rl.algorithms import advantages, losses
from spmd_rl.algorithms.correction import accepted, importance_weights, weight_totals
from spmd_rl.algorithms.covariance import pick_tokens
from spmd_rl.algorithms.estimator import AdvantageEstimator
from spmd_rl.algorithms.kl import adapted_kl_coef, kl_estimate
from spmd_rl.algorithms.sequences import discounted_sums, sequence_sums
from spmd_rl.columns import to_batch
from spmd_rl.compat.verl.keys import VALUES
from spmd_rl.config.rejection import rejection_rules
from spmd_rl.config.schema import (
    ActorConfig,
    AlgorithmConfig,
    CorrectionConfig,
    KlControlConfig,
    OverlongConfig,
    PolicyLossConfig,
)
from spmd_rl.engine.corrector import Corrector
from spmd_rl.engine.micro_batch import MicroBatch
from spmd_rl.metrics import Metrics
from spmd_rl.types import Group, Score, Sequence, Task, Trajectory

pytestmark = pytest.mark.verl
GROUPS, WIDTH = torch.tensor([0, 0, 0, 0, 1, 2, 2, 3, 3, 3]), 23
MODES = ("token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm")
CLIPS = {"clip_ratio_low": 0.15, "clip_ratio_high": 0.28, "clip_ratio_c": 2.0}
COVARIANCE = {"clip_cov_ratio": 0.06, "clip_cov_lb": 0.1, "clip_cov_ub": 2.0, "kl_cov_ratio": 0.1, "ppo_kl_coef": 0.7}
ALONE = SimpleNamespace(gather=lambda value: [value])


@pytest.fixture(scope="module")
def verl():
    from verl.trainer.ppo import core_algos

    return core_algos


@pytest.fixture(scope="module")
def helper():
    from verl.trainer.ppo import rollout_corr_helper

    return rollout_corr_helper


class Batch:
    groups = GROUPS

    def __init__(self, seed):
        torch.manual_seed(seed)
        is_inside = torch.arange(WIDTH) < torch.randint(1, WIDTH + 1, (len(GROUPS), 1))
        self.trained = is_inside & ((torch.rand(is_inside.shape) < 0.7) | (torch.arange(WIDTH) == 0))
        self.mask, self.lengths = self.trained.float(), self.trained.sum(1)

    def random(self, scale=1.0):
        """For verl, and flat for us."""
        padded = torch.randn(self.mask.shape) * scale * self.mask
        return padded, padded[self.trained]

    def aggregated(self, values, mode):
        lengths = self.lengths.repeat_interleave(self.lengths)
        return (values * losses.token_weights(mode, lengths, len(values), len(GROUPS), WIDTH)).sum()


@pytest.fixture(params=range(5))
def batch(request):
    return Batch(request.param)


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-5)


def whitened(values):
    return advantages.whiten(values, advantages.moments(values[:7]) + advantages.moments(values[7:]))


@pytest.mark.parametrize(
    ("name", "estimator", "options"),
    [
        ("grpo", advantages.grpo, {}),
        ("grpo", advantages.centred, {"norm_adv_by_std_in_grpo": False}),
        ("rloo", advantages.rloo, {}),
        ("opo", advantages.opo, {}),
        ("reinforce_plus_plus_baseline", advantages.centred, {}),
    ],
)
def test_group_estimators(verl, batch, name, estimator, options):
    # In 64ths: verl takes a group's mean in float32, and dividing by a small std would magnify its rounding.
    padded, flat = ((64 * values).round() / 64 for values in batch.random())
    theirs = verl.get_adv_estimator_fn(name)(padded, batch.mask, GROUPS.numpy(), **options)[0]
    ours = advantages.by_group(estimator, sequence_sums(flat, batch.lengths), batch.lengths, GROUPS)
    ours = ours.repeat_interleave(batch.lengths)
    assert_close(whitened(ours) if "baseline" in name else ours, theirs[batch.trained])


def test_token_estimators(verl, batch):
    (rewards, flat), (values, flat_values), greedy = batch.random(), batch.random(), torch.randn(len(GROUPS))
    theirs = verl.compute_reinforce_plus_plus_outcome_advantage(rewards, batch.mask, SimpleNamespace(gamma=0.9))[0]
    assert_close(whitened(discounted_sums(flat, batch.lengths, 0.9)), theirs[batch.trained])
    theirs = verl.compute_remax_outcome_advantage(rewards, greedy, batch.mask)[0]
    against_greedy = flat.index_add(0, batch.lengths.cumsum(0) - 1, -greedy)
    assert_close(discounted_sums(against_greedy, batch.lengths, 1), theirs[batch.trained])
    theirs, returns = verl.compute_gae_advantage_return(rewards, values, batch.mask, 0.97, 0.8)
    ours = advantages.gae(flat, flat_values, batch.lengths, 0.97, 0.8)
    assert_close((whitened(ours), ours + flat_values), (theirs[batch.trained], returns[batch.trained]))


def estimated(batch, scores, tokens=None, parts=None, **settings):
    """The trainer's own way from scores to each token's advantage."""
    estimator = AdvantageEstimator(AlgorithmConfig(**settings), OverlongConfig(), lambda _: WIDTH)
    groups = [Group(draw, Task([]), [], []) for draw in batch.groups.unique().tolist()]
    for row, (draw, length) in enumerate(zip(batch.groups.tolist(), batch.lengths.tolist(), strict=True)):
        score = Score(float(scores[row]), metrics={name: float(part[row]) for name, part in (parts or {}).items()})
        groups[draw].trajectories.append(Trajectory([Sequence([0] * length, [1] * length)], score=score))
    rows = dict(to_batch(estimator.per_trajectory(groups), list(range(len(groups))), 1, False).batch.items())
    if estimator.needs_tokens:
        return estimator.per_token(rows, tokens or {}, ALONE.gather)[0]["advantages"]
    return rows["advantage"].repeat_interleave(batch.lengths)


def outcomes(batch):
    """Scores in quarters, so that some are 0 and some tie; and as verl has them, on the last trained token."""
    scores = (torch.randn(len(GROUPS)) * 2).round() / 4
    return scores, scores[:, None] * (batch.trained & (batch.trained.cumsum(1) == batch.lengths[:, None]))


@pytest.mark.parametrize("scales", [True, False])
@pytest.mark.parametrize("name", ["gpg", "grpo_passk", "grpo_vectorized", "rloo_vectorized"])
def test_estimators_of_outcomes(verl, batch, name, scales):
    if name in ("grpo_passk", "rloo_vectorized"):  # which are refused with groups of one
        batch.groups = torch.tensor([0, 0, 0, 0, 1, 1, 1, 2, 2, 2])
    scores, padded = outcomes(batch)
    scaling = {"norm_adv_by_std_in_grpo": scales}
    theirs = verl.get_adv_estimator_fn(name)(padded, batch.mask, batch.groups.numpy(), config=scaling, **scaling)[0]
    ours = VALUES["algorithm.adv_estimator"].get(name, name)
    assert_close(estimated(batch, scores, adv_estimator=ours, **scaling), theirs[batch.trained].float())


@pytest.mark.parametrize("weights", [None, [2.0, -0.5]])
def test_gdpo(verl, batch, weights):
    scores, padded = outcomes(batch)
    parts = {"format": outcomes(batch)[0].numpy(), "right": outcomes(batch)[0].numpy()}
    config = {"gdpo_reward_keys": list(parts), "gdpo_reward_weights": weights}
    tensors = {"prompts": padded[:, :0], "attention_mask": torch.ones_like(padded).long()}
    options = {"config": config, "non_tensor_batch": parts, "batch": tensors}
    theirs = verl.get_adv_estimator_fn("gdpo")(padded, batch.mask, GROUPS.numpy(), **options)[0]
    assert_close(estimated(batch, scores, parts=parts, adv_estimator="gdpo", **config), theirs[batch.trained])


@pytest.mark.parametrize("level", [None, "token"])
@pytest.mark.parametrize("name", ["optimal_token_baseline", "tir_optimal_token_baseline"])
def test_token_baselines(verl, batch, name, level):
    if not name.startswith("tir"):  # which is refused with several turns, and so with holes
        batch.trained = torch.arange(WIDTH) < batch.lengths[:, None]
        batch.mask = batch.trained.float()
    scores, padded = outcomes(batch)
    everything = (2 * torch.randn(*padded.shape, 9)).log_softmax(-1)
    old, reference, squares = everything[..., 0], everything[..., 1], everything.exp().square().sum(-1)
    weights = batch.random(0.3)[0].exp()
    rewards = padded - 0.1 * (old - reference) * batch.mask
    arguments = rewards, batch.mask, GROUPS.numpy(), old, squares, weights if level else None
    theirs = verl.get_adv_estimator_fn(name)(*arguments)[0]
    tokens = {"old": old, "reference": reference, "sum_pi_squared": squares, "importance": weights}
    settings = {"use_kl_in_reward": True, "kl_ctrl": KlControlConfig(kl_coef=0.1), "adv_estimator": name}
    tokens = {name: values[batch.trained] for name, values in tokens.items()}
    ours = estimated(batch, scores, tokens, rollout_correction=CorrectionConfig(level), **settings)
    assert_close(ours, theirs[batch.trained])


def our_loss(batch, actor, correction, engine, old, new, gains):
    """As the actor makes it. Returns the loss, and where it was clipped."""
    engine, old, new, gains = (values[batch.trained] for values in (engine, old, new, gains))
    lengths = batch.lengths.repeat_interleave(batch.lengths)
    modes = actor.loss_agg_mode, losses.policy_aggregation(actor)
    weights = [losses.token_weights(mode, lengths, len(new), len(GROUPS), WIDTH) for mode in modes]
    micro = MicroBatch(None, {}, batch.lengths, *weights, {"log_probs": engine})
    corrector = Corrector(correction, actor, ALONE)
    for log_probs in (old, new.detach()):
        corrector.add_arrays(micro, log_probs)
    if correction.rollout_is_batch_normalize:
        corrector.normalise([micro])
    picked, is_kept = [], micro.arrays["accepted"]
    if actor.policy_loss.loss_mode in losses.PICKING_LOSSES:
        falling = -torch.arange(len(new)).double()  # so that the first candidates are drawn
        tokens = (values[is_kept] for values in (new.detach(), old, gains, falling))
        picked = [is_kept.masked_scatter(is_kept, pick_tokens(*tokens, actor, ALONE.gather))]
    loss = losses.POLICY_LOSSES[actor.policy_loss.loss_mode]
    per_token, clipped = corrector.losses(loss, micro, new, gains, *picked)
    return (per_token * corrector.weights(micro, torch.zeros_like(is_kept), Metrics())[0]).sum(), clipped


def their_config(batch, **policy_loss):
    from verl.workers.config import ActorConfig, PolicyLossConfig

    policy_loss = PolicyLossConfig(**COVARIANCE, **policy_loss)
    config = ActorConfig(strategy="fsdp", rollout_n=1, use_dynamic_bsz=True, policy_loss=policy_loss, **CLIPS)
    config.global_batch_info.update(batch_num_tokens=batch.mask.sum(), global_batch_size=len(GROUPS))
    return config


def policies(batch):
    """The log-probs of the engine, of the trainer before the update, and of the trainer now; and advantages."""
    logits = batch.random(1.5)[0]
    engine, old, new = (torch.nn.functional.logsigmoid(logits + batch.random(scale)[0]) for scale in (0.4, 0, 1.2))
    return engine, old, new.requires_grad_(), batch.random()[0]


def assert_same_loss(ours, theirs, new):
    assert_close((ours, torch.autograd.grad(ours, new)), (theirs, torch.autograd.grad(theirs, new)))


CORRECTED = {"rollout_is": "token", "rollout_is_threshold": 1.3, "rollout_is_batch_normalize": True}
CORRECTED |= {"rollout_rs": "token_k1,seq_mean_k2", "rollout_rs_threshold": "0.75_1.4,0.03"}


@pytest.mark.parametrize("correction", [{}, CORRECTED], ids=["plain", "corrected"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", losses.POLICY_LOSSES)
def test_policy_losses_and_their_gradients(verl, helper, batch, name, mode, correction, monkeypatch):
    monkeypatch.setattr(torch, "randperm", torch.arange)
    engine, old, new, gains = policies(batch)
    weights, mask, _ = helper.compute_rollout_correction_and_rejection_mask(old, engine, batch.mask, **correction)
    weights = weights.batch["rollout_is_weights"] if correction else None
    theirs, metrics = verl.get_policy_loss_fn(name)(old, new, gains, mask, mode, their_config(batch), weights)
    actor = ActorConfig(loss_agg_mode=mode, policy_loss=PolicyLossConfig(name, **COVARIANCE), **CLIPS)
    ours, clipped = our_loss(batch, actor, CorrectionConfig(**correction), engine, old, new, gains)
    assert_same_loss(ours, theirs, new)
    assert (mask.sum() < batch.mask.sum()) == bool(correction)
    if name not in ("gpg", "kl_cov"):  # for which verl reports none
        assert_close(float(clipped.sum() / mask.sum()), metrics["actor/pg_clipfrac"])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("level", [None, "token", "sequence"])
@pytest.mark.parametrize(("loss_type", "name"), [("ppo_clip", "vanilla"), ("reinforce", "gpg")])
def test_bypass_mode(verl, batch, loss_type, name, level, mode):
    engine, old, new, gains = policies(batch)
    correction = CORRECTED | {"rollout_is": level, "rollout_rs_threshold": "0.5_3,0.4", "bypass_mode": True}
    config = their_config(batch, rollout_correction=correction | {"loss_type": loss_type})
    theirs = verl.get_policy_loss_fn("bypass_mode")(engine, new, gains, batch.mask, mode, config)[0]
    actor = ActorConfig(loss_agg_mode=mode, policy_loss=PolicyLossConfig(name), **CLIPS)
    assert_same_loss(our_loss(batch, actor, CorrectionConfig(**correction), engine, old, new, gains)[0], theirs, new)


@pytest.mark.parametrize("mode", MODES)
def test_value_loss(verl, batch, mode):
    (new, flat_new), (old, flat_old), (returns, flat_returns) = batch.random(), batch.random(), batch.random()
    per_token, clipped = losses.value_loss(flat_new, flat_old, flat_returns, 0.5)
    theirs = verl.compute_value_loss(new, returns, old, batch.mask, 0.5, mode)
    assert_close((batch.aggregated(per_token, mode), clipped.float().mean()), theirs)


@pytest.mark.parametrize("kind", ["k1", "kl", "abs", "k2", "mse", "k3", "low_var_kl"])
def test_kl(verl, batch, kind):
    new, reference = batch.random(4)[1], batch.random(4)[1]
    assert_close(kl_estimate(new, reference, kind), verl.kl_penalty(new, reference, kind))


def test_kl_controller(verl):
    theirs, ours = verl.AdaptiveKLController(0.2, 0.1, 500), 0.2
    for kl in (0.0, 0.09, 0.11, 3.0, 0.1):
        theirs.update(kl, 64)
        assert_close(ours := adapted_kl_coef(ours, kl, 0.1, 64, 500), float(theirs.value))


@pytest.mark.parametrize("normalises", [False, True])
@pytest.mark.parametrize("lower", [None, 0.6])
@pytest.mark.parametrize("level", ["token", "sequence"])
def test_importance_weights(helper, batch, level, lower, normalises):
    padded, flat = batch.random(0.3)
    threshold = f"{lower}_1.5" if lower else 1.5
    theirs = helper.compute_rollout_correction_weights(padded, batch.mask, level, threshold, normalises)[0]
    config = CorrectionConfig(level, 1.5, lower)
    ours = importance_weights(flat, batch.lengths, config)
    total, count = weight_totals(ours, batch.lengths, config).tolist()
    assert_close(ours * count / total if normalises else ours, theirs[batch.trained])


def test_every_rule_of_rejection(helper):
    for name in sorted(helper.SUPPORTED_ROLLOUT_RS_OPTIONS):
        shares = []
        for seed, threshold in product(range(5), ["1.1", "2", "0.9_1.6"] if "k1" in name else ["0.1", "0.3", "1"]):
            batch = Batch(seed)
            padded, flat = batch.random(0.5)
            theirs = helper.compute_rollout_rejection_mask(padded, batch.mask, name, threshold)[0]
            rules = rejection_rules(CorrectionConfig(rollout_rs=name, rollout_rs_threshold=threshold))
            ours = accepted(flat, batch.lengths, rules)
            assert torch.equal(ours, theirs[batch.trained] == 1)
            shares.append(float(ours.float().mean()))
        assert 0.05 < sum(shares) / len(shares) < 0.95, name


def test_no_estimator_or_loss_of_verls_is_missing_but_dro(verl):
    assert verl.ADV_ESTIMATOR_REGISTRY.keys() <= {*advantages.ESTIMATORS, *VALUES["algorithm.adv_estimator"]}
    assert verl.POLICY_LOSS_REGISTRY.keys() - losses.POLICY_LOSSES.keys() == {"bypass_mode", "dro"}
