"""A per-token array that is declared as docs/architecture.md says needs no other change to the package."""

import re
import shutil

import pytest

from spmd_rl.engine import updater
from spmd_rl.rollout.backends.protocol import Completion
from spmd_rl.run.open_groups import read_open_groups, write_open_groups
from spmd_rl.types import Group, Sequence, Task, Trajectory
from tests.support.jobs import ROOT, job_on, on_ranks, read_jsonl, small_run

OFFSET = 100  # a sampled token's value is its id plus this
RELEASED = ROOT / "tests/released/files/open_groups/checkpoints/step_1"


def train_noting_arrays(ranks, arguments):
    """Returns (token, value) for each token that reaches the loss on this rank, and the values of the other tokens."""
    completion_of = Completion.of
    to_device = updater.to_device
    trained = []
    context = []

    def with_turn(token_ids, *more, **arrays):
        return completion_of(token_ids, *more, **arrays, turn=[token + OFFSET for token in token_ids])

    def noting(rows, *settings):
        micro = to_device(rows, *settings)
        trained.extend(zip(micro.arrays["token_ids"].tolist(), micro.arrays["turn"].tolist(), strict=True))
        for values, mask in zip(rows.non_tensor_batch["turn"], rows.non_tensor_batch["loss_mask"], strict=True):
            context.extend(values[~mask].tolist())
        return micro

    Completion.of = with_turn
    updater.to_device = noting
    job_on(ranks, "train", arguments)
    return trained, context


def reopened(checkpoint):
    groups = read_open_groups(checkpoint, slice(None), lambda draw: Task([]), redraws=False)
    return [sequence.turn for group in groups for each in group.trajectories for sequence in each.sequences]


def use_the_array(ranks, arguments, folder):
    group = Group(0, Task([]), [1], [Trajectory([Sequence([1, 7, 8], turn=[-1, 0, 3])])])
    write_open_groups(folder / f"open_{ranks.rank}", [group])
    return *train_noting_arrays(ranks, arguments), reopened(folder / f"open_{ranks.rank}"), reopened(RELEASED)


@pytest.fixture(scope="module")
def used(model, digits, tmp_path_factory):
    """Rank 1 only samples and rank 0 only trains, so every token has to move."""
    folder = tmp_path_factory.mktemp("array")
    [declaration] = re.findall(r"turn: .* = per_token\(.*", (ROOT / "docs/architecture.md").read_text())
    types = shutil.copytree(ROOT / "spmd_rl", folder / "spmd_rl") / "types.py"
    types.write_text(re.sub(r"(?m)^    weight_version: .*", rf"\g<0>\n    {declaration}", types.read_text()))
    own = ["rollout.ranks=1", "trainer.total_training_steps=1", f"trainer.rollout_data_dir={folder}/all"]
    arguments = [*small_run(model, digits, folder / "run"), *own, "reward.num_workers=1"]
    trainer, _ = on_ranks(2, use_the_array, arguments, folder, package=folder)
    return trainer, read_jsonl(folder / "all/1.jsonl")


def test_it_is_in_the_samples(used):
    _, samples = used
    assert len(samples) == 16
    assert [s["turn"] for s in samples] == [[token + OFFSET for token in s["response_ids"]] for s in samples]


def test_it_reaches_the_loss_on_another_rank_beside_its_token(used):
    (trained, context, _, _), samples = used
    assert sorted(trained) == sorted((token, token + OFFSET) for s in samples for token in s["response_ids"])
    assert context == [-1] * sum(len(s["prompt_ids"]) for s in samples)


def test_it_is_saved_with_open_groups_and_filled_in_older_ones(used):
    (_, _, saved, older), _ = used
    assert saved == [[-1, 0, 3]]
    assert {value for values in older for value in values} == {-1}
