"""Gated delta layers on a prefix tree, against plain transformers on one sequence at a time."""

import random

import numpy as np
import pytest
import torch

from spmd_rl.balance.tree import build_tree
from spmd_rl.engine import delta_rule, gated_delta, probe
from spmd_rl.engine.pieces import Pieces
from spmd_rl.errors import UsageError
from spmd_rl.models.spec import DeltaShape
from spmd_rl.types import Group, Score, Task, Trajectory
from tests.support.gradients import Rig, make_groups, plain_gradient, relative_error, sampled
from tests.support.jobs import largest_difference, on_ranks, read_jsonl, small_run
from tests.support.models import GPU_HYBRID_SHAPE, make_model

HYBRIDS = ("qwen3.5", "qwen3.5-moe", "qwen3-next")
RECOMPUTE = "model.enable_gradient_checkpointing=true"
CPU = torch.device("cpu")


def branching_sequences(rng, prompt, count):
    """Each goes on from anywhere in one of the last few, so the tree is deep, and many pieces are short."""
    sequences = [[*prompt, *rng.choices(range(64), k=70)]]
    for _ in range(count - 1):
        parent = rng.choice(sequences[-2:])
        kept = rng.randint(max(len(prompt), len(parent) - rng.choice((2, 8, 8))), len(parent))
        sequences.append((parent[:kept] + rng.choices(range(64), k=rng.choice((1, 2, 9))))[:100])
    return sequences


def branching_groups():
    rng = random.Random(0)
    groups = []
    for draw, prompt in enumerate(([5, 6, 7, 8, 9], [5, 6, 1], [3])):
        sequences = branching_sequences(rng, prompt, 7 - 2 * draw)
        masks = [[int(place >= len(prompt)) for place in range(len(ids))] for ids in sequences]
        own = [Trajectory([sampled(*pair)], score=Score(rng.random())) for pair in zip(sequences, masks, strict=True)]
        groups.append(Group(draw, Task([]), prompt, own))
    return groups


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: make_model(tmp_path_factory.mktemp("hybrid"), name) for name in HYBRIDS}


@pytest.mark.parametrize("seed", range(20))
def test_each_row_of_the_pieces_has_its_own_history(seed):
    rng = random.Random(seed)
    sequences = [np.array(rng.choices(range(2), k=rng.randint(1, 9))) for _ in range(rng.randint(1, 12))]
    tree = build_tree(sequences, share_prefix=seed % 5 > 0)
    pieces = Pieces(tree, 3, CPU)
    histories = [[]]  # what each piece's last state has seen
    seen = {}
    row = 0
    for level in pieces.levels:
        assert max(level.parents) < len(histories)
        for length, parent in zip(level.lengths, level.parents.tolist(), strict=True):
            tokens = (pieces.tokens[row : row + length] - 1).tolist()
            assert tokens[:3] == [-1, -1, -1, *histories[parent]][-3:]
            assert pieces.is_own[row : row + length].tolist() == [False] * 3 + [True] * (length - 3)
            seen |= {row + place: histories[parent] + tokens[3 : place + 1] for place in range(3, length)}
            histories.append(histories[parent] + tokens[3:])
            row += length
    assert len(seen) == len(tree.token_ids)
    for path in (path.tolist() for path in tree.paths):
        assert [seen[int(pieces.rows[token])] for token in path] == [path[: n + 1] for n in range(len(path))]


def gradients_of_trees(ranks, folders):
    """The states are recomputed in backward, as for short pieces; then they are kept, and the layers recomputed."""
    results = {}
    for name, folder in folders.items():
        rig = Rig(ranks, folder)
        results[name] = [rig.gradient(branching_groups(), 4096)]
        assert rig.policy.packing_obstacle is None
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(delta_rule, "_FEWEST_ROWS_PER_KEPT_STATE", 0)
            results[name].append(Rig(ranks, folder, [RECOMPUTE]).gradient(branching_groups(), 110))
    return results


def test_the_gradient_of_deep_trees_equals_plain_transformers(ranks, folders):
    sequences = [np.array(each.sequences[0].token_ids) for group in branching_groups() for each in group.trajectories]
    assert len(Pieces(build_tree(sequences), 3, CPU).levels) > 5
    alone = gradients_of_trees(ranks, folders)
    on_three = on_ranks(3, gradients_of_trees, {"qwen3-next": folders["qwen3-next"]})[0]
    for name, folder in folders.items():
        expected = plain_gradient(folder, branching_groups())
        assert max(relative_error(actual, expected) for actual in alone[name] + on_three.get(name, [])) < 1e-4


