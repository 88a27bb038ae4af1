"""LoRA adapters, through peft: adding them, turning them off, merging them and saving them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.pytorch_utils import Conv1D

from spmd_rl.config.adapter import ADAPTER_FOLDER, ADAPTER_KEY, ADAPTER_WEIGHTS, adapter_weights
from spmd_rl.config.schema import ModelConfig
from spmd_rl.console import warn
from spmd_rl.errors import UsageError
from spmd_rl.models.fetch import lasting_path

_WRAPPER = re.compile(r"\.(base_layer|lora_[AB]\.default)(?=\.)")
Tensors = dict[str, torch.Tensor]


def add_adapters(model: Any, settings: ModelConfig, seed: int = 0) -> Any:
    """Adds LoRA adapters to the model, and freezes its other weights. Without `lora_rank` it changes nothing."""
    if not settings.lora_rank:
        return model
    try:
        import peft
    except ImportError as error:
        advice = "Install it from the project's folder with `pip install '.[lora]'`"
        raise UsageError(f"LoRA needs peft. {advice}") from error
    decoder = {name: module for name, module in model.named_modules() if module is not model.get_output_embeddings()}
    linear = {name: module for name, module in decoder.items() if isinstance(module, torch.nn.Linear | Conv1D)}
    targets = _targets(settings.target_modules, list(linear))
    if settings.target_modules == ["all-linear"] and _reaches_experts(model, targets):
        targets = [name for name in targets if name not in ("gate_proj", "up_proj", "down_proj")]
    excluded = _matching(settings.exclude_modules, list(linear), "model.exclude_modules")
    if settings.exclude_modules and not (excluded or settings.lora_adapter_path or model.device.type == "meta"):
        warn(f"model.exclude_modules matches no linear layer, such as {next(iter(linear))}")
    excluded += [name for name in decoder if name.endswith("patch_embed.proj")]  # a convolution
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,
        target_modules=targets,
        exclude_modules=excluded or None,
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in linear.values()),
    )
    try:
        with torch.random.fork_rng(devices=[]):  # each rank draws the same adapters, and keeps its shard
            torch.default_generator.manual_seed(seed % 2**63)
            peft.inject_adapter_in_model(config, model)
    except ValueError as error:
        raise UsageError(f"model.target_modules: {str(error).splitlines()[0]}") from error
    if odd := [name for name in _adapted(model) if name not in linear]:
        raise UsageError(f"model.target_modules: peft would adapt {odd[0]} too. Name only the attention's layers")
    config.base_model_name_or_path = lasting_path(settings.path or "")
    if settings.lora_adapter_path:
        _load_adapters(model, adapter_weights(settings.lora_adapter_path))
    return model


def _load_adapters(model: Any, file: Path) -> None:
    """Refuses a file that does not fit exactly, of which peft would load a part. A skeleton is only checked."""
    try:
        stored = load_file(file)
    except (SafetensorError, OSError) as error:
        raise UsageError(f"{ADAPTER_KEY}: cannot read {file}: {error}") from error
    own = {_peft_name(name): tensor for name, tensor in adapter_tensors(dict(model.named_parameters())).items()}
    # Qwen3.5's text model alone has the same layers as the whole model, without this part of their names.
    stored, own = ({name.replace(".language_model.", "."): each[name] for name in each} for each in (stored, own))
    shapes = [{(name, tensor.shape) for name, tensor in tensors.items()} for tensors in (stored, own)]
    if odd := shapes[0] ^ shapes[1]:
        raise UsageError(f"{ADAPTER_KEY}: {file} does not fit model.path, first at {min(odd)[0]}")
    for name, parameter in own.items():
        if not parameter.is_meta:
            parameter.data = stored[name].to(parameter.device, torch.float32, copy=True)


def _targets(wanted: list[str], linear: list[str]) -> list[str] | str:
    """peft's `target_modules`: a list of the ends of layers' names, or one pattern for whole names."""
    # A layer in a Sequential is "mlp.0". Its number alone would match the first block too.
    every_kind = sorted({re.sub(r".*\.(?!\d+$)", "", name) for name in linear})
    if wanted == ["all-linear"]:
        return every_kind  # peft's own "all" takes in fused experts
    if pattern := _pattern(wanted):
        if _matching(wanted, linear, "model.target_modules"):
            return pattern
        raise UsageError(f"model.target_modules: {pattern} matches no linear layer's whole name, such as {linear[0]}")
    for target in wanted:
        if not any(f".{name}".endswith(f".{target}") for name in linear):
            raise UsageError(f"model.target_modules: {target} is none of the decoder's linear layers, {every_kind}")
    return wanted


def _pattern(wanted: list[str]) -> str | None:
    return wanted[0] if len(wanted) == 1 and re.search(r"[*+?|(\[\\^$]", wanted[0]) else None


def _matching(wanted: list[str], names: list[str], key: str) -> list[str]:
    if not (pattern := _pattern(wanted)):
        return [name for name in names if f".{name}".endswith(tuple(f".{end}" for end in wanted))]
    try:
        return [name for name in names if re.fullmatch(pattern, name)]
    except re.error as error:
        raise UsageError(f"{key}: {pattern} is not a valid pattern: {error}") from None


def _reaches_experts(model: Any, targets: list[str] | str) -> bool:
    """Whether peft would take the names of a shared expert's layers, or a dense MLP's, for fused experts too."""
    from peft import LoraConfig
    from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

    trial = LoraConfig(target_modules=targets)
    convert_peft_config_for_transformers(trial, model, get_model_conversion_mapping(model))
    return bool(trial.target_parameters)


@contextmanager
def adapters_off(model: Any) -> Iterator[None]:
    """For passes without gradients. peft's `enable_adapters` would also unfreeze the adapters of a frozen tower."""
    layers = _adapted(model).values()
    for layer in layers:
        layer._disable_adapters = True
    yield
    for layer in layers:
        layer._disable_adapters = False


