"""`rollout.max_staleness` above 0, and ranks that take prompts as they have room."""

import asyncio
import pickle

import pytest

from spmd_rl.errors import Stopped
from tests.support.jobs import job_on, on_ranks, read_jsonl, small_run, steps_logged
from tests.support.models import plain_log_probs, plain_model

STEPS, LONG = 8, 400


async def some_draws_are_long(episode):
    await episode.generate(LONG if episode.draw % 4 == 1 and episode.index == 0 else 3)


def settings(model, digits, folder, staleness=2):
    own = [f"rollout.max_staleness={staleness}", f"trainer.total_training_steps={STEPS}", "trainer.snapshot_freq=1"]
    lengths = [f"data.max_response_length={LONG}", "rollout.ignore_eos=true"]
    return [*small_run(model, digits, folder), *own, *lengths, f"trainer.rollout_data_dir={folder}/all"]


def trained_samples(folder):
    """Checks that every draw was trained on once, whole, and in time."""
    by_step = {step: read_jsonl(folder / f"all/{step}.jsonl") for step in range(1, STEPS + 1)}
    samples = [sample for step in by_step.values() for sample in step]
    assert steps_logged(folder)[-STEPS:] == list(by_step) and {len(step) for step in by_step.values()} == {16}
    assert sorted(sample["uid"] for sample in samples) == sorted([*range(4 * STEPS)] * 4)
    assert sum(len(sample["response_ids"]) == LONG for sample in samples) == STEPS
    assert all(step - 3 <= min(s["weight_versions"]) for step, samples in by_step.items() for s in samples)
    return samples


def train_on_ranks(ranks, arguments):
    job_on(ranks, "train", arguments, episode=some_draws_are_long)


def test_long_answers_are_carried_with_their_log_probs(model, digits, tmp_path):
    validation = [f"data.val_files={digits}", "trainer.test_freq=1", "rollout.val_kwargs.max_response_length=2"]
    on_ranks(2, train_on_ranks, [*settings(model, digits, tmp_path), *validation])
    carried = [sample for sample in trained_samples(tmp_path) if len(set(sample["weight_versions"])) > 1]
    assert carried
    for sample in carried:
        ids = sample["response_ids"]
        for version in set(sample["weight_versions"]):
            weights = plain_model(tmp_path / f"snapshots/step_{version}" if version else model)
            expected = plain_log_probs(weights, sample["prompt_ids"], ids)[range(len(ids)), ids].tolist()
            places = [place for place in range(len(ids)) if sample["weight_versions"][place] == version]
            assert [sample["log_probs"][p] for p in places] == pytest.approx([expected[p] for p in places], abs=1e-3)
    rows = read_jsonl(tmp_path / "metrics.jsonl")[1:]
    assert max(row.get("rollout/logprob_gap", 0) for row in rows) < 1e-4
    assert 1 <= max(row["rollout/staleness/max"] for row in rows) <= 2


def test_open_groups_are_in_the_checkpoint_and_resume_on_other_ranks(model, digits, here, tmp_path):
    async def stopping(episode):
        if episode.draw == 9:
            episode._gate.status.stop_requested.set()
        await some_draws_are_long(episode)

    with pytest.raises(Stopped):
        here("train", *settings(model, digits, tmp_path), episode=stopping)
    [part] = (tmp_path / "checkpoints/step_1/rollouts").iterdir()
    saved = pickle.loads(part.read_bytes())
    unfinished = [
        each["sequences"][0] for group in saved for each in group["trajectories"] if not each["finish_reason"]
    ]
    assert len(saved) == 4 and any(1 in sequence["loss_mask"] for sequence in unfinished)
    on_ranks(2, train_on_ranks, settings(model, digits, tmp_path))
    samples = trained_samples(tmp_path)
    for group in saved:
        for before, after in zip(group["trajectories"], (s for s in samples if s["uid"] == group["draw"]), strict=True):
            begun = before["sequences"][0]["token_ids"]
            assert (after["prompt_ids"] + after["response_ids"])[: len(begun)] == begun


def count_with_a_slow_rank(ranks, arguments):
    taken = set()

    async def episode(episode):
        taken.add(episode.draw)
        await asyncio.sleep(3 * ranks.rank)
        await episode.generate()

    job_on(ranks, "train", arguments, episode=episode)
    return len(taken)


def test_an_engine_that_runs_dry_takes_more_prompts(model, digits, tmp_path):
    own = ["rollout.max_staleness=1", "trainer.total_training_steps=1", "data.train_batch_size=12"]
    arguments = [*small_run(model, digits, tmp_path), *own, "rollout.max_num_seqs=4"]
    fast, slow = on_ranks(2, count_with_a_slow_rank, arguments)
    assert fast + slow == 12 and slow <= 4
