"""The arguments and environment that SGLang starts with."""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from types import ModuleType
from typing import Any

import torch

from spmd_rl.config.derived import engine_sleeps
from spmd_rl.config.schema import RolloutConfig
from spmd_rl.errors import UsageError
from spmd_rl.models.fetch import stored_names
from spmd_rl.models.source import ModelSource
from spmd_rl.parallel.devices import is_hopper
from spmd_rl.parallel.rendezvous import ranks_per_gpu
from spmd_rl.rollout.backends.protocol import EngineLimits
from spmd_rl.rollout.backends.sglang.patches import seeing
from spmd_rl.rollout.backends.sglang.speculation import draft_arguments, draft_positions, speculates

LOADER = "spmd_rl.rollout.backends.sglang.patches.weight_loader.handle_message"
# SGLang keeps the last few positions of its context, and a page of its cache, to itself.
SPARE_POSITIONS = 8
_SPARE_CACHE = 256
_LONG_CONTEXT = 3072
_BURST = 8
# SGLang's own list has 58 sizes, which take long to capture. A larger prefill keeps the GPU busy without a graph.
_PREFILL_GRAPHS = 4, 8, 16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048
PLAIN_CACHES = "llama", "mistral", "mixtral", "phi3", "glm4", "glm4_moe", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"
_WINDOWED_CACHES = "gpt_oss", "llama4"
_AGAINST_BURSTS = re.compile("overlap|radix|page_size|speculative|attention_backend|dp_attention|hierarchical|lmcache")


def engine_arguments(
    config: RolloutConfig,
    source: ModelSource,
    device: torch.device,
    dtype: torch.dtype,
    limits: EngineLimits,
    seed: int,
    from_disk: bool,
) -> dict[str, Any]:
    if from_disk:
        _check_names(source)
    context = limits.tokens_per_sequence + SPARE_POSITIONS + draft_positions(config)
    arguments: dict[str, Any] = {
        "model_path": str(source.folder),
        "trust_remote_code": source.trust_remote_code,
        "json_model_override_args": json.dumps(_config_changes(source, limits.tokens_per_sequence)),
        "load_format": config.load_format or ("auto" if from_disk else "dummy"),
        "custom_weight_loader": [LOADER],
        "device": device.type,
        "dtype": str(dtype).removeprefix("torch."),
        "random_seed": seed % 2**31,
        "skip_tokenizer_init": not (config.stop or config.custom_episode.path),  # only stop strings need text
        "context_length": context,
        "max_running_requests": limits.sequences,
        "max_total_tokens": limits.sequences * context + _SPARE_CACHE,
        "mem_fraction_static": config.gpu_memory_utilization / ranks_per_gpu(),
        "disable_cuda_graph": config.enforce_eager,
        "sleep_on_idle": True,  # or it spins a core while the trainer works
    }
    if config.quantization:
        arguments["quantization"] = config.quantization
    if config.max_num_batched_tokens:
        arguments |= dict.fromkeys(("chunked_prefill_size", "max_prefill_tokens"), config.max_num_batched_tokens)
    if source.sees and source.vision.family.attends_both_ways:  # a chunk could end inside an image
        arguments["chunked_prefill_size"] = -1
    if config.enable_rollout_routing_replay and not from_disk:
        arguments["enable_return_routed_experts"] = True
    if speculates(config):
        arguments |= draft_arguments(config)
    if (steps := config.decode_steps or _default_steps(config, source)) > 1:  # a burst takes the place of the overlap
        arguments |= {"decode_steps": steps, "disable_overlap_schedule": True}  # the first is for patches/launch.py
    if _cascades(config, source):
        arguments |= {"cascade_attention": True, "disable_overlap_schedule": True}  # likewise
    if device.type == "cuda":
        arguments["base_gpu_id"] = device.index
        arguments["enable_memory_saver"] = engine_sleeps(config) and not from_disk
        if arguments["enable_memory_saver"] and source.config.model_type in _WINDOWED_CACHES:
            arguments["disable_hybrid_swa_memory"] = True  # 0.5.17 never frees that kind of cache
        if source.spec.experts and not from_disk:  # other kernels reorder the weights, or record no routes
            arguments["moe_runner_backend"] = "triton"
        if source.config is not source.text_config:  # our pixels are on the host, and its pool for others takes 1 GiB
            arguments["mm_feature_transport"] = "cpu"
        if context > _LONG_CONTEXT:  # the last few long responses would leave most of the GPU idle
            arguments["triton_attention_num_kv_splits"] = 32
        if not any("cuda_graph" in name and "prefill" not in name for name in config.engine_kwargs):
            arguments["cuda_graph_bs_decode"] = _graph_sizes(limits.sequences)
        is_changed = config.max_num_batched_tokens or any(re.search("prefill|graph", n) for n in config.engine_kwargs)
        if source.config.model_type in PLAIN_CACHES and not is_changed:
            arguments["cuda_graph_bs_prefill"] = [n for n in _PREFILL_GRAPHS if n <= arguments["max_total_tokens"]]
    return arguments | config.engine_kwargs


