"""The formulas against verl's, on random padded batches with holes in their masks."""

from types import SimpleNamespace

import pytest
import torch

from spmd_rl.algorithms import advantages, losses
from spmd_rl.algorithms.kl import adapted_kl_coef, kl_estimate
from spmd_rl.algorithms.sequences import discounted_sums, sequence_sums
from spmd_rl.config.schema import ActorConfig

pytestmark = pytest.mark.verl
GROUPS, WIDTH = torch.tensor([0, 0, 0, 0, 1, 2, 2, 3, 3, 3]), 23
MODES = ("token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm")


@pytest.fixture(scope="module")
def verl():
    from verl.trainer.ppo import core_algos

    return core_algos


class Batch:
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


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", losses.POLICY_LOSSES)
def test_policy_losses_and_their_gradients(verl, batch, name, mode):
    from verl.workers.config import ActorConfig as TheirConfig

    clips = {"clip_ratio_low": 0.15, "clip_ratio_high": 0.28, "clip_ratio_c": 2.0}
    (new, flat_new), (old, flat_old), (gains, flat_gains) = batch.random(0.6), batch.random(0.6), batch.random()
    config = TheirConfig(strategy="fsdp", rollout_n=1, use_dynamic_bsz=True, **clips)
    theirs, metrics = verl.get_policy_loss_fn(name)(old, new.requires_grad_(), gains, batch.mask, mode, config)
    arguments = flat_new.requires_grad_(), flat_old, flat_gains, batch.lengths, ActorConfig(**clips)
    per_token, clipped = losses.POLICY_LOSSES[name](*arguments)
    ours = batch.aggregated(per_token, "seq-mean-token-mean" if name == "sapo" else mode)
    (ours + theirs).backward()
    assert_close((ours, flat_new.grad), (theirs, new.grad[batch.trained]))
    assert_close(clipped.float().mean().item(), metrics["actor/pg_clipfrac"])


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


@pytest.mark.parametrize("level", ["token", "sequence"])
def test_importance_weights(batch, level):
    from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_weights

    padded, flat = batch.random(0.5)
    theirs = compute_rollout_correction_weights(padded, batch.mask, level, 1.5)[0]
    assert_close(losses.importance_weights(flat, batch.lengths, level, 1.5), theirs[batch.trained])
