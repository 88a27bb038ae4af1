"""A failing, dead or stuck rank ends the job with one message; a slow one does not."""

import re
import signal
import time

import pytest

from tests.support.jobs import Job, largest_difference, read_jsonl, run, small_run, steps_logged

pytestmark = pytest.mark.faults


@pytest.fixture
def command(model, digits, tmp_path):
    return ["train", *small_run(model, digits, tmp_path)]


def ended_by_fault(job):
    job.wait(None).assert_nothing_survives()
    assert time.time() - float(re.search(r"FAULT at (\S+)", job.stderr)[1]) < 30
    assert job.stderr.count("error: ") == 1 and "stopped after step" not in job.stderr
    return job.stderr


@pytest.mark.parametrize(
    ("place", "call", "phase"), [("rollout", 2, "gen"), ("reward", 9, "gen"), ("backward", 2, "update_actor")]
)
def test_a_rank_raises(command, tmp_path, place, call, phase):
    said = ended_by_fault(Job(*command, ranks=2, fault=("at", place, call, "raise", 1)))
    assert f"error: rank 1 failed in phase {phase}:\nTraceback" in said
    assert said.count("ZeroDivisionError: injected fault") == 1
    assert not (tmp_path / "checkpoints").exists()


def test_a_rank_raises_while_saving(command):
    said = ended_by_fault(Job(*command, "trainer.save_freq=1", ranks=2, fault=("at", "shard", 1, "raise", 1)))
    assert "rank 1 could not write a checkpoint" in said and "ZeroDivisionError: injected fault" in said


def test_a_rank_is_killed(command):
    said = ended_by_fault(Job(*command, ranks=3, fault=("at", "backward", 2, "SIGKILL", 1), is_cold=True))
    assert "rank 1 died in phase update_actor" in said


def test_out_of_memory_names_the_phase_and_keys(command):
    said = ended_by_fault(Job(*command, fault=("at", "backward", 1, "oom")))
    assert "out of memory in phase update_actor: lower actor.ppo_max_token_len_per_gpu" in said


@pytest.mark.parametrize(
    ("place", "action", "message"),
    [
        ("backward", "hang", r"rank 1 is stuck in phase update_actor:.*in _act\n +time.sleep"),
        ("rollout", "SIGSTOP", "rank 1 is stuck: frozen"),
    ],
    ids=["asleep", "frozen"],
)
def test_a_stuck_rank_is_named(command, place, action, message):
    job = Job(*command, "trainer.stall_timeout=6", ranks=2, fault=("at", place, 2, action, 1))
    job.wait_until(lambda: "error: " in job.stderr)
    assert re.search(message, job.stderr, re.S) and "rank 0 is stuck" not in job.stderr
    job.wait(None, seconds=45).assert_nothing_survives()  # torchrun gives a frozen rank 30 s


def test_a_rollout_may_outlast_the_collective_timeout(command, tmp_path):
    """Collectives time out after 22 s here, and one rank's rewards take 24."""
    settings = ["trainer.stall_timeout=6", "trainer.total_training_steps=1", "reward.num_workers=1"]
    run(*command, *settings, ranks=2, fault=("slow_rewards", 3, 1))
    assert read_jsonl(tmp_path / "metrics.jsonl")[0]["timing_s/step"] > 23


def test_non_finite_gradients_skip_the_step_everywhere_then_stop_the_run(command, tmp_path):
    settings = ["trainer.total_training_steps=9", "trainer.snapshot_freq=1"]
    job = run(*command, *settings, ranks=2, fault=("infinite_gradient", [2, 4, 5, 6], 1), code=1)
    assert [row["actor/skipped_updates"] for row in read_jsonl(tmp_path / "metrics.jsonl")] == [0, 1, 0, 1, 1]
    moves = [largest_difference(*(tmp_path / f"snapshots/step_{n}" for n in (s, s + 1))) for s in range(1, 5)]
    assert [move > 0 for move in moves] == [False, True, False, False]
    assert job.stderr.count("3 gradients in a row were not finite") == 1


def test_nothing_outlives_a_killed_torchrun(command, tmp_path):
    job = Job(*command, "trainer.total_training_steps=100000", ranks=2, is_cold=True)
    job.wait_until(lambda: steps_logged(tmp_path)).process.send_signal(signal.SIGKILL)
    job.wait(None).assert_nothing_survives()
