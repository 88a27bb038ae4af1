"""Checks of what a node has. Each returns what it found, or raises Fault."""

import os
import platform
import re
import resource
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

import torch

from spmd_rl.doctor.report import Fault
from spmd_rl.parallel.devices import gpu_problem
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.runtime.environment import ranks_on_node, spans_nodes

_SGLANG_GLIBC = (2, 34)
_SHARED_MEMORY_GIB = 1


def driver(ranks: Ranks) -> str:
    if problem := gpu_problem(ranks):
        raise Fault(problem)
    if ranks.device.type != "cuda":
        return f"torch {torch.__version__} runs on the CPU"
    try:
        torch.ones(1, device=ranks.device).item()
    except RuntimeError as error:
        raise Fault(
            f"no kernel runs: {str(error).splitlines()[0]}. Install a torch that is built for this GPU"
        ) from None
    return f"torch {torch.__version__} runs CUDA {torch.version.cuda} kernels on {torch.cuda.get_device_name()}"


def gpus(ranks: Ranks) -> str:
    count = torch.cuda.device_count()
    first = ranks.rank - int(os.environ.get("LOCAL_RANK", "0"))
    found = f"{ranks_on_node()} rank(s), from rank {first}, on {count} GPU(s)"
    if 0 < count < ranks_on_node():
        raise Fault(f"{found}. Start one rank for each GPU, or ask for more GPUs")
    return found + (", so some stay idle" if count > ranks_on_node() else "")


def cpp_compiler(is_needed: bool) -> str:
    """Triton and Inductor compile against Python's headers, and SGLang's kernels are C++20."""
    if not is_needed:
        return "not needed by the hf engine on a CPU"
    compiler = shlex.split(os.environ.get("CXX") or "g++")
    advice = "Install g++ 10 or newer and Python's headers (python3-dev), or load their modules, or set CXX"
    flags = ["-std=c++20", "-fsyntax-only", "-I", sysconfig.get_path("include"), "-include", "Python.h"]
    _output([*compiler, *flags, "-x", "c++", os.devnull], advice)
    return _output([*compiler, "--version"], advice).partition("\n")[0]


def nvcc(is_needed: bool) -> str:
    """Looks where SGLang's kernels do."""
    if not is_needed:
        return "needed only by SGLang on a GPU"
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    program = f"{home}/bin/nvcc" if home else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    advice = (
        "SGLang compiles kernels: install the toolkit of torch's CUDA version, or load its module, or set CUDA_HOME"
    )
    return ", ".join([program, *re.findall(r"release [\d.]+", _output([program, "--version"], advice))])


def glibc(is_needed: bool) -> str:
    version = platform.libc_ver()[1]
    if is_needed and tuple(map(int, re.findall(r"\d+", version))) < _SGLANG_GLIBC:
        raise Fault(f"SGLang's wheels need glibc 2.34, not {version or 'another C library'}. Run in a container")
    return version


def shared_memory(is_needed: bool) -> str:
    free = shutil.disk_usage("/dev/shm").free / 2**30
    if is_needed and free < _SHARED_MEMORY_GIB:
        advice = "Clear out what dead jobs left there, or start Docker with --shm-size=16g"
        raise Fault(f"{free:.2f} GiB is free, and NCCL and SGLang should have {_SHARED_MEMORY_GIB}. {advice}")
    return f"{free:.0f} GiB free"


def limits(ranks: Ranks) -> str:
    unlimited = resource.RLIM_INFINITY
    # Each gloo group has a socket for each peer, and threads count as processes.
    needs = [("open files", "-n", resource.RLIMIT_NOFILE, max(1024, 8 * ranks.size))]
    needs.append(("processes", "-u", resource.RLIMIT_NPROC, 512 * ranks_on_node()))
    if ranks.device.type == "cuda":
        needs.append(("address space", "-v", resource.RLIMIT_AS, unlimited))
        if spans_nodes() and any(Path("/dev/infiniband").glob("uverbs*")):
            needs.append(("locked memory", "-l", resource.RLIMIT_MEMLOCK, unlimited))
    found = []
    cures = []
    for name, flag, kind, least in needs:
        limit = resource.getrlimit(kind)[0]
        found.append(f"{name} {'unlimited' if limit == unlimited else limit}")
        if limit != unlimited and (least == unlimited or limit < least):
            cures.append(f"`ulimit {flag} {'unlimited' if least == unlimited else least}`")
    if cures:
        raise Fault(f"{', '.join(found)}. Run {' and '.join(cures)} before the launch; Slurm passes on sbatch's limits")
    return ", ".join(found)


def _output(command: list[str], advice: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    except OSError as error:
        raise Fault(f"cannot run {command[0]}: {error.strerror}. {advice}") from None
    if done.returncode:
        cause = done.stderr.strip().partition("\n")[0] or f"exit status {done.returncode}"
        raise Fault(f"{command[0]} fails: {cause}. {advice}")
    return done.stdout
