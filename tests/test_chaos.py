"""Long runs and random kills."""

import random
import time

import pytest

from tests.support.jobs import Job, largest_difference, read_jsonl, run, small_run, steps_logged

pytestmark = [pytest.mark.chaos, pytest.mark.timeout(3600)]
KILLS, STEPS = 30, 120


def test_random_kills_end_at_the_unbroken_runs_weights(model, digits, tmp_path):
    settings = [f"trainer.total_training_steps={STEPS}", "actor.optim.lr=1e-4", "trainer.save_freq=1"]
    folder, rng, in_saves = tmp_path / "killed", random.Random(0), 0
    command = ["train", *small_run(model, digits, folder), *settings, "trainer.max_actor_ckpt_to_keep=1"]
    for _ in range(KILLS):
        count, moment = rng.randint(1, 3), rng.choice(["resume", "step", "step", "save", "save"])
        job = Job(*command, ranks=count)
        job.wait_until(lambda job=job: ("run folder:" if moment == "resume" else " left\n") in job.stderr)  # noqa: B023
        victim = job.rank(rng.randrange(count))
        if moment == "save":
            job.wait_until(lambda: any(folder.glob("checkpoints/.step_*.tmp/*.distcp")))
        else:
            time.sleep(rng.uniform(0, 0.6))
        victim.kill()
        job.wait(None, seconds=30).assert_nothing_survives()
        in_saves += any(folder.glob("checkpoints/.step_*"))
    reached = steps_logged(folder)[-1]
    run(*command, ranks=2)
    run("train", *small_run(model, digits, tmp_path / "unbroken"), *settings)
    difference = largest_difference(folder / "model", tmp_path / "unbroken/model")
    print(f"{in_saves} kills left a partial checkpoint; the last came at step {reached}; difference {difference:.1e}")
    assert in_saves >= 5 and steps_logged(folder) == list(range(1, STEPS + 1))
    assert difference < 1e-5 < 1e-3 < largest_difference(folder / "model", model)


def test_a_long_run_holds_no_more_than_a_short_one(model, digits, tmp_path):
    settings = ["trainer.total_training_steps=300", "trainer.save_freq=10", "trainer.test_freq=10"]
    command = ["train", *small_run(model, digits, tmp_path), *settings, f"data.val_files={digits}"]
    run(*command, ranks=2, fault=("record_resources", str(tmp_path / "usage.jsonl")))
    usage = read_jsonl(tmp_path / "usage.jsonl")
    early, late = usage[55], usage[295]
    print(f"at step 56 {early}, at step 296 {late}")
    assert late["rss"] < 1.02 * early["rss"] and late["files"] <= early["files"] and late["shm"] <= early["shm"]
