"""Restores weights that SGLang makes for itself, and that no sync reaches. For 0.5.17 and 1.0.1."""

from typing import Any


def restore_derived_weights(model: Any) -> None:
    """In place, since CUDA graphs hold their addresses."""
    for module in model.modules():
        if (copy := getattr(module, "_weight_fp32", None)) is not None:  # GLM's router makes it at its first forward
            copy.copy_(module.weight)
        if getattr(module, "has_weight", True) is False:  # sleep discards the ones of Llama 4's QK norm
            module.weight.fill_(1)
        if getattr(module, "k_scale_float", None) is not None:  # an FP8 engine has these for its KV cache
            module.k_scale.fill_(module.k_scale_float)
            module.v_scale.fill_(module.v_scale_float)
