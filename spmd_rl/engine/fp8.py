"""The layers' matrix products in FP8, forward and backward. Weights, activations and gradients keep their dtypes."""

import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from spmd_rl.errors import UsageError
from spmd_rl.models.spec import ModelSpec

_DTYPE = torch.float8_e4m3fn
_LARGEST = torch.finfo(_DTYPE).max
_ALIGNMENT = 16  # of a product's sizes, for the kernels
_NARROWEST = 128  # below it the casts cost more than they save
_SENSITIVE = re.compile(r"lora_|router|\bgate$")  # adapters, and the choice of experts


def check_fp8_hardware(device: torch.device) -> None:
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 9):
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else "a CPU"
        raise UsageError(f"actor.fp8 needs a GPU with FP8 products (Ada, Hopper or newer), and this is {name}")


def fp8_candidates(model: Any) -> list[nn.Module]:
    return [
        module
        for layer in ModelSpec.of(model.config).layers(model)
        for name, module in layer.named_modules()
        if type(module) is nn.Linear and not _SENSITIVE.search(name)
        if all(size % _ALIGNMENT == 0 and size >= _NARROWEST for size in module.weight.shape)
    ]


def use_fp8(model: Any) -> None:
    for module in fp8_candidates(model):
        module.__class__ = _Linear  # in place, since FSDP knows the module


class _Linear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        outputs = _Product.apply(inputs.flatten(0, -2), self.weight).unflatten(0, inputs.shape[:-1])
        return outputs if self.bias is None else outputs + self.bias


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(inputs, weight)
        return _row_products(inputs, weight)

    @staticmethod
    def backward(context: Any, by_outputs: Tensor) -> tuple[Tensor, Tensor | None]:
        inputs, weight = context.saved_tensors
        by_inputs = _row_products(by_outputs, weight.T)
        if not context.needs_input_grad[1]:
            return by_inputs, None
        # This product sums over the tokens. Never padding by 0 keeps one compiled graph for all their numbers.
        filling = 0, 0, 0, (len(inputs) // _ALIGNMENT + 1) * _ALIGNMENT - len(inputs)
        return by_inputs, _row_products(pad(by_outputs, filling).T, pad(inputs, filling).T)


def _row_products(first: Tensor, second: Tensor) -> Tensor:
    """`first @ second.T`. Each row has its own scale, so a token's log-prob does not depend on its micro-batch."""
    left, left_scales = _quantised(first)
    right, right_scales = _quantised(second)
    one = left_scales.new_ones(())  # cuBLAS takes one scale a matrix; the compiler fuses ours into what follows
    products = torch._scaled_mm(left, right.T, one, one, out_dtype=first.dtype)
    return (products * left_scales * right_scales.T).to(first.dtype)


def _quantised(rows: Tensor) -> tuple[Tensor, Tensor]:
    peaks = rows.abs().amax(1, keepdim=True).float().clamp(min=1e-30)
    scales = (peaks / _LARGEST).log2().ceil().exp2()  # powers of two, by which scaling rounds nothing
    return (rows / scales).to(_DTYPE).contiguous(), scales
