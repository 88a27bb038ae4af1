"""Builds transformers models, and names their tensors as a checkpoint on disk does."""

import copy
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from math import prod
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers.core_model_loading import PrefixChange

from spmd_rl.config.schema import ModelConfig
from spmd_rl.console import warn
from spmd_rl.errors import UsageError
from spmd_rl.models.fetch import stored_names, weight_files
from spmd_rl.models.lora import adapter_tensors, add_adapters, merge_adapters, plain_name
from spmd_rl.models.source import ModelSource, ModelSources
from spmd_rl.models.spec import ModelSpec

NamedTensors = Iterable[tuple[str, torch.Tensor]]


def compute_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def load_model(source: ModelSource, dtype: torch.dtype | None = None, kind: Any = None, needs_head: bool = True) -> Any:
    """Loads the model on the host. In its stored dtype (None) it maps the files, which a node's ranks then share."""
    try:
        model, report = (kind or source.model_class).from_pretrained(
            source.folder,
            config=copy.deepcopy(source.config),
            dtype=dtype or _stored_dtype(source),
            attn_implementation=source.spec.attention_implementation,
            trust_remote_code=source.trust_remote_code,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except SafetensorError as error:
        raise UsageError(f"{source.key}: the weights of {source.name} are damaged: {error}") from error
    # transformers would fill these with random numbers.
    unfilled = {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}
    if absent := sorted(name for name in unfilled if needs_head or name.startswith(model.base_model_prefix)):
        raise UsageError(f"{source.key}: {source.name} has no weights of the right shape for {some_of(absent)}")
    if needs_head and (unused := sorted(name for name in report["unexpected_keys"] if not _is_extra(source, name))):
        warn(f"{source.key}: the model has no place for these tensors of {source.name}: {some_of(unused)}")
    if source.config is source.text_config:
        # A text model that was cut from a larger one may be stored with that one's prefix, which SGLang does not read.
        model._weight_conversions = [each for each in model._weight_conversions if not isinstance(each, PrefixChange)]
    source.spec.correct(model)
    model.vision = source.vision if source.sees else None
    return model.eval()


def is_text_part(model: Any, source: ModelSource) -> bool:
    """Whether transformers has left the source's towers out of the model, as it does for Qwen3.5."""
    return model.config.model_type != source.config.model_type


def with_towers(weights: NamedTensors, source: ModelSource) -> Iterator[tuple[str, torch.Tensor]]:
    """The weights of a text part, then the rest of the whole model as the source stores it."""
    stored = stored_names(source.folder)
    for name, tensor in weights:
        yield (f"language_model.{name}" if f"language_model.{name}" in stored else name), tensor  # as in Llama 4
    for name, file in stored.items():
        if _is_extra(source, name):
            with safe_open(file, "pt") as tensors:
                yield name, tensors.get_tensor(name)


def skeleton(source: ModelSource, kind: Any = None) -> Any:
    """The model's structure, without memory for its weights."""
    with torch.device("meta"):
        kind = kind or source.model_class
        return kind.from_config(copy.deepcopy(source.config), trust_remote_code=source.trust_remote_code)


def with_value_head(model: Any) -> Any:
    """Replaces the output layer by one that gives a single number. It starts at 0, so on all ranks alike."""
    head = torch.nn.Linear(model.get_output_embeddings().weight.shape[1], 1)
    for parameter in head.parameters():
        torch.nn.init.zeros_(parameter)
    model.set_output_embeddings(head)
    return model


def saved_tensors(model: Any) -> dict[str, torch.Tensor]:
    """Parameters and persistent buffers, a tied pair under its first name only."""
    first: dict[int, tuple[str, torch.Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first.setdefault(id(tensor), (name, tensor))
    return dict(first.values())


def trained_tensors(model: Any) -> dict[str, torch.Tensor]:
    """What a checkpoint must hold: with adapters, only those."""
    tensors = saved_tensors(model)
    return adapter_tensors(tensors) or tensors


def checkpoint_shapes(sources: ModelSources, config: ModelConfig) -> dict[str, dict[str, torch.Tensor]]:
    """The weights that a run's checkpoints hold, without memory, by how their names begin."""
    shapes = {"model.": trained_tensors(add_adapters(skeleton(sources.policy), config))}
    if sources.critic:
        shapes["critic.model."] = trained_tensors(with_value_head(skeleton(sources.critic)))
    return shapes


def as_on_disk(
    model: Any, names: Iterable[str], fetch: Callable[[list[str]], dict[str, torch.Tensor]]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Fetches a layer at a time, merges its adapters, and undoes what transformers fuses or renames in memory."""
    spec = ModelSpec.of(model.config)
    for _, layer in groupby(names, key=_layer_of):
        yield from spec.names_on_disk(model, merge_adapters(model, fetch(list(layer)))).items()


def stored_weights(model: Any, device: torch.device) -> Iterator[tuple[str, torch.Tensor]]:
    """What a trainer that had loaded the model would give an engine."""
    tensors = saved_tensors(model)
    return as_on_disk(model, tensors, lambda names: {name: tensors[name].detach().to(device) for name in names})


def some_of(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _is_extra(source: ModelSource, name: str) -> bool:
    """Whether the tensor is of a tower, or of a head for multi-token prediction. Training on text uses neither."""
    return name.startswith("mtp.") or bool(re.search(source.spec.tower_pattern, name))


def _layer_of(name: str) -> list[str]:
    parts = plain_name(name).split(".")
    return parts[: next((i + 1 for i, part in enumerate(parts) if part.isdigit()), -1)]


def _stored_dtype(source: ModelSource) -> torch.dtype | str:
    """The commonest dtype in the files. config.json may name a narrower type than they hold."""
    file = weight_files(source.folder)[0]
    if file.suffix != ".safetensors":
        return "auto"
    elements: Counter[str] = Counter()
    with safe_open(file, "pt") as tensors:
        for name in tensors.keys():  # noqa: SIM118
            part = tensors.get_slice(name)
            elements[part.get_dtype()] += prod(part.get_shape())
    return {"BF16": torch.bfloat16, "F16": torch.float16}.get(elements.most_common(1)[0][0], torch.float32)
