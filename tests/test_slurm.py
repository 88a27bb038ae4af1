"""The sbatch scripts on a real two-node Slurm."""

import time

import pytest

from tests.support.jobs import digit_rows, largest_difference, run, small_run, steps_logged, write_jsonl
from tests.support.slurm import Slurm

pytestmark = pytest.mark.slurm


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    cluster = Slurm(tmp_path_factory.mktemp("slurm"))
    yield cluster
    cluster("scancel", "--partition=all", "--signal=KILL", "--full", "--quiet")
    cluster.daemons.kill()


def warn_and_see_through(slurm, job, has_begun, log):
    def logs():
        return log.read_text() + slurm.daemons.stderr[-3000:]

    slurm.wait_until(lambda: has_begun() or slurm.field(job, "JobState") == "FAILED")
    assert has_begun(), logs()
    slurm("scancel", "--signal=USR1", "--batch", job)  # what --signal=B:USR1 sends before the time limit
    slurm.wait_until(lambda: slurm.field(job, "JobState") not in ("RUNNING", "COMPLETING"))
    assert (slurm.field(job, "JobState"), slurm.field(job, "Restarts")) == ("PENDING", "1"), logs()
    time.sleep(3)  # a start in the same second would reuse the revoked credential
    slurm("scontrol", "update", f"JobId={job}", "StartTime=now")  # Slurm would wait two minutes
    slurm.wait_until(lambda: slurm.field(job, "JobState") in ("COMPLETED", "FAILED"))
    assert (slurm.field(job, "JobState"), slurm.field(job, "Restarts")) == ("COMPLETED", "1"), logs()
    return log.read_text()


def test_train_is_signalled_requeued_and_ends_as_the_unbroken_run(slurm, model, digits, tmp_path):
    folder, log, steps = tmp_path / "run [1]", tmp_path / "log", "trainer.total_training_steps=60"
    job = slurm.submit("scripts/train.sbatch", log, "--nproc=1", *small_run(model, digits, folder), steps)
    said = warn_and_see_through(slurm, job, lambda: 2 in steps_logged(folder), log)
    assert said.count("ranks: 2 on cpu") == 2 and "which is saved" in said and "goes on after step" in said
    run("train", *small_run(model, digits, tmp_path / "unbroken"), steps, ranks=2)
    assert steps_logged(folder) == list(range(1, 61))
    assert largest_difference(folder / "model", tmp_path / "unbroken/model") == 0


def test_generate_is_signalled_requeued_and_loses_nothing(slurm, model, tmp_path):
    data, log = write_jsonl(tmp_path / "in.jsonl", digit_rows(600)), tmp_path / "log"
    settings = [f"model.path={model}", f"data.path={data}", "data.max_response_length=8", "data.batch_size=2"]
    job = slurm.submit("scripts/generate.sbatch", log, *settings, f"data.output_path={tmp_path}/out.jsonl")
    assert "rows are done already" in warn_and_see_through(
        slurm, job, (tmp_path / ".out.jsonl.spmd_rl/journal").exists, log
    )
    run("generate", *settings, "data.batch_size=64", f"data.output_path={tmp_path}/unbroken.jsonl")
    assert (tmp_path / "out.jsonl").read_bytes() == (tmp_path / "unbroken.jsonl").read_bytes()
