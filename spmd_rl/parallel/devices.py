"""Checks the GPUs: that they have what a job needs, and that none stays idle as torch falls back on the CPU."""

import os
import subprocess
from pathlib import Path

import torch

from spmd_rl.errors import UsageError
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.runtime.environment import node_name

_ASK_FOR_CPU = "To run on the CPU, set CUDA_VISIBLE_DEVICES= (empty) on every node"


def is_hopper(device: torch.device | str) -> bool:
    """Our kernels, and the choices that we make for SGLang, are for that generation."""
    is_gpu = torch.device(device).type == "cuda" and torch.cuda.is_available()
    return is_gpu and torch.cuda.get_device_capability()[0] == 9


def check_fp8_hardware(device: torch.device, key: str) -> None:
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 9):
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else "a CPU"
        raise UsageError(f"{key} needs a GPU with FP8 products (Ada, Hopper or newer), and this is {name}")


def gpu_problem(ranks: Ranks) -> str | None:
    """Why this rank has no GPU though it should, and the cure. All ranks call this together."""
    has_gpu = torch.cuda.is_available()
    job_has_gpus = any(ranks.gather(has_gpu))
    if has_gpu:
        return None
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible not in ("", "-1") and _node_has_gpus():
        return f"it has NVIDIA GPUs, but {_why_unusable()}. {_ASK_FOR_CPU}"
    if job_has_gpus:
        return f"it has no GPU (CUDA_VISIBLE_DEVICES is {visible!r}), and other nodes have. Ask for GPUs on every node"
    return None


def first_gpu_problem(ranks: Ranks) -> str | None:
    """That of the first rank that has one, with its node."""
    problem = gpu_problem(ranks)
    return next(filter(None, ranks.gather(problem and f"{node_name()}: {problem}")), None)


def _node_has_gpus() -> bool:
    """A container without the driver's files has only the devices, and WSL only nvidia-smi."""
    if any(os.access(device, os.R_OK | os.W_OK) for device in Path("/dev").glob("nvidia[0-9]*")):
        return True
    try:
        return b"GPU 0:" in subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=20).stdout
    except OSError:
        return False
    except subprocess.TimeoutExpired:  # a driver that hangs
        return True


def _why_unusable() -> str:
    if not torch.version.cuda:
        return f"torch {torch.__version__} is built without CUDA. Install a CUDA build: pip install '.[sglang]'"
    cause = "it finds no device"
    try:
        torch.cuda.init()  # raises what `is_available` swallows
    except RuntimeError as error:
        cause = str(error).split(". ")[0].strip()
    return (
        f"torch {torch.__version__} cannot use them: {cause}. It needs a driver for CUDA {torch.version.cuda}, and "
        "nvidia-smi shows this one's. Update the driver, or install a torch built for it. Otherwise check "
        "CUDA_VISIBLE_DEVICES, and that a container is given the GPUs"
    )
