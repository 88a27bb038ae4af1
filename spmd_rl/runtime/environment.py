"""Environment variables that must be right before torch is imported."""

import os
import re
import socket

from spmd_rl.storage import cache_dir

_COMPILE_CACHES = {
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TRITON_CACHE_DIR": "triton",
    "TVM_FFI_CACHE_DIR": "tvm-ffi",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    "SGLANG_CACHE_DIR": "sglang",
    "SGLANG_DG_CACHE_DIR": "deep_gemm",
}


def prepare_environment() -> None:
    # Expandable segments break CUDA IPC in containers, and SGLang's memory saver refuses them.
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        options = os.environ.pop(name, "").split(",")
        if kept := ",".join(option for option in options if not re.match(r"\s*expandable_segments", option)):
            os.environ[name] = kept
    if spans_nodes():  # on NFS, one node would load what another is still writing or has just replaced
        for name, folder in _COMPILE_CACHES.items():
            os.environ.setdefault(name, str(cache_dir() / "nodes" / socket.gethostname() / folder))
    # torch's own default is under /tmp, which a requeued job does not find again.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_dir() / "inductor"))
    os.environ.setdefault("TRITON_CACHE_DIR", os.path.expanduser("~/.triton/cache"))  # noqa: PTH111
    os.environ.setdefault("RAYON_NUM_THREADS", str(cores_per_rank()))


def ranks_on_node() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def spans_nodes() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > ranks_on_node()


def node_name() -> str:
    """This node in a message: the host's name, after torchrun's number for it if there are several."""
    number = os.environ.get("GROUP_RANK") if spans_nodes() else None
    return f"node {number} ({socket.gethostname()})" if number else socket.gethostname()


def cores_per_rank() -> int:
    """This rank's share of the cores in the affinity mask, since a Slurm job owns only some of the machine's."""
    return max(1, len(os.sched_getaffinity(0)) // ranks_on_node())
