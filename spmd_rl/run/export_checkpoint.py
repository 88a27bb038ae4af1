"""`spmd_rl export`: a checkpoint as a Hugging Face folder, a layer at a time, on the CPU."""

from pathlib import Path
from typing import Any

import torch

from spmd_rl.config.adapter import ADAPTER_FOLDER
from spmd_rl.config.schema import DTYPES, ModelConfig
from spmd_rl.console import say
from spmd_rl.errors import UsageError
from spmd_rl.models.instantiate import as_on_disk, load_model, saved_tensors, skeleton, trained_tensors
from spmd_rl.models.lora import adapter_tensors, add_adapters
from spmd_rl.models.source import ModelSource
from spmd_rl.models.vision import FAMILIES
from spmd_rl.run.checkpoint import METADATA_FOLDER, Checkpoint
from spmd_rl.run.export import BASE_NOTE, export_model
from spmd_rl.storage import read_json, require_writable


def export(path: str, output: str, dtype_name: str, trust_remote_code: bool, base: str | None = None) -> None:
    folder = Path(output).expanduser().resolve()
    if dtype_name not in DTYPES:
        raise UsageError(f"--dtype must be one of {', '.join(DTYPES)}, not {dtype_name!r}")
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise UsageError(f"OUTPUT_DIR: {output} exists already, and is not an empty folder")
    require_writable(folder.parent, "OUTPUT_DIR")
    checkpoint = Checkpoint.named_by_user(path, "CHECKPOINT")
    source = ModelSource(ModelConfig(str(checkpoint.folder / METADATA_FOLDER), trust_remote_code))
    source.sees = source.config.model_type in FAMILIES  # a checkpoint of the text model alone has that one's config
    dtype = source.config.dtype if dtype_name == "auto" else getattr(torch, dtype_name)
    source, model = _model_to_fill(checkpoint, source, base)
    tensors = saved_tensors(model)
    parameters = dict(model.named_parameters())
    stored = trained_tensors(model)

    def read(names: list[str]) -> dict[str, torch.Tensor]:
        """Those tensors from the checkpoint, or from the base model if they are frozen."""
        dtypes = {name: dtype if name in parameters else _widened(tensors[name]) for name in names}
        dtypes |= dict.fromkeys(adapter_tensors(dtypes), torch.float32)
        loaded = {name: torch.empty(tensors[name].shape, dtype=dtypes[name]) for name in names if name in stored}
        if loaded:
            checkpoint.load_into({"model": loaded}, group=None)
        return {name: loaded[name] if name in loaded else tensors[name].detach().to(dtypes[name]) for name in names}

    weights = as_on_disk(model, tensors, read)
    adapters = read(list(adapter_tensors(tensors)))
    export_model(folder, weights, adapters, source, model, dtype, {"step": checkpoint.step})
    say(f"wrote the model of step {checkpoint.step} to {output}")


def _widened(buffer: torch.Tensor) -> torch.dtype:
    """A skeleton may hold a router's bias in bfloat16 where the trained model had float32."""
    return torch.float32 if buffer.is_floating_point() else buffer.dtype


def _model_to_fill(checkpoint: Checkpoint, saved: ModelSource, path: str | None) -> tuple[ModelSource, Any]:
    """The run's base model where the checkpoint holds only a part of the weights, or else a skeleton."""
    adapter = read_json(saved.folder / ADAPTER_FOLDER / "adapter_config.json")
    note = read_json(saved.folder / BASE_NOTE)
    if not (path := path or (adapter and adapter["base_model_name_or_path"]) or (note and note["path"])):
        return saved, skeleton(saved)
    run = checkpoint.state["identity"]
    lora = {name: run[f"model.{name}"] for name in ("lora_rank", "lora_alpha", "target_modules")}
    lora["exclude_modules"] = run.get("model.exclude_modules", [])
    settings = ModelConfig(path, saved.trust_remote_code, override_config=run["model.override_config"], **lora)
    held = "adapters" if adapter else "the text model"
    base = ModelSource(settings, f"the checkpoint holds only {held}, and needs --base-model")
    if not adapter and base.config.model_type == saved.config.model_type:
        raise UsageError(f"--base-model is for a LoRA run, and {checkpoint.folder} holds all weights itself")
    base.sees = saved.sees
    base.fetch_weights()
    if base.fingerprint() != run["content of model.path"]:
        trained = "these adapters were trained on" if adapter else "this run started from"
        raise UsageError(f"{path} is not the model that {trained}: name it with --base-model")
    base.tokenizer = saved.tokenizer  # with the run's chat template
    return base, add_adapters(load_model(base), settings)
