"""The gradient depends on the trajectories alone: not on ranks, budget, packing or prefix sharing."""

import functools
import itertools

import pytest
import torch

from spmd_rl.types import Score, Trajectory
from tests.support.gradients import (
    SHAPES,
    Rig,
    advantages_by_hand,
    aggregate,
    make_agent_groups,
    make_groups,
    make_uneven_groups,
    plain_gradient,
    plain_terms,
    relative_error,
    rig_config,
    sampled,
    trained,
)
from tests.support.jobs import on_ranks
from tests.support.models import ARCHITECTURES, make_model, plain_model
from tests.support.plain_algorithms import move, plain_gradients

MODELS = [*ARCHITECTURES, "lfm2"]  # the last cannot be packed
BUDGETS = (104, 150, 4096)
MODES = ("token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm")
LOPSIDED = ((3, (4, 2, 6, 3, 9)), (5, (8,)))  # 5 rows on one rank, 1 on the next, none on a third
TWO_ROWS = ((3, (4, 9)),)
FEW_TOKENS = ((2, (1, 2)),)
PPO = (
    "data.train_batch_size=4",
    "actor.ppo_mini_batch_size=2",
    "actor.ppo_epochs=2",
    "actor.use_kl_loss=true",
    "actor.kl_loss_coef=0.3",
    "actor.clip_ratio_high=0.28",
    "actor.grad_clip=0.5",
    "actor.fsdp_config.optimizer_offload=true",
)
LR = 3e-3
ESTIMATOR, LOSS = "algorithm.adv_estimator=", "actor.policy_loss.loss_mode="
KL_IN_REWARD = "algorithm.use_kl_in_reward=true algorithm.kl_ctrl.kl_coef=0.05"
ALGORITHMS = {
    "dr-grpo, gspo": f"algorithm.norm_adv_by_std_in_grpo=false {LOSS}gspo actor.clip_ratio_low=0.01",
    "grpo, KL in the reward": f"{KL_IN_REWARD} algorithm.kl_penalty=k3 algorithm.rollout_correction.rollout_is=token",
    "rloo, cispo": f"{ESTIMATOR}rloo {LOSS}cispo reward.overlong_buffer.len=85",
    "opo, sapo": f"{ESTIMATOR}opo {LOSS}sapo actor.entropy_coeff=0.1",
    "reinforce++": f"{ESTIMATOR}reinforce_plus_plus algorithm.gamma=0.9 {KL_IN_REWARD}",
    "reinforce++ baseline": f"{ESTIMATOR}reinforce_plus_plus_baseline algorithm.rollout_correction.rollout_is=sequence",
    "remax": f"{ESTIMATOR}remax",
    "remax, KL in the reward": f"{ESTIMATOR}remax {KL_IN_REWARD}",
    "ppo": f"{ESTIMATOR}gae algorithm.gamma=0.95 algorithm.lam=0.8 critic.cliprange_value=0.05 {KL_IN_REWARD}",
    "ppo, another critic": f"{ESTIMATOR}gae critic.model.path={{gemma2}} actor.loss_agg_mode=seq-mean-token-mean",
    "distillation": f"{ESTIMATOR}distillation distillation.teacher_path={{gpt2}}",
    "lora": "model.lora_rank=4 actor.use_kl_loss=true actor.kl_loss_coef=0.3 model.enable_gradient_checkpointing=true",
}
AGENT_ALGORITHMS = [name for name in ALGORITHMS if name not in ("ppo, another critic", "lora")]


def algorithm_settings(name, folders):
    return [*ALGORITHMS[name].format_map(folders).split(), "data.train_batch_size=4", "actor.ppo_mini_batch_size=2"]


def with_greedy(name, groups):
    for group in groups if "remax" in name else ():
        group.greedy = Trajectory([sampled([*group.prompt_ids, 1], [])], score=Score(group.draw / 4))
    return groups


@functools.cache
def expected_gradient(folder, make, *settings, **options):
    """The same for every number of ranks."""
    return plain_gradient(folder, make(), *settings, **options)


def trained_tokens_seen(rig):
    """Numbers every token in `log_probs`. Returns the numbers that reach the loss on any rank, and the metrics."""
    seen, objective = [], rig.updater.actor._policy_objective
    rig.updater.actor._max_gap = float("inf")
    rig.updater.actor._policy_objective = lambda version, micro, metrics: (
        seen.extend(micro.arrays["log_probs"].tolist()) or objective(version, micro, metrics)
    )
    metrics = rig.update(numbered_agent_groups(), 4096)
    return sorted(number for own in rig.ranks.gather(seen) for number in own), metrics


