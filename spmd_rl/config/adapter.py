"""The LoRA adapter that a run starts from: where its files are, and the keys that follow from them."""

import json
from pathlib import Path
from typing import Any

from spmd_rl.config.schema import ModelConfig
from spmd_rl.errors import UsageError
from spmd_rl.storage import local_path

ADAPTER_FOLDER = "lora_adapter"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_KEY = "model.lora_adapter_path"
_SHAPE = {"lora_rank": "r", **{name: name for name in ("lora_alpha", "target_modules", "exclude_modules")}}
# Options of peft under which the same tensors mean something else, with the values that are plain LoRA.
_PLAIN: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),  # the others also change the base model
    **dict.fromkeys(("use_dora", "use_rslora", "rank_pattern", "alpha_pattern", "alora_invocation_tokens"), ()),
    **dict.fromkeys(("modules_to_save", "target_parameters", "layers_to_transform", "layer_replication"), ()),
}


def adapter_weights(path: str) -> Path:
    """The file of an adapter in peft's format. `path` may also be a model that a LoRA run has exported."""
    for folder in (local_path(path), local_path(path) / ADAPTER_FOLDER):
        if (folder / ADAPTER_WEIGHTS).is_file():
            return folder / ADAPTER_WEIGHTS
    raise UsageError(f"{ADAPTER_KEY}: {path} is not a folder with {ADAPTER_WEIGHTS}")


def adopt_adapter(model: ModelConfig, command: str) -> list[str]:
    """Sets the keys of LoRA to those of the adapter, if one is named. Returns a remark for each that it overrules."""
    if not model.lora_adapter_path:
        return []
    if command in ("generate", "eval"):
        raise UsageError(f"{ADAPTER_KEY} is for training: {command} needs the merged model as model.path")
    stored = _stored_config(adapter_weights(model.lora_adapter_path).with_name("adapter_config.json"))
    remarks = []
    for key, name in _SHAPE.items():
        value = stored.get(name) or []
        if key.endswith("_modules"):
            value = sorted(map(str, value if isinstance(value, list) else [value]))
        elif not isinstance(value, int | float) or value != int(value):
            raise UsageError(f"{ADAPTER_KEY}: its {name} must be a whole number, not {stored.get(name)!r}")
        else:
            value = int(value)
        if getattr(model, key) not in (value, getattr(ModelConfig(), key)):
            remarks.append(f"model.{key} is {value}, as in the adapter, and not {getattr(model, key)}")
        setattr(model, key, value)
    return remarks


def _stored_config(file: Path) -> dict[str, Any]:
    try:
        stored = dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"{ADAPTER_KEY}: cannot read {file}: {error}") from None
    for name, plain in _PLAIN.items():
        if stored.get(name) and stored[name] not in plain:
            raise UsageError(f"{ADAPTER_KEY}: {name}={stored[name]} is not plain LoRA. Merge that adapter with peft")
    return stored
