"""Chooses an engine and starts it."""

from collections.abc import Callable
from importlib import metadata

import torch

from spmd_rl.config.schema import RolloutConfig
from spmd_rl.console import say, warn
from spmd_rl.errors import UsageError
from spmd_rl.models.instantiate import compute_dtype
from spmd_rl.models.source import ModelSource
from spmd_rl.parallel.devices import check_fp8_hardware
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.rollout.backends.hf.engine import HFEngine, cache_obstacle
from spmd_rl.rollout.backends.protocol import Engine, EngineLimits
from spmd_rl.rollout.backends.sglang.speculation import speculates, training_problems

SGLANG_VERSIONS = ("0.5.17", "1.0.1")
_CAST_AT_SYNC = "llama", "mistral", "qwen2", "qwen3"
_INSTALL = "Install it from the project's folder with `pip install '.[sglang]'`"


def choose_engine(config: RolloutConfig, device: torch.device, dry_run: bool = False) -> str:
    """The engine's name. A dry run may be on a login node, which need not have SGLang."""
    if config.quantization and not dry_run:
        check_fp8_hardware(device, "rollout.quantization")
    if config.name == "hf" or (config.name == "auto" and device.type != "cuda"):
        return "hf"
    if not (problem := _sglang_problem()):
        patched = {"decode_steps": (config.decode_steps or 1) > 1, "cascade_attention": config.cascade_attention}
        if (key := next(filter(patched.get, patched), None)) and metadata.version("sglang") != SGLANG_VERSIONS[0]:
            raise UsageError(f"rollout.{key} needs SGLang {SGLANG_VERSIONS[0]}: leave it out")
        if config.engine_kwargs:
            from spmd_rl.rollout.backends.sglang.engine import check_engine_kwargs

            check_engine_kwargs(list(config.engine_kwargs))
        return "sglang"
    if config.name == "auto":
        warn(f"{problem}, so the hf engine samples, MANY TIMES SLOWER. {_INSTALL}, or set rollout.name=hf")
        return "hf"
    if not dry_run:
        raise UsageError(f"rollout.name=sglang, but {problem}. {_INSTALL}, or set rollout.name=hf")
    warn(f"rollout.name=sglang, but {problem} here. {_INSTALL}")
    return "sglang"


def check_speculation(name: str, config: RolloutConfig) -> None:
    if name == "sglang" and (problem := next(training_problems(config, _sglang_version()), None)):
        raise UsageError(problem)


def check_quantization(name: str, config: RolloutConfig, model: ModelSource, is_trained: bool) -> None:
    """A trained model's weights must be cast at each sync, which is narrower than what SGLang casts at its start."""
    if not config.quantization:
        return
    needs = {"SGLang as the engine": config.name != "hf" and (name == "sglang" or not torch.cuda.is_available())}
    needs["a rollout.dtype of half precision"] = config.dtype != "float32"
    if is_trained:
        needs[f"SGLang {SGLANG_VERSIONS[0]}"] = _sglang_version() == SGLANG_VERSIONS[0]
        needs["rollout.tensor_model_parallel_size=1"] = config.tensor_model_parallel_size == 1
        needs[f"a model of the types {', '.join(_CAST_AT_SYNC)}"] = model.config.model_type in _CAST_AT_SYNC
    if unmet := [need for need, is_met in needs.items() if not is_met]:
        raise UsageError(f"rollout.quantization needs {' and '.join(unmet)}")


def check_replay(name: str, config: RolloutConfig, model: ModelSource) -> None:
    if config.enable_rollout_routing_replay and (obstacle := model.spec.replay_obstacle):
        raise UsageError(f"rollout.enable_rollout_routing_replay cannot work with {model.name}: {obstacle}")
    is_unrecorded = _sglang_version() == SGLANG_VERSIONS[0] and model.config.model_type in ("mixtral", "llama4")
    if name == "sglang" and config.enable_rollout_routing_replay and is_unrecorded:
        raise UsageError(
            f"rollout.enable_rollout_routing_replay: SGLang {SGLANG_VERSIONS[0]} cannot record the experts of "
            f"{model.name}, whose routers do not know their layer. Leave it out, or install {SGLANG_VERSIONS[1]}"
        )


