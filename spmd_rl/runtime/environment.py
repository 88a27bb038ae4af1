"""Environment variables that must be right before torch is imported."""

import os
import re

from spmd_rl.storage import cache_dir


def prepare_environment() -> None:
    # Expandable segments break CUDA IPC in containers, and SGLang's memory saver refuses them.
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        options = os.environ.pop(name, "").split(",")
        if kept := ",".join(option for option in options if not re.match(r"\s*expandable_segments", option)):
            os.environ[name] = kept
    # torch's own default is under /tmp, which a requeued job does not find again.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_dir() / "inductor"))
    os.environ.setdefault("TRITON_CACHE_DIR", os.path.expanduser("~/.triton/cache"))  # noqa: PTH111
    os.environ.setdefault("RAYON_NUM_THREADS", str(cores_per_rank()))


def ranks_on_node() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def cores_per_rank() -> int:
    """This rank's share of the cores in the affinity mask, since a Slurm job owns only some of the machine's."""
    return max(1, len(os.sched_getaffinity(0)) // ranks_on_node())
