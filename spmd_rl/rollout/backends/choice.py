"""Chooses an engine and starts it."""

from importlib import metadata

import torch

from spmd_rl.config.schema import RolloutConfig
from spmd_rl.console import warn
from spmd_rl.errors import UsageError
from spmd_rl.models.instantiate import compute_dtype
from spmd_rl.models.source import ModelSource
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.rollout.backends.hf.engine import HFEngine
from spmd_rl.rollout.backends.protocol import Engine, EngineLimits

SGLANG_VERSIONS = ("0.5.17", "1.0.1")
_INSTALL = "Install it from the project's folder with `pip install '.[sglang]'`"


def choose_engine(config: RolloutConfig, device: torch.device, dry_run: bool = False) -> str:
    """The engine's name. A dry run may be on a login node, which need not have SGLang."""
    if config.name == "hf" or (config.name == "auto" and device.type != "cuda"):
        return "hf"
    if not (problem := _sglang_problem()):
        _check_sglang(config)
        return "sglang"
    if config.name == "auto":
        warn(f"{problem}, so the hf engine samples, MANY TIMES SLOWER. {_INSTALL}, or set rollout.name=hf")
        return "hf"
    if not dry_run:
        raise UsageError(f"rollout.name=sglang, but {problem}. {_INSTALL}, or set rollout.name=hf")
    warn(f"rollout.name=sglang, but {problem} here. {_INSTALL}")
    return "sglang"


def tp_size(config: RolloutConfig, name: str) -> int:
    """The ranks per engine. A config for GPUs should still run where `auto` falls back on the hf engine."""
    if name == "hf" and config.tensor_model_parallel_size > 1:
        warn("the hf engine runs whole on each rank, whatever rollout.tensor_model_parallel_size says")
    return config.tensor_model_parallel_size if name == "sglang" else 1


async def start_engine(
    name: str,
    config: RolloutConfig,
    source: ModelSource,
    tp_group: Ranks,
    limits: EngineLimits,
    seed: int,
    from_disk: bool,
) -> Engine:
    """Without `from_disk` the engine has no weights until its first sync. `tp_group` has the ranks that share it."""
    device = tp_group.device
    dtype = compute_dtype(device) if config.dtype == "auto" else getattr(torch, config.dtype)
    if name == "hf":
        return HFEngine(source, device, dtype, limits.sequences, from_disk, tp_group.status.progress)
    from spmd_rl.rollout.backends.sglang.arguments import engine_arguments
    from spmd_rl.rollout.backends.sglang.engine import SGLangEngine
    from spmd_rl.rollout.backends.sglang.sessions import SessionEngine

    kind = SGLangEngine if metadata.version("sglang").startswith("0.") else SessionEngine
    engine = kind(
        engine_arguments(config, source, device, dtype, limits, seed, from_disk), source.spec, tp_group, from_disk
    )
    try:
        await engine.freeze_heaps()
    except BaseException:  # the job ended while the engine started, so nobody else will close it
        engine.close()
        raise
    return engine


def _sglang_problem() -> str | None:
    try:
        found = metadata.version("sglang")
    except metadata.PackageNotFoundError:
        return f"SGLang is not installed (supported: {', '.join(SGLANG_VERSIONS)})"
    if found not in SGLANG_VERSIONS:
        return f"SGLang {found} is installed (supported: {', '.join(SGLANG_VERSIONS)})"
    return None


def _check_sglang(config: RolloutConfig) -> None:
    if config.engine_kwargs:
        from spmd_rl.rollout.backends.sglang.engine import check_engine_kwargs

        check_engine_kwargs(list(config.engine_kwargs))