def check_model(name: str, model: ModelSource, is_trained: bool) -> None:
    """Refuses a model that the engine cannot sample from. It needs no weights."""
    if name == "hf":
        obstacle = model.spec.hf_engine_obstacle or cache_obstacle(model)
        advice = ""
    else:
        obstacle = model.spec.sglang_obstacle(_sglang_version(), is_trained)
        advice = "" if model.spec.hf_engine_obstacle else ". Set rollout.name=hf, which is many times slower"
    if obstacle:
        kind = model.config.model_type
        raise UsageError(f"{model.key}: the {name} engine cannot run {model.name} ({kind}): {obstacle}{advice}")


def tp_size(config: RolloutConfig, name: str) -> int:
    """The ranks per engine. A config for GPUs should still run where `auto` falls back on the hf engine."""
    if name == "hf" and config.tensor_model_parallel_size > 1:
        warn("the hf engine runs whole on each rank, whatever rollout.tensor_model_parallel_size says")
    return config.tensor_model_parallel_size if name == "sglang" else 1


async def start_engine(
    name: str,
    config: RolloutConfig,
    model: ModelSource,
    ranks: Ranks,
    limits: EngineLimits,
    seed: int,
    from_disk: bool,
    pause: Callable[[], None] = lambda: None,
) -> Engine:
    """Starts an engine that `ranks` share. Without `from_disk` it has no weights until its first sync.

    It calls `pause` once, before it takes any of the GPU's memory.
    """
    check_model(name, model, is_trained=not from_disk)
    device = ranks.device
    dtype = compute_dtype(device) if config.dtype == "auto" else getattr(torch, config.dtype)
    if name == "hf":
        pause()
        return HFEngine(model, device, dtype, limits.sequences, from_disk, ranks.status.progress)
    from spmd_rl.rollout.backends.sglang.arguments import engine_arguments
    from spmd_rl.rollout.backends.sglang.engine import SessionEngine, SGLangEngine

    if speculates(config) and device.type != "cuda":
        warn("on a CPU, SGLang checks drafts greedily whatever the temperature, so its samples are not the policy's")
    _warn_of_ignored_window(model, limits.tokens_per_sequence)
    kind = SGLangEngine if (version := metadata.version("sglang")).startswith("0.") else SessionEngine
    if kind is SessionEngine:
        say(f"SGLang {version} samples with its own kernels: our faster ones are for {SGLANG_VERSIONS[0]}")
    arguments = engine_arguments(config, model, device, dtype, limits, seed, from_disk)
    engine = kind(arguments, model.spec, ranks, from_disk, model.vision if model.sees else None, pause)
    try:
        await engine.freeze_heaps()
    except BaseException:  # the job ended while the engine started, so nobody else will close it
        engine.close()
        raise
    return engine


def _warn_of_ignored_window(model: ModelSource, longest: int) -> None:
    windows = model.spec.attention_windows if model.spec.sglang_ignores_window else []
    if (window := min(filter(None, windows), default=longest)) < longest:
        warn(
            f"SGLang ignores the sliding window of {model.name}, so past {window} tokens it samples from another model "
            f"than the one that is trained. Set rollout.max_model_len={window}"
        )


def _sglang_version() -> str:
    """A dry run may have no SGLang, and then assumes the one that is installed by default."""
    return SGLANG_VERSIONS[0] if _sglang_problem() else metadata.version("sglang")


def _sglang_problem() -> str | None:
    try:
        found = metadata.version("sglang")
    except metadata.PackageNotFoundError:
        return f"SGLang is not installed (supported: {', '.join(SGLANG_VERSIONS)})"
    if found not in SGLANG_VERSIONS:
        return f"SGLang {found} is installed (supported: {', '.join(SGLANG_VERSIONS)})"
    return None
