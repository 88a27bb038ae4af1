"""A linear layer and a gated MLP whose products, forward and backward, are in FP8.

Each token has its own scale, so its log-prob does not depend on its micro-batch. A weight has one scale. cuBLAS takes
only that, so a product is still to be multiplied by its tokens' scales, which the next kernel does.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from spmd_rl.engine.fp8 import ALIGNMENT
from spmd_rl.engine.fp8_casts import DTYPE, by_rows, transposed


class _Rows(NamedTuple):
    values: Tensor
    scales: Tensor


class Linear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        outputs = _Linear.apply(inputs.flatten(0, -2), self.weight).unflatten(0, inputs.shape[:-1])
        return outputs if self.bias is None else outputs + self.bias


class GatedMLP(nn.Module):
    """Casts while it gates, which spares a pass over the widest activations."""

    def forward(self: Any, inputs: Tensor) -> Tensor:
        weights = self.gate_proj.weight, self.up_proj.weight, self.down_proj.weight
        return _GatedMLP.apply(inputs.flatten(0, -2), *weights).unflatten(0, inputs.shape[:-1])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        [rows], scale = _cast("plain", [inputs]), _scale(weight)
        context.save_for_backward(weight, scale, *(rows if context.needs_input_grad[1] else ()))
        return (_outputs(rows, weight, scale) * rows.scales).to(inputs.dtype)

    @staticmethod
    def backward(context: Any, by_outputs: Tensor) -> tuple[Tensor, Tensor | None]:
        weight, scale, *rows = context.saved_tensors
        [pulls] = _cast("plain", [by_outputs])
        by_inputs = (_by_inputs(pulls, weight, scale) * pulls.scales).to(weight.dtype)
        return by_inputs, _by_weight(pulls, _Rows(*rows), weight) if rows else None


class _GatedMLP(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
        [rows], scales = _cast("plain", [inputs]), [_scale(weight) for weight in (gate, up, down)]
        halves = [_outputs(rows, gate, scales[0]), _outputs(rows, up, scales[1])]
        [gated] = _cast("gate", halves, rows.scales)
        context.save_for_backward(gate, up, down, *scales, *halves, *rows, *gated)
        return (_outputs(gated, down, scales[2]) * gated.scales).to(inputs.dtype)

    @staticmethod
    def backward(context: Any, by_outputs: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, down, *saved = context.saved_tensors
        scales, halves, rows, gated = saved[:3], saved[3:5], _Rows(*saved[5:7]), _Rows(*saved[7:])
        [pulls] = _cast("plain", [by_outputs])
        by_gated = _by_inputs(pulls, down, scales[2])
        by_gate, by_up = _cast("gate_gradients", [*halves, by_gated], rows.scales, pulls.scales)
        by_inputs = (_by_inputs(by_gate, gate, scales[0]) + _by_inputs(by_up, up, scales[1])) * by_gate.scales
        parts = (by_gate, rows, gate), (by_up, rows, up), (pulls, gated, down)
        by_weights = [_by_weight(*part) if context.needs_input_grad[1 + n] else None for n, part in enumerate(parts)]
        return by_inputs.to(gate.dtype), *by_weights


def _cast(step: str, sources: list[Tensor], *factors: Tensor) -> list[_Rows]:
    results, scales = by_rows(step, sources, list(factors))
    return [_Rows(values, scales) for values in results.unbind()]


def _scale(weight: Tensor) -> Tensor:
    return weight.abs().amax().float().clamp(min=1e-15) / torch.finfo(DTYPE).max


def _outputs(rows: _Rows, weight: Tensor, scale: Tensor) -> Tensor:
    return _product(rows.values, (weight.float() * (1 / scale)).to(DTYPE), scale, weight.dtype)


def _by_inputs(pulls: _Rows, weight: Tensor, scale: Tensor) -> Tensor:
    return _product(pulls.values, transposed(weight, 1 / scale, len(weight)), scale, weight.dtype)


def _by_weight(pulls: _Rows, rows: _Rows, weight: Tensor) -> Tensor:
    """This product sums over the tokens, so their scales must move into the factors. Each takes half of the shift."""
    sizes = pulls.scales * rows.scales
    shifts = sizes.log2().round() - sizes.max().log2().round()
    half = (shifts / 2).ceil()
    width = (sizes.shape[0] // ALIGNMENT + 1) * ALIGNMENT  # never filling by 0 keeps one compiled graph for all sizes
    factors = transposed(pulls.values, half.exp2(), width), transposed(rows.values, (shifts - half).exp2(), width)
    return _product(*factors, sizes.max(), weight.dtype, is_long=True)


def _product(first: Tensor, second: Tensor, scale: Tensor, dtype: torch.dtype, is_long: bool = False) -> Tensor:
    """`scale * first @ second.T`. The faster way to sum has too few bits for a long sum."""
    return torch._scaled_mm(first, second.T, scale.new_ones(()), scale, out_dtype=dtype, use_fast_accum=not is_long)
