"""`spmd_rl doctor`: tests the machines that a job would run on."""

import os
import shutil
import uuid
from dataclasses import replace
from functools import partial
from multiprocessing import util
from pathlib import Path

from spmd_rl.config.schema import Config
from spmd_rl.console import show
from spmd_rl.doctor import cluster, node, tiny_run
from spmd_rl.doctor.report import Report, patience
from spmd_rl.errors import RunError, UsageError
from spmd_rl.jobs.train import train
from spmd_rl.parallel.dims import ParallelDims
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.rollout.backends.choice import tp_size
from spmd_rl.run.folder import RunFolder
from spmd_rl.run.metrics import MetricsLog
from spmd_rl.runtime.event_loop import BackgroundLoop

_STUCK_NODE = "Look for a hung driver or file system there, or leave that node out"
_NO_NETWORK = "Run again with NCCL_DEBUG=INFO, and set NCCL_SOCKET_IFNAME or NCCL_IB_HCA to a network of all nodes"
_NO_ENGINE = "If the engine is at fault, try examples/triton_backend.yaml or rollout.name=hf"


def doctor(config: Config, ranks: Ranks, loop: BackgroundLoop) -> None:
    seconds = patience(config.trainer)
    report = Report(ranks, seconds)
    is_gpu = ranks.device.type == "cuda"
    # `auto` would pass on a GPU without SGLang, and then train many times slower.
    engine = config.rollout.name if config.rollout.name != "auto" else "sglang" if is_gpu else "hf"
    is_sglang = engine == "sglang"
    report.check("driver", partial(node.driver, ranks), _STUCK_NODE)
    report.check("GPUs", partial(node.gpus, ranks), _STUCK_NODE)
    report.check("C++", partial(node.cpp_compiler, is_gpu or is_sglang), _STUCK_NODE)
    report.check("nvcc", partial(node.nvcc, is_gpu and is_sglang), _STUCK_NODE)
    report.check("glibc", partial(node.glibc, is_sglang), _STUCK_NODE)
    report.check("/dev/shm", partial(node.shared_memory, is_gpu or is_sglang), _STUCK_NODE)
    report.check("limits", partial(node.limits, ranks), _STUCK_NODE)
    report.check("versions", partial(cluster.versions, ranks), _STUCK_NODE)
    scratch = ranks.on_first(partial(_scratch_folder, config))
    remove = util.Finalize(None, shutil.rmtree, [scratch, True], exitpriority=0)  # runs after a failure too
    report.check("folder", partial(cluster.shared_folder, scratch, ranks, seconds / 2), cluster.SHARE_IT)
    report.check("network", cluster.network, _NO_NETWORK)
    report.check("bandwidth", partial(cluster.bandwidth, ranks), _NO_NETWORK)
    if report.failed:
        raise UsageError(f"these checks failed, so the tiny run was left out: {', '.join(report.failed)}")
    dims = ParallelDims.of(config.rollout, config.actor, ranks.size)
    replace(dims, tp_size=tp_size(config.rollout, engine)).check_ranks()
    report.check("tiny run", partial(_train, config, ranks, loop, scratch, engine), _NO_ENGINE, is_timed=False)
    remove()
    show("All checks passed.")


def _scratch_folder(config: Config) -> Path:
    """A new name on the run folder's file system: in that folder, or in the nearest above it that exists."""
    folder = RunFolder.of(config.trainer).path
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    return nearest / f".doctor-{uuid.uuid4().hex[:12]}"


def _train(user: Config, ranks: Ranks, loop: BackgroundLoop, scratch: Path, engine: str) -> str:
    """`train` itself refuses a sync that misses a tensor, or after which the engine's log-probs are not its own."""
    prompts = max(4, ranks.size)
    ranks.on_first(partial(tiny_run.write_inputs, user, scratch, prompts))
    folder = train(tiny_run.tiny_config(user, scratch, engine, prompts), ranks, loop)
    rows = ranks.on_first(MetricsLog(folder.metrics).read)
    if not all(row["actor/grad_norm"] for row in rows):
        raise RunError("a gradient was zero or not finite")
    gap = max(row["rollout/logprob_gap"] for row in rows)
    return f"{len(rows)} steps with the {engine} engine, weight syncs and a checkpoint; log-prob gap {gap:.2g}"
