"""`spmd_rl doctor`, and the faults of clusters that no command may pass over. Each fault is caused."""

import json
import os
import platform
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from spmd_rl.doctor import node
from spmd_rl.doctor.report import Fault
from spmd_rl.errors import UsageError
from spmd_rl.runtime.environment import prepare_environment
from tests.support.engines import SGLANG_ON_CPU, SGLANG_ON_GPU
from tests.support.jobs import Job, run, small_run
from tests.support.slurm import Slurm

CHECKS = ["driver", "GPUs", "C++", "nvcc", "glibc", "/dev/shm", "limits", "versions", "folder", "network", "bandwidth"]
NODE_0, NODE_1 = (f"node {number} ({socket.gethostname()})" for number in (0, 1))


def on_nodes(faults, *arguments):
    return Job(json.dumps(faults), *arguments, ranks=len(faults), module="tests.support.sick_nodes")


def lines(output, verdict):
    return {line[5:16].strip(): line[16:] for line in output.splitlines() if line.startswith(f"{verdict:5}")}


def assert_healthy(output, engine="hf"):
    found = lines(output, "ok")
    assert list(found) == [*CHECKS, "tiny run"] and "All checks passed." in output, output
    assert found["tiny run"].startswith(f"2 steps with the {engine} engine")
    return found


def program(folder, name, script):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)
    return str(folder / name)


def with_gpus(folder):
    """A PATH on which there is nothing but an nvidia-smi that lists a GPU."""
    return str(Path(program(folder / "bin", "nvidia-smi", "echo 'GPU 0: NVIDIA H100 (UUID: GPU-1)'")).parent)


def test_healthy_nodes_pass_and_a_run_is_left_alone(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("mine")
    (tmp_path / "STOP").touch()
    unset = {"environment": {"GLOO_SOCKET_IFNAME": ""}}
    theirs = ["examples/gsm8k.yaml", f"trainer.rollout_data_dir={tmp_path}/dumps", "trainer.resume_mode=disable"]
    theirs += ["actor.expert_parallel_size=2", "actor.optim.optimizer=muon"]
    job = on_nodes([unset, unset], "doctor", *theirs, "rollout.name=hf", f"trainer.default_local_dir={tmp_path}").wait()
    found = assert_healthy(job.stdout)
    assert "gloo on lo," in found["network"] and str(tmp_path) in found["folder"]
    assert [float(rate) > 0 for rate in re.findall(r"(\S+) GB/s", found["bandwidth"])] == [True, True]
    assert float(found["tiny run"].split()[-1]) < 1e-4
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"metrics.jsonl": "mine", "STOP": ""}
    job.assert_nothing_survives()


def test_every_fault_of_a_node_is_named_in_one_launch(tmp_path):
    for name in ("first", "second", "site/triton-0.1.dist-info"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "site/triton-0.1.dist-info/METADATA").write_text("Name: triton\nVersion: 0.1\n")
    sick = {"environment": {"PATH": with_gpus(tmp_path), "CXX": "", "CUDA_VISIBLE_DEVICES": "0"}, "open_files": 256}
    sick |= {"folder": str(tmp_path / "second"), "packages": str(tmp_path / "site")}
    settings = ["rollout.name=sglang", "trainer.stall_timeout=160"]
    job = on_nodes([{"folder": str(tmp_path / "first")}, sick], "doctor", *settings).wait(None)
    failed = lines(job.stdout, "FAIL")
    expected = {
        "driver": "built without CUDA. Install a CUDA build",
        "C++": "cannot run g++: No such file or directory. Install g++",
        "limits": "Run `ulimit -n 1024`",
        "versions": "triton is 0.1, but",
        "folder": f"does not see what rank 0 made in {tmp_path}/second",
    }
    for name, words in expected.items():
        assert failed[name].startswith(f"{NODE_1}: ") and words in failed[name]
    assert lines(job.stdout, "ok")["limits"].startswith(NODE_0) and "GB/s" in job.stdout
    assert job.stderr.count("these checks failed") == 1 and "tiny run" not in job.stdout
    assert [*(tmp_path / "first").iterdir(), *(tmp_path / "second").iterdir()] == []


@pytest.mark.faults
@pytest.mark.parametrize(
    ("faults", "message"),
    [
        ([{}, {"late": 600}], "rank 1 (node 1) did not join within 10 s"),
        ([{"late": 600}, {}], "rank 0 (node 0) did not join within 10 s"),
        ([{}, {"late_to_connect": 600}], "cannot connect to the other ranks within 10 s. Set GLOO_SOCKET_IFNAME"),
        ([{}, {"environment": {"GLOO_SOCKET_IFNAME": "nosuch0"}}], f"{NODE_1} cannot connect to the other ranks: "),
        ([{}, {"environment": {"CXX": "sh -c 'sleep 600'"}}], f"phase C++: {NODE_1} did not finish this check"),
    ],
    ids=["absent", "first-absent", "firewall", "interface", "stuck"],
)
def test_nothing_hangs(faults, message):
    job = on_nodes(faults, "doctor", "rollout.name=sglang", "trainer.stall_timeout=100").wait(None, seconds=120)
    assert message in job.stderr, job.stderr
    job.assert_nothing_survives()