def forgetting(inputs, states, level):
    return delta_rule.torch_kernel(inputs, 0 * states, level)


def without_the_states_gradient(inputs, states, level):
    return delta_rule.torch_kernel(inputs, states.detach(), level)


def with_nan_in_backward(inputs, states, level):
    inputs.beta.register_hook(lambda gradient: gradient * torch.nan)
    return delta_rule.torch_kernel(inputs, states, level)


@pytest.mark.parametrize(
    ("kernel", "wrong"),
    [
        (forgetting, "output"),
        (without_the_states_gradient, "gradient by key"),
        (with_nan_in_backward, "gradient by beta"),
    ],
)
def test_a_wrong_kernel_is_refused_at_start(ranks, tmp_path, monkeypatch, kernel, wrong):
    probe.check_delta_kernel.cache_clear()
    monkeypatch.setattr(probe, "kernel_for", lambda device: kernel)
    with pytest.raises(UsageError, match=f"its {wrong} is off"):
        Rig(ranks, make_model(tmp_path, "qwen3.5", linear_key_head_dim=128, linear_value_head_dim=128))


def test_a_layer_that_differs_from_the_models_own_is_not_used(ranks, folders, monkeypatch):
    convolve = gated_delta._convolve
    monkeypatch.setattr(gated_delta, "_convolve", lambda rows, weight: convolve(rows, weight.flip(1)))
    rig = Rig(ranks, folders["qwen3.5"])
    groups = make_groups(((3, (4, 9)),))
    assert rig.policy.packing_obstacle == "its packed forward differs from its plain one"
    assert relative_error(rig.gradient(groups, 4096), plain_gradient(folders["qwen3.5"], groups)) < 1e-4


def test_partial_rollouts_with_lora_and_recomputation(folders, digits, here, tmp_path):
    start = folders["qwen3-next"]
    settings = ["model.lora_rank=2", RECOMPUTE, "rollout.max_staleness=1", "trainer.total_training_steps=2"]
    said = here("train", *small_run(start, digits, tmp_path), *settings, "actor.use_kl_loss=true").err
    assert "one sequence at a time" not in said
    assert max(row.get("rollout/logprob_gap") or 0 for row in read_jsonl(tmp_path / "metrics.jsonl")) < 1e-4
    assert largest_difference(tmp_path / "model", start) > 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("value_heads", [16, 32, 48, 64])  # those of the published models
def test_flas_kernel_is_right_at_the_real_head_sizes(value_heads):
    device = torch.device("cuda", 0)
    shape = DeltaShape(1, 16, value_heads, 128, 128, 3)
    assert delta_rule.kernel_for(device) is delta_rule.fla_kernel
    kernels = delta_rule.fla_kernel, delta_rule.torch_kernel
    actual, expected = (probe._delta_results(shape, kernel, device, torch.bfloat16) for kernel in kernels)
    errors = {name: probe._distance(actual[name], expected[name]) for name in expected}
    print(errors)
    assert all(error < 0.02 for error in errors.values())


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "has_fla"), [("qwen3.5", True), ("qwen3-next", True), ("qwen3.5", False)])
def test_the_compiled_bfloat16_gradient_is_close(ranks, tmp_path, monkeypatch, capfd, name, has_fla):
    torch._dynamo.reset()
    probe.check_delta_kernel.cache_clear()
    for module in () if has_fla else (delta_rule, probe):
        monkeypatch.setattr(module, "kernel_for", lambda device: delta_rule.torch_kernel)
    dense = {"mlp_only_layers": [0, 1]} if name == "qwen3-next" else {}  # rounding would change a token's experts
    folder = make_model(tmp_path, name, dtype=torch.bfloat16, initializer_range=0.06, **GPU_HYBRID_SHAPE | dense)
    rig = Rig(ranks, folder, [RECOMPUTE] if dense else [])
    assert rig.policy.packing_obstacle is None
    assert ("without fla-core" in capfd.readouterr().err) != has_fla
    expected = plain_gradient(folder, branching_groups())
    errors = [relative_error(rig.gradient(branching_groups(), 4096), expected)]
    with torch.compiler.set_stance("fail_on_recompile"):
        errors.append(relative_error(rig.gradient(branching_groups(), 110), expected))
    print(name, errors)
    assert max(errors) < 0.06
