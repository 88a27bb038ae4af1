"""scripts/launch.sh, without Slurm."""

import json
import os
import signal
import socket
import sys

import pytest

from tests.support.jobs import Job, largest_difference, read_samples, small_run, steps_logged

# torchrun logs this, with a traceback, if node 0 closes the store before another node has heard that all are done.
EXIT_RACE = "Error waiting on exit barrier"


def launch(*arguments, **options):
    """As from a terminal, also where the tests run in the background, which ignores Ctrl-C."""
    program = ["env", "--default-signal=INT", "setsid", "scripts/launch.sh", f"--python={sys.executable}"]
    return Job(*arguments, program=program, **options)


def two_nodes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}", "--nproc=1"]


def assert_no_traceback(job):
    assert job.stderr.count("Traceback") == job.stderr.count(EXIT_RACE), job.stderr[-6000:]


def arguments_seen(tmp_path, *arguments, env=None):
    """What reaches a container program, which here only notes it."""
    (tmp_path / "note.py").write_text("import json, sys; print(json.dumps(sys.argv[1:]))")
    return json.loads(launch("--container", f"{sys.executable} {tmp_path}/note.py", *arguments, env=env).wait().stdout)


def test_arguments_arrive_intact_behind_a_container(tmp_path):
    odd = ["train", "data.val_files=[a b.csv, 'c']", "rollout.stop=$(id) *\n", "", "--nproc"]
    seen = arguments_seen(tmp_path, "--max-restarts", "2", *odd)
    assert seen[:3] == [sys.executable, "-m", "torch.distributed.run"] and "--max-restarts=2" in seen
    assert seen[-7:] == ["-m", "spmd_rl", *odd]


@pytest.mark.parametrize(("visible", "count"), [("0,2,5", 3), ("GPU-ab-1,GPU-cd-2", 2), ("", 1), ("-1", 1)])
def test_gpus_are_counted(tmp_path, visible, count):
    assert f"--nproc-per-node={count}" in arguments_seen(tmp_path, "train", env={"CUDA_VISIBLE_DEVICES": visible})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--nnodes 2 train", "needs --node-rank and --master-addr"),
        ("--nproc x train", "takes a number"),
        ("--nodes 2 train", "unknown option --nodes"),
        ("--nproc=2", "name a command"),
    ],
)
def test_bad_options(arguments, message):
    assert message in launch(*arguments.split()).wait(2).stderr


def test_two_nodes_are_warned_through_one_while_another_job_runs(model, digits, tmp_path):
    rendezvous = two_nodes()
    pair, alone, endless = tmp_path / "two nodes", tmp_path / "alone", "trainer.total_training_steps=100000"
    nodes = [launch(*rendezvous, f"--node-rank={n}", "train", *small_run(model, digits, pair), endless) for n in (0, 1)]
    other = launch("--nproc=1", "train", *small_run(model, digits, alone), endless, "trainer.snapshot_freq=2")
    for job, folder, number, code in ((nodes[1], pair, signal.SIGUSR1, 0), (other, alone, signal.SIGINT, 130)):
        os.killpg(
            job.wait_until(lambda folder=folder: 3 in steps_logged(folder)).process.pid, number
        )  # as a terminal does
        job.wait(code, seconds=60).assert_nothing_survives()
        assert_no_traceback(job)
        assert (folder / f"checkpoints/step_{steps_logged(folder)[-1]}").exists()
    assert "ranks: 2 on cpu" in nodes[0].wait().stderr
    assert read_samples(pair / "samples/3.jsonl") == read_samples(alone / "samples/3.jsonl")
    assert largest_difference(alone / "snapshots/step_2", model) > 0


def test_a_node_that_loses_torchruns_exit_race_still_succeeds(model, digits, tmp_path):
    options, folder, release = [*two_nodes(), "--max-restarts=1"], tmp_path / "run", tmp_path / "release"
    command = ["train", *small_run(model, digits, folder), "trainer.total_training_steps=2"]
    stalling = f"--container={sys.executable} -m tests.support.late_agent"
    late = launch(*options, stalling, "--node-rank=1", *command, env={"RELEASE_FILE": str(release)})
    first = launch(*options, "--node-rank=0", *command).wait()
    release.touch()
    late.wait(seconds=60).assert_nothing_survives()
    assert late.stderr.count(EXIT_RACE) == 1 and first.stderr.count("ranks: 2 on cpu") == 1
    assert_no_traceback(late)
    assert steps_logged(folder) == [1, 2] and (folder / "checkpoints/step_2").exists()