@contextmanager
def engine_environment(rendezvous: dict[str, str]) -> Iterator[None]:
    """Sets the environment while SGLang starts its processes, which inherit it."""
    defaults = {
        "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",  # for the spare positions, which stay unused
        "SGLANG_FORCE_STREAM_INTERVAL": str(2**30),  # nobody reads partial output
        "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0",  # it sizes itself by the fullest GPU anyway
        "TQDM_DISABLE": "1",  # every rank's engine would draw bars into one log
        **seeing.ENVIRONMENT,
    }
    changes = {name: value for name, value in defaults.items() if name not in os.environ} | rendezvous
    before = dict(os.environ)
    os.environ.update(changes)
    main = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")  # or each process would run the caller's script again
    try:
        yield
    finally:
        sys.modules["__main__"] = main
        # SGLang sets NCCL's variables here too. A rank that kept them could not talk to one without an engine.
        for name in [name for name in os.environ if name in changes or name.startswith("NCCL_")]:
            del os.environ[name]
        os.environ.update({name: value for name, value in before.items() if name not in os.environ})


def _default_steps(config: RolloutConfig, source: ModelSource) -> int:
    """A burst only where patches/bursts.py is sure to take it. On other GPUs, SGLang picks other attention kernels."""
    if not is_hopper("cuda") or metadata.version("sglang") != "0.5.17":
        return 1
    has_penalty = config.presence_penalty or config.frequency_penalty or config.repetition_penalty != 1
    needs_each_token = has_penalty or config.renormalize or config.enable_rollout_routing_replay
    is_plain = source.config.model_type in PLAIN_CACHES and not source.spec.has_sliding_window
    is_changed = any(map(_AGAINST_BURSTS.search, config.engine_kwargs))
    return _BURST if is_plain and not (needs_each_token or is_changed) else 1


def _cascades(config: RolloutConfig, source: ModelSource) -> bool:
    if config.cascade_attention is not None:
        return config.cascade_attention
    return config.decode_steps != 1 and _default_steps(config, source) > 1


def _check_names(source: ModelSource) -> None:
    """SGLang passes over names that it does not know, and would sample from random weights."""
    names = stored_names(source.folder) if source.config is source.text_config else {}
    if any(name.startswith("model.language_model.") for name in names):
        raise UsageError(
            f"{source.key}: {source.name} is a text model whose weights are named as those of one with a vision tower, "
            "so SGLang would load none. Write it again with `spmd_rl export`, or set rollout.name=hf"
        )
    if source.config.model_type == "llama4_text" and any(name.endswith("experts.gate_up_proj") for name in names):
        raise UsageError(
            f"{source.key}: SGLang loads the fused experts of {source.name} only into the whole model, "
            "with its vision tower. Set rollout.name=hf, which is many times slower"
        )


def _config_changes(source: ModelSource, longest: int) -> dict[str, Any]:
    changes = source.config_changes
    if source.sees and (ours := source.vision.family.sglang_model):
        changes = changes | {"architectures": [ours]}
    added = source.spec.sglang_overrides()
    rope = getattr(source.text_config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "dynamic" and longest <= (source.spec.rotary_switch or 0):
        # transformers scales only past that length, and SGLang always.
        kept = {name: value for name, value in rope.items() if name not in ("type", "factor")}
        added |= {"rope_parameters": kept | {"rope_type": "default"}}
    if source.config is source.text_config or not added:
        return changes | added
    return changes | {"text_config": changes.get("text_config", {}) | added}


def _graph_sizes(sequences: int) -> list[int]:
    """Batch sizes for CUDA graphs, a quarter apart. SGLang's own list stops early, and takes long to capture."""
    sizes = {1, 2, 4, 8, 12} | {base * quarters for base in (2**n for n in range(2, 12)) for quarters in (4, 5, 6, 7)}
    return [*sorted(size for size in sizes if size < sequences), sequences]