def test_a_sync_that_does_nothing_fails_the_tiny_run(tmp_path):
    job = on_nodes([{"syncs": 1}], "doctor", f"trainer.default_local_dir={tmp_path}/new/run").wait(None)
    assert "log-probs differ" in job.stderr and f"That was on {socket.gethostname()}" in job.stderr, job.stderr
    assert list(lines(job.stdout, "ok")) == CHECKS and list(tmp_path.iterdir()) == []


def test_a_layout_that_train_would_refuse_is_refused(tmp_path):
    job = on_nodes([{}], "doctor", "actor.expert_parallel_size=8", f"trainer.default_local_dir={tmp_path}").wait(None)
    assert "actor.expert_parallel_size" in job.stderr and "All checks passed" not in job.stdout


def test_a_folder_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    job = run("doctor", f"trainer.default_local_dir={tmp_path}/file/run", code=2)
    assert list(lines(job.stdout, "FAIL")) == ["folder"] and f"cannot write in {tmp_path}/file" in job.stdout


def test_what_only_sglang_and_gpus_need(tmp_path, monkeypatch, ranks):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(Fault, match=f"cannot run {tmp_path}/bin/nvcc.*set CUDA_HOME"):
        node.nvcc(True)
    program(tmp_path / "bin", "nvcc", "echo 'Cuda compilation tools, release 13.0, V13.0.88'")
    assert node.nvcc(True).endswith("release 13.0")
    monkeypatch.setenv("CXX", program(tmp_path, "old", "echo 'unrecognized option -std=c++20' >&2; exit 1"))
    with pytest.raises(Fault, match=r"unrecognized option.*10 or newer"):
        node.cpp_compiler(True)
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.4"))
    with pytest.raises(Fault, match=r"need glibc 2\.34, not 2\.4"):
        node.glibc(True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    with pytest.raises(Fault, match=r"8 rank.* on 4 GPU.*one rank for each GPU"):
        node.gpus(ranks)


def test_gpus_are_never_left_idle_in_silence(model, digits, tmp_path, monkeypatch, here):
    def too_old():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040). Please update")

    monkeypatch.setenv("PATH", with_gpus(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    settings = small_run(model, digits, tmp_path / "run")
    sampling = [f"model.path={model}", f"data.path={digits}", f"data.output_path={tmp_path}/out.jsonl"]
    for command, arguments in (("train", settings), ("sft", settings), ("generate", sampling), ("eval", sampling)):
        with pytest.raises(UsageError, match=r"NVIDIA GPUs, but torch .* is built without CUDA.*CUDA_VISIBLE_DEVICES="):
            here(command, *arguments)
    with monkeypatch.context() as patch:
        patch.setattr(torch.version, "cuda", "13.0")
        patch.setattr(torch.cuda, "init", too_old)
        with pytest.raises(UsageError, match=r"too old \(found version 12040\)\. It needs a driver for CUDA 13\.0"):
            here("train", *settings)
    assert not (tmp_path / "run").exists()
    assert "are in order" in here("check", *settings).out
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    here("generate", *sampling, "data.max_response_length=2")
    assert (tmp_path / "out.jsonl").exists()


def test_a_node_without_a_gpu_among_others_is_refused(model, digits, tmp_path):
    job = on_nodes([{"gpu": True}, {}], "train", *small_run(model, digits, tmp_path)).wait(None, seconds=120)
    assert job.stderr.count(f"{NODE_1}: it has no GPU") == 1, job.stderr


def test_each_of_several_nodes_compiles_in_its_own_folder(monkeypatch):
    def caches(host, world_size):
        own = {"SPMD_RL_CACHE": "/cache", "HOME": "/home/u", "WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": "8"}
        monkeypatch.setattr(os, "environ", own | {"TVM_FFI_CACHE_DIR": "/mine"})
        monkeypatch.setattr(socket, "gethostname", lambda: host)
        prepare_environment()
        assert os.environ.pop("TVM_FFI_CACHE_DIR") == "/mine"
        return {name: value for name, value in os.environ.items() if name.endswith(("_DIR", "_BASE"))}

    alone = {"TORCHINDUCTOR_CACHE_DIR": "/cache/inductor", "TRITON_CACHE_DIR": "/home/u/.triton/cache"}
    assert caches("a", "8") == alone
    for host in "ab":
        found = caches(host, "16")
        assert {*alone, "FLASHINFER_WORKSPACE_BASE"} <= set(found)
        assert all(path.startswith(f"/cache/nodes/{host}/") for path in found.values())


# Each node has 127.0.0.1 to itself, where its name resolves. Only the address of lo:net leads over the cable.
SET_UP = """
hostname localhost; ip link set lo up; ip addr add 127.0.1.{own}/32 dev lo label lo:net
echo 1 > /proc/sys/net/ipv4/conf/all/route_localnet; ip route del local 127.0.0.0/8 dev lo table local
ip link set cable up; ip route add 127.0.1.{other} dev cable src 127.0.1.{own}
"""


@pytest.fixture
def start_node():
    """Runs launch.sh on one of two nodes, which have their own networks, names and mounts, and no other link."""
    holders = [Job("echo up; exec sleep 900", program=["unshare", "-n", "-u", "sh", "-c"]) for _ in range(2)]
    first, second = (str(job.wait_until(lambda job=job: job.stdout).process.pid) for job in holders)
    entries = [["nsenter", "-n", "-u", "-t", pid] for pid in (first, second)]
    subprocess.run([*entries[0], *f"ip link add cable type veth peer name cable netns {second}".split()], check=True)
    for own, entry in enumerate(entries, 1):
        subprocess.run([*entry, "sh", "-ec", SET_UP.format(own=own, other=3 - own)], check=True)

    def start(number, *arguments, interface="", before="true"):
        shell = ["unshare", "-m", "sh", "-c", f'{before} && exec "$@"', "sh"]
        launch = ["scripts/launch.sh", f"--python={sys.executable}", "--nnodes=2", f"--node-rank={number}"]
        launch.append(f"--master-addr={['localhost', '127.0.1.1'][number]}")
        env = {"GLOO_SOCKET_IFNAME": interface}
        return Job("doctor", *arguments, program=[*entries[number], *shell, *launch], env=env)

    yield start
    for job in holders:
        job.kill()


@pytest.mark.slurm
def test_nodes_whose_names_resolve_to_loopback(start_node, tmp_path):
    jobs = [start_node(number, f"trainer.default_local_dir={tmp_path}") for number in (0, 1)]
    first, _ = (job.wait(seconds=300) for job in jobs)
    assert "gloo on lo:net," in assert_healthy(first.stdout)["network"]
    jobs = [start_node(number, interface="lo") for number in (0, 1)]  # what gloo would have chosen
    assert "cannot connect to the other ranks" in "".join(job.wait(None, seconds=300).stderr for job in jobs)


@pytest.mark.slurm
def test_a_node_with_little_shared_memory_and_a_disk_of_its_own(start_node, tmp_path):
    settings = f"trainer.default_local_dir={tmp_path}", "rollout.name=sglang"
    mounts = f"mount -t tmpfs -o size=64m tmpfs /dev/shm && mount -t tmpfs tmpfs {tmp_path}"
    jobs = [start_node(0, *settings), start_node(1, *settings, before=mounts)]
    first, _ = (job.wait(None, seconds=300) for job in jobs)
    failed = lines(first.stdout, "FAIL")
    assert list(failed) == ["/dev/shm", "folder"] and failed["/dev/shm"].startswith("node 1 (localhost): 0.06 GiB")


@pytest.mark.slurm
def test_a_node_that_never_starts(start_node):
    said = start_node(0).wait(None, seconds=240).stderr
    assert "node 0 of 2 (localhost) joins" in said and "1/2 clients joined" in said


@pytest.mark.slurm
def test_under_sbatch(tmp_path):
    slurm = Slurm(tmp_path)
    job = slurm.submit("scripts/doctor.sbatch", tmp_path / "log", f"trainer.default_local_dir={tmp_path}/run")
    slurm.wait_until(lambda: slurm.field(job, "JobState") in ("COMPLETED", "FAILED"))
    assert "GB/s" in assert_healthy((tmp_path / "log").read_text())["bandwidth"]
    assert slurm.field(job, "JobState") == "COMPLETED"


@pytest.mark.sglang
@pytest.mark.parametrize("replay", [False, True])
def test_with_sglang_on_the_cpu(tmp_path, replay):
    own = f"trainer.default_local_dir={tmp_path}", f"rollout.enable_rollout_routing_replay={replay}"
    assert_healthy(run("doctor", *SGLANG_ON_CPU, *own).stdout, "sglang")


@pytest.mark.gpu
def test_on_a_gpu(tmp_path):
    settings = *SGLANG_ON_GPU, f"trainer.default_local_dir={tmp_path}"
    found = assert_healthy(run("doctor", *settings).stdout, "sglang")
    assert torch.cuda.get_device_name() in found["driver"] and "release" in found["nvcc"]
    crowded = run("doctor", *settings, ranks=torch.cuda.device_count() + 1, code=None).stdout
    assert list(lines(crowded, "FAIL")) == ["GPUs"] and "(nccl, 256 MiB)" in crowded
    hidden = run("doctor", *settings, env={"CUDA_VISIBLE_DEVICES": "99"}, code=2).stdout
    assert "it has NVIDIA GPUs, but torch" in lines(hidden, "FAIL")["driver"]
