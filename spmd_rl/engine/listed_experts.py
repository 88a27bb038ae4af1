"""Experts that a model's own code keeps as a list of modules, and runs one by one."""

from typing import Any

import torch
from torch import nn

from spmd_rl.errors import RunError


def give_idle_experts_gradients(model: nn.Module) -> None:
    """FSDP reduces only the parameters that have a gradient, so ranks with other idle experts would mix theirs up."""
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and name.endswith("experts"):
            _watch(model.get_submodule(name.rpartition(".")[0]), module)


def _watch(block: nn.Module, experts: nn.ModuleList) -> None:
    is_training = False

    def use_all(block: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        nonlocal is_training
        trained = [each for each in experts.parameters() if each.requires_grad]
        is_training = torch.is_grad_enabled() and bool(trained or inputs[0].requires_grad)
        if not (is_training and trained):
            return inputs
        nothing = 0 * torch.stack([each.flatten()[0] for each in trained]).sum()
        return inputs[0] + nothing.to(inputs[0].dtype), *inputs[1:]

    def need_gradient(expert: nn.Module, inputs: Any) -> None:
        if is_training and not torch.is_grad_enabled():
            raise RunError("the model's code runs its experts without gradients. Try model.trust_remote_code=false")

    block.register_forward_pre_hook(use_all)
    for expert in filter(None, experts):
        expert.register_forward_pre_hook(need_gradient)
