"""Model FLOPs utilisation, counted as 6 x parameters x tokens really computed (4 x if frozen), without attention."""

from collections.abc import Iterable
from typing import Any

import torch

from spmd_rl.engine.packing import PackedRow

# Dense bfloat16 TFLOP/s from the vendor's data sheets. The first match counts.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "H800": 989, "A100": 312, "B200": 2250}


def peak_flops(device: torch.device) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((peak * 1e12 for model, peak in _PEAKS.items() if model in name), None)


def training_flops(model: Any, rows: Iterable[PackedRow]) -> float:
    config = model.config.get_text_config()
    experts = getattr(config, "num_experts", None) or getattr(config, "num_local_experts", None)
    active = config.num_experts_per_tok / experts if experts else 1
    decoder = sum(
        _per_token(parameter) * (active if ".experts." in name else 1)
        for name, parameter in model.base_model.named_parameters()
    )
    body = decoder - _per_token(model.get_input_embeddings().weight)
    head = _per_token(model.get_output_embeddings().weight)
    return sum(body * len(row.token_ids) + head * len(row.targets) for row in rows)


def _per_token(parameter: torch.Tensor) -> float:
    return parameter.numel() * (6.0 if parameter.requires_grad else 4.0)
