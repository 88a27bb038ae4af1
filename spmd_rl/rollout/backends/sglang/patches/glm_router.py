"""Renews the float32 copy that a GLM mixture's router makes of its weight at its first forward. For 0.5.17."""

from typing import Any


def renew_router_copies(model: Any) -> None:
    for module in model.modules():
        if (copy := getattr(module, "_weight_fp32", None)) is not None:
            copy.copy_(module.weight)  # in place, since CUDA graphs hold its address