def plain_name(name: str) -> str:
    """The name of the weight that a tensor belongs to, in the model without adapters."""
    return _WRAPPER.sub("", name)


def adapter_tensors(tensors: dict[str, Any]) -> dict[str, Any]:
    return {name: tensor for name, tensor in tensors.items() if re.search(r"\.lora_[AB]\.default\.", name)}


def merge_adapters(model: Any, tensors: Tensors) -> Tensors:
    """New weights with their adapters added. peft merges in place, and undoing that in bfloat16 loses precision."""
    adapters = adapter_tensors(tensors)
    merged = {plain_name(name): tensor for name, tensor in tensors.items() if name not in adapters}
    for name in {plain_name(name).removesuffix(".weight") for name in adapters}:
        layer = model.get_submodule(name)
        weight = merged[f"{name}.weight"]
        down, up = (adapters[f"{name}.lora_{half}.default.weight"].float() for half in "AB")
        change = (up * layer.scaling["default"]) @ down
        merged[f"{name}.weight"] = _rounded(weight + (change.T if layer.fan_in_fan_out else change), weight.dtype)
    return merged


def save_adapter_config(folder: Path, model: Any) -> None:
    if _adapted(model):
        model.peft_config["default"].save_pretrained(folder / ADAPTER_FOLDER)


def save_adapters(folder: Path, adapters: Tensors) -> None:
    named = {_peft_name(name): tensor.cpu().contiguous() for name, tensor in adapters.items()}
    save_file(named, folder / ADAPTER_FOLDER / ADAPTER_WEIGHTS, metadata={"format": "pt"})


def _peft_name(name: str) -> str:
    """The name under which `PeftModel.from_pretrained` reads a tensor."""
    return f"base_model.model.{name.replace('.default.', '.')}"


def _adapted(model: Any) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


def _rounded(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Rounds without bias. Plain rounding would undo any change to a bfloat16 weight that is below half a step."""
    if dtype != torch.bfloat16:
        return values.to(dtype)
    # The same on every rank and device: multiples of the golden ratio, in the 16 bits that are cut off.
    dither = torch.arange(values.numel(), dtype=torch.int32, device=values.device).bitwise_and_(0xFFFF)
    dither = dither.mul_(25033).bitwise_and_(0xFFFF).view(values.shape)
    return dither.add_(values.view(torch.int32)).bitwise_and_(~0xFFFF).view(torch.float32).to(dtype)