def numbered_agent_groups():
    groups, numbers = make_agent_groups(), itertools.count()
    for sequence in (s for group in groups for trajectory in group.trajectories for s in trajectory.sequences):
        sequence.log_probs = [next(numbers) for _ in sequence.token_ids]
    return groups


def measure(ranks, folders):
    """Everything on one launch, since starting ranks takes longer than all of it."""
    results, groups = {}, make_groups()
    for name, folder in folders.items():
        rig = Rig(ranks, folder)
        results[name, "obstacle"] = rig.policy.packing_obstacle
        results[name] = [rig.gradient(groups, budget) for budget in BUDGETS]
        results[name].append(rig.gradient(groups, 150, share_prefix=False))
    recomputing = Rig(ranks, folders["llama"], ["actor.entropy_coeff=0.1", "model.enable_gradient_checkpointing=true"])
    rig = Rig(ranks, folders["llama"])
    for mode in MODES:
        recomputing.config.actor.loss_agg_mode = rig.config.actor.loss_agg_mode = mode
        results[mode] = [recomputing.gradient(groups, budget) for budget in BUDGETS]
        results[mode, "uneven"] = rig.gradient(make_uneven_groups(), 4096, share_prefix=False), rig.metrics
    rig = Rig(ranks, folders["llama"])
    results["few"] = [rig.gradient(make_groups(shapes), 104) for shapes in (LOPSIDED, TWO_ROWS)]
    results["few experts"] = Rig(ranks, folders["qwen3-moe"]).gradient(make_groups(FEW_TOKENS), 104)
    rig = Rig(ranks, folders["llama"], [*PPO, f"actor.optim.lr={LR}"])
    results["ppo metrics"] = rig.update(groups, 104)
    results["ppo weights"] = {name: tensor.clone() for name, tensor in rig.policy.named_weights()}
    for name in ALGORITHMS:
        rig = Rig(ranks, folders["llama"], algorithm_settings(name, folders))
        results[name] = [rig.gradients(with_greedy(name, make_groups()), budget, move=move) for budget in (104, 4096)]
        for number, mode in enumerate(MODES if name in AGENT_ALGORITHMS else ()):
            rig.config.actor.loss_agg_mode = mode
            budget = (70, 4096)[(number + len(name)) % 2]  # the first splits trajectories
            results[name, mode] = rig.gradients(with_greedy(name, make_agent_groups()), budget, move=move)
    rig = Rig(ranks, folders["lfm2"])
    results["unpacked agents"] = rig.gradient(make_agent_groups(), 104)
    results["agent tokens"] = trained_tokens_seen(Rig(ranks, folders["llama"]))
    return results if ranks.rank == 0 else None


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("architectures")
    return {name: make_model(root / name, name) for name in MODELS}


@pytest.fixture(scope="module", params=[1, 2, 3], ids="{} ranks".format)
def measured(request, folders):
    return on_ranks(request.param, measure, folders)[0]


@pytest.mark.parametrize("name", MODELS)
def test_gradient_equals_plain_transformers(measured, folders, name):
    expected = expected_gradient(folders[name], make_groups)
    assert max(relative_error(actual, expected) for actual in measured[name]) < 1e-4


def test_only_the_convolutional_model_is_unpacked(measured):
    obstacles = {name: measured[name, "obstacle"] for name in MODELS if measured[name, "obstacle"]}
    assert obstacles == {"lfm2": "it has conv layers"}


@pytest.mark.parametrize("mode", MODES)
def test_each_aggregation_with_entropy_and_recomputation(measured, folders, mode):
    expected = expected_gradient(folders["llama"], make_groups, mode, entropy_coeff=0.1)
    assert max(relative_error(actual, expected) for actual in measured[mode]) < 1e-4


@pytest.mark.parametrize("mode", MODES)
def test_skipping_is_exact_and_stale_tokens_are_reweighted(measured, folders, mode):
    actual, metrics = measured[mode, "uneven"]
    assert relative_error(actual, expected_gradient(folders["llama"], make_uneven_groups, mode)) < 1e-4
    assert metrics["perf/computed_tokens"] == sum(prompt - 1 + n for prompt, lengths in SHAPES[1:] for n in lengths)


