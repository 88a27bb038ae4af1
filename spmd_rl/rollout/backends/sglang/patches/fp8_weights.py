"""Lets a sync reach weights that SGLang has cast to FP8, with a scale for each row. For 0.5.17, on one shard.

SGLang casts them once, at its start, and would then take new ones only if they came cast and scaled.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

_DTYPE = torch.float8_e4m3fn
_PARTS = {"q": 0, "k": 1, "v": 2, 0: 0, 1: 1}  # of a fused layer, as SGLang names them


def cast_on_load(model: Any) -> None:
    for layer in model.modules():
        is_cast = type(getattr(layer, "quant_method", None)).__name__ == "Fp8LinearMethod"
        if is_cast and layer.tp_size == 1:
            layer.weight.weight_loader = partial(_load, layer)


def _load(layer: Any, weight: Tensor, loaded: Tensor, part: str | int | None = None) -> None:
    """In place, since CUDA graphs hold the addresses. SGLang keeps `weight` transposed."""
    rows, scales = weight.T, layer.weight_scale.view(-1)
    if part is not None:
        rows, scales = (each.split(layer.logical_widths)[_PARTS[part]] for each in (rows, scales))
    if loaded.shape != rows.shape:
        raise ValueError(f"a weight of shape {list(rows.shape)} came as {list(loaded.shape)}")
    scales.copy_(loaded.abs().amax(1).float().clamp(min=1e-10) / torch.finfo(_DTYPE).max)
    rows.copy_(loaded / scales[:, None])
