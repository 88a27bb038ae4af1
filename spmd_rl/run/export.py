"""Writes a Hugging Face model folder from a stream of tensors."""

import copy
import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from spmd_rl.console import warn
from spmd_rl.models.fetch import lasting_path, stored_names
from spmd_rl.models.instantiate import NamedTensors, is_text_part, with_towers
from spmd_rl.models.lora import save_adapter_config, save_adapters
from spmd_rl.models.source import ModelSource
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.run.snapshots import NOTE
from spmd_rl.storage import publish

BASE_NOTE = "base_model.json"  # in a checkpoint that holds only a model's text part, says where the whole one is
SHARD_BYTES = 2 << 30


def save_metadata(folder: Path, source: ModelSource, model: Any, dtype: torch.dtype) -> None:
    """Writes what `spmd_rl export` needs beside a checkpoint's tensors."""
    _save_configs(folder, source, model, dtype, is_whole=False)
    if is_text_part(model, source):
        (folder / BASE_NOTE).write_text(json.dumps({"path": lasting_path(source.name)}))


def export_model(
    folder: Path,
    weights: NamedTensors,
    adapters: dict[str, torch.Tensor],
    source: ModelSource,
    model: Any,
    dtype: torch.dtype,
    note: dict[str, Any],
    ranks: Ranks | None = None,
) -> None:
    """Writes the folder, which appears whole. Ranks take turns to write a shard, so none holds more than one."""
    is_whole = is_text_part(model, source)
    if is_whole and not stored_names(source.folder):
        warn(f"the export is the text model alone: the towers of {source.name} can be copied only from safetensors")
        is_whole = False
    draft = folder.with_name(f".{folder.name}.tmp")
    rank, size = (ranks.rank, ranks.size) if ranks else (0, 1)
    barrier = ranks.barrier if ranks else lambda: None
    if rank == 0:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
    barrier()
    shards, total_bytes = _write_shards(draft, with_towers(weights, source) if is_whole else weights, rank, size)
    barrier()
    if rank == 0:
        _name_shards(draft, shards, total_bytes)
        _save_configs(draft, source, model, dtype, is_whole)
        if adapters:
            save_adapters(draft, adapters)
        (draft / NOTE).write_text(json.dumps(note))
        publish(draft, folder)
    barrier()


def _save_configs(folder: Path, source: ModelSource, model: Any, dtype: torch.dtype, is_whole: bool) -> None:
    config = copy.deepcopy(source.config if is_whole else model.config)
    config.architectures = config.architectures if is_whole else [type(model).__name__]
    config.dtype = dtype
    config.get_text_config().dtype = dtype
    source.save_metadata(folder, config)
    save_adapter_config(folder, model)


def _write_shards(folder: Path, weights: NamedTensors, rank: int, size: int) -> tuple[list[list[str]], int]:
    shards: list[list[str]] = [[]]
    held: dict[str, torch.Tensor] = {}
    used = total = 0

    def flush() -> None:
        if held:
            save_file(held, folder / str(len(shards) - 1), metadata={"format": "pt"})
            held.clear()

    for name, tensor in weights:
        if used and used + tensor.nbytes > SHARD_BYTES:
            flush()
            shards.append([])
            used = 0
        shards[-1].append(name)
        used += tensor.nbytes
        total += tensor.nbytes
        if (len(shards) - 1) % size == rank:
            held[name] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
    flush()
    return shards, total


def _name_shards(folder: Path, shards: list[list[str]], total_bytes: int) -> None:
    if len(shards) == 1:
        (folder / "0").rename(folder / "model.safetensors")
        return
    files = [f"model-{number + 1:05d}-of-{len(shards):05d}.safetensors" for number in range(len(shards))]
    for number, file in enumerate(files):
        (folder / str(number)).rename(folder / file)
    weight_map = {name: file for file, names in zip(files, shards, strict=True) for name in names}
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
