"""Finds the experts of a mixture in a transformers model, and gives a rank its part of them."""

import re
from typing import Any

from torch import nn

from spmd_rl.errors import UsageError


def is_fused_experts(module: nn.Module) -> bool:
    """Whether the module holds a layer's experts as stacked matrices, behind transformers' common interface.

    Its forward takes the tokens, the experts that each visits, and their weights.
    """
    return hasattr(module, "is_transposed") and hasattr(module, "has_gate")


def experts_by_layer(model: nn.Module) -> dict[int, tuple[Any, Any]]:
    """For each decoder layer that has experts: the block that routes tokens to them, and their module."""
    return {
        int(re.findall(r"\.(\d+)\.", name)[0]): (model.get_submodule(name.rpartition(".")[0]), module)
        for name, module in model.named_modules()
        if is_fused_experts(module)
    }


def keep_own_experts(model: Any, ep_rank: int, ep_size: int) -> Any:
    """Cuts each layer's experts down to that rank's share of adjacent ones."""
    for _, experts in experts_by_layer(model).values() if ep_size > 1 else ():
        if inner := next((name for name, _ in experts.named_parameters() if "." in name), None):
            raise UsageError(f"actor.expert_parallel_size cannot split this model's experts, which also have {inner}")
        experts.num_experts //= ep_size
        experts.ep_size = ep_size
        for name, parameter in experts.named_parameters(recurse=False):
            own = parameter.data.chunk(ep_size)[ep_rank]
            setattr(experts, name, nn.Parameter(own, parameter.requires_grad))
    return model


def split_parameters(model: nn.Module) -> dict[str, int]:
    """The parameters that `keep_own_experts` has cut, each with the number of its parts."""
    return {
        f"{prefix}.{name}": module.ep_size
        for prefix, module in model.named_modules()
        if is_fused_experts(module) and hasattr(module, "ep_size")
        for name, _ in module.named_parameters(recurse=False)
    }