def test_ranks_with_few_rows_or_none(measured, folders):
    for shapes, actual in zip((LOPSIDED, TWO_ROWS), measured["few"], strict=True):
        assert relative_error(actual, plain_gradient(folders["llama"], make_groups(shapes))) < 1e-4


def test_a_batch_that_reaches_only_some_experts(measured, folders):
    expected = plain_gradient(folders["qwen3-moe"], make_groups(FEW_TOKENS))
    reached = expected["model.layers.0.mlp.experts.down_proj"].flatten(1).any(1)
    assert 0 < reached.sum() < len(reached) / 2 and relative_error(measured["few experts"], expected) < 1e-4


def test_mini_batches_epochs_clipping_and_kl_equal_a_plain_ppo_loop(measured, folders):
    model, start, groups = plain_model(folders["llama"]), plain_model(folders["llama"]), make_groups()
    optimizer, norms = torch.optim.AdamW(model.parameters(), LR, weight_decay=0.01), []
    for mini_batch in [groups[:2], groups[2:]] * 2:
        losses = []
        for group in mini_batch:
            for trajectory, advantage in zip(group.trajectories, advantages_by_hand(group), strict=True):
                new, old = plain_terms(model, trajectory)[0], plain_terms(start, trajectory)[0].detach()
                ratio = (new - old).exp()
                loss = -torch.min(advantage * ratio, advantage * ratio.clamp(0.8, 1.28))
                loss = loss.clamp(max=-3 * advantage) if advantage < 0 else loss
                losses.append(loss + 0.3 * (1 / ratio + (new - old) - 1).clamp(max=10))
        aggregate(losses, "token-mean").backward()
        norms.append(float(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)))
        optimizer.step()
        optimizer.zero_grad()
    before = start.state_dict()
    moved = {name: tensor - before[name] for name, tensor in measured["ppo weights"].items()}
    assert relative_error(moved, {name: t - before[name] for name, t in model.state_dict().items()}) < 2e-3
    assert measured["ppo metrics"]["actor/grad_norm"] == pytest.approx(sum(norms) / 4, rel=1e-4)
    assert measured["ppo metrics"]["actor/pg_clipfrac"] > 0.05


@pytest.fixture(scope="module")
def plain_loop(folders):
    @functools.cache
    def plain_loop(name, make, *settings):
        config = rig_config(folders["llama"], [*algorithm_settings(name, folders), *settings])
        return plain_gradients(config, with_greedy(name, make()))

    return plain_loop


@pytest.mark.parametrize("name", ALGORITHMS)
def test_each_algorithm_gives_the_gradients_of_a_plain_loop(measured, plain_loop, name):
    expected = plain_loop(name, make_groups)
    for actual in measured[name]:
        assert actual.keys() == expected.keys()
        for learner, steps in expected.items():
            assert max(relative_error(*pair) for pair in zip(actual[learner], steps, strict=True)) < 1e-4


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", AGENT_ALGORITHMS)
def test_trajectories_of_several_sequences_give_the_gradients_of_a_plain_loop(measured, plain_loop, name, mode):
    expected = plain_loop(name, make_agent_groups, f"actor.loss_agg_mode={mode}")
    assert measured[name, mode].keys() == expected.keys()
    for learner, steps in expected.items():
        assert max(relative_error(*pair) for pair in zip(measured[name, mode][learner], steps, strict=True)) < 1e-4


def test_several_sequences_on_a_model_that_cannot_be_packed(measured, folders):
    assert relative_error(measured["unpacked agents"], expected_gradient(folders["lfm2"], make_agent_groups)) < 1e-4


def test_each_sampled_token_is_trained_once_and_shared_history_is_computed_once(measured):
    groups = numbered_agent_groups()
    seen, metrics = measured["agent tokens"]
    assert seen == [n for group in groups for each in group.trajectories for n in trained(each, "log_probs").tolist()]
    inputs = [s.token_ids[:-1] for g in groups for each in g.trajectories for s in each.sequences if any(s.loss_mask)]
    prefixes = {tuple(ids[:end]) for ids in inputs for end in range(1, len(ids) + 1)}
    assert len(prefixes) <= metrics["perf/computed_tokens"] < 0.7 * sum(map(len, inputs))
