"""Two torchrun agents, each in a network namespace of its own. Nothing links those to this machine's network."""

import subprocess
import sys

import pytest

from tests.support.engines import SGLANG_ON_CPU, TWO_SHARDS
from tests.support.jobs import ROOT, Job, largest_difference, read_jsonl, run, small_run

pytestmark = pytest.mark.slurm

# A node's address comes first on its loopback device, where gloo looks. Its 127.0.0.1 is its own.
SET_UP = """
ip link set lo up; ip addr flush dev lo; ip addr add 127.0.1.{own}/32 dev lo; ip addr add 127.0.0.1/32 dev lo
echo 1 > /proc/sys/net/ipv4/conf/all/route_localnet
ip link set cable up; ip route add 127.0.1.{other} dev cable src 127.0.1.{own}
"""


@pytest.fixture
def nodes():
    """For each node, what runs a command in it."""
    holders = [Job("echo up; exec sleep 900", program=["unshare", "-n", "sh", "-c"]) for _ in range(2)]
    first, second = (str(job.wait_until(lambda job=job: job.stdout).process.pid) for job in holders)
    entries = [["nsenter", "-n", "-t", pid] for pid in (first, second)]
    subprocess.run([*entries[0], *f"ip link add cable type veth peer name cable netns {second}".split()], check=True)
    for own, entry in enumerate(entries, 1):
        subprocess.run([*entry, "sh", "-ec", SET_UP.format(own=own, other=3 - own)], check=True)
    yield entries
    for job in holders:
        job.kill()


def on_both(nodes, *arguments, python=sys.executable, env_of=lambda number: {}):
    launch = ["scripts/launch.sh", f"--python={python}", "--nnodes=2", "--master-addr=127.0.1.1", "--nproc=1"]
    agents = [
        Job(f"--node-rank={number}", *arguments, program=[*entry, *launch], env=env_of(number))
        for number, entry in enumerate(nodes)
    ]
    return [agent.wait(seconds=180) for agent in agents]


def test_two_nodes_train_as_one_does(nodes, model, digits, tmp_path):
    steps = "trainer.total_training_steps=4"
    first, _ = on_both(nodes, "train", *small_run(model, digits, tmp_path / "two"), steps)
    assert "ranks: 2 on cpu" in first.stderr
    run("train", *small_run(model, digits, tmp_path / "one"), steps, ranks=2)
    assert largest_difference(tmp_path / "two/model", tmp_path / "one/model") == 0
    assert largest_difference(tmp_path / "two/model", model) > 0


def test_an_engine_spans_two_nodes(nodes, model, digits, tmp_path):
    """Each node has shared memory of its own too, or SGLang would use that."""
    own_memory = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs tmpfs /dev/shm && exec "$@"', "sh"]
    environment = {"PYTHONPATH": str(ROOT / "tests/sglang_stand_ins"), "SGLANG_USE_CPU_ENGINE": "1", **TWO_SHARDS}
    settings = [*small_run(model, digits, tmp_path), *SGLANG_ON_CPU, "rollout.tensor_model_parallel_size=2"]
    on_both(
        [[*entry, *own_memory] for entry in nodes],
        *("train", *settings, "trainer.total_training_steps=3"),
        python=ROOT / ".venv-sglang/bin/python",
        env_of=lambda number: environment | {"SGLANG_HOST_IP": f"127.0.1.{number + 1}", "TORCHDYNAMO_DISABLE": "1"},
    )
    rows = read_jsonl(tmp_path / "metrics.jsonl")
    assert len(rows) == 3 and all(row["rollout/logprob_gap"] < 1e-4 < row["actor/grad_norm"] for row in rows)
