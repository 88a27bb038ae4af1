"""Finds the experts of a mixture in a transformers model, and notes which of them its tokens visit."""

from torch import nn


def is_fused_experts(module: nn.Module) -> bool:
    """Whether the module holds a layer's experts as stacked matrices, behind transformers' common interface."""
    return hasattr(module, "is_transposed") and hasattr(module, "has_gate")
