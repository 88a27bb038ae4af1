"""Attention over long segments of a prefix tree, in two parts: a segment to itself by cuDNN, and to its ancestors.

The parts merge by their softmax sums. Given the merged output and sum, each part's own backward gives its share of the
gradients. cuDNN's kernels are the faster ones only under a square causal mask, so flash attention takes the ancestors.
"""

from typing import Any

import torch
from torch import Tensor

from spmd_rl.engine.cudnn_attention import execute
from spmd_rl.engine.packing import ANCESTORS_FILLER

_FLASH = torch.ops.aten._flash_attention_forward, torch.ops.aten._flash_attention_backward


@torch.library.custom_op("spmd_rl::split_attention", mutates_args=())
def split_attention(
    q: Tensor, k: Tensor, v: Tensor, ancestors: Tensor, bounds: Tensor, most_q: int, most_k: int, scale: float
) -> tuple[Tensor, Tensor]:
    """Takes the fields of VarlenMetadata. Returns the output, and the log of each softmax's sum."""
    q, k, v = (each.contiguous() for each in (q, k, v))
    output, stats = _outputs(q)
    execute([q, k, v, output, stats], bounds[0], scale)
    if not len(rows := ancestors[ANCESTORS_FILLER:]):
        return output, stats
    more, more_stats, *_ = _FLASH[0](q, k[rows], v[rows], *bounds, most_q, most_k, 0.0, False, False, scale=scale)
    more_stats = more_stats.T.nan_to_num(torch.nan, posinf=-torch.inf)  # its mark for a segment without keys
    output.lerp_(more, (more_stats - stats).sigmoid().to(output.dtype)[..., None])
    return output, stats.logaddexp(more_stats).contiguous()


@torch.library.custom_op("spmd_rl::split_attention_backward", mutates_args=())
def _differentiate(
    tensors: list[Tensor], ancestors: Tensor, bounds: Tensor, most_q: int, most_k: int, scale: float
) -> list[Tensor]:
    q, k, v, output, stats, by_output = (each.contiguous() for each in tensors)
    own = _gradients(tensors)
    execute([q, k, v, output, stats, by_output, *own], bounds[0], scale)
    if not len(rows := ancestors[ANCESTORS_FILLER:]):
        return own
    inputs = by_output, q, k[rows], v[rows], output, stats.T.contiguous()
    no_dropout = q.new_zeros(2, dtype=torch.uint64), stats.new_empty(0)
    by_q, *by_copies = _FLASH[1](*inputs, *bounds, most_q, most_k, 0.0, False, *no_dropout, scale=scale)
    sums = (each.float().index_add_(0, rows, more.float()) for each, more in zip(own[1:], by_copies, strict=True))
    return [own[0].add_(by_q), *(each.to(q.dtype) for each in sums)]


@split_attention.register_fake
def _outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)


@_differentiate.register_fake
def _gradients(tensors: list[Tensor], *_: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in tensors[:3]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3:5])
    ctx.numbers = inputs[5:]


def _backward(ctx: Any, by_output: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *tensors, ancestors, bounds = ctx.saved_tensors
    return *_differentiate([*tensors, by_output], ancestors, bounds, *ctx.numbers), *[None] * 5


split_attention.register_autograd(_backward, setup_context=_save)
