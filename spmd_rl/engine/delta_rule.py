"""The gated delta rule over a prefix tree: fla's kernel on a GPU, and transformers' torch code elsewhere."""

import inspect
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from spmd_rl.engine.pieces import Level, Pieces

_CHUNK = 64
# Backward needs each piece's first state, of a megabyte or two a layer. The token budget allows for few of those.
_FEWEST_ROWS_PER_KEPT_STATE = 128


class Inputs(NamedTuple):
    """Each is (1, rows, heads, ...)."""

    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor
    beta: Tensor


Kernel = Callable[[Inputs, Tensor, Level], tuple[Tensor, Tensor]]  # from the first states, gives output and last states


def torch_kernel(inputs: Inputs, states: Tensor, level: Level) -> tuple[Tensor, Tensor]:
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    rule = inspect.unwrap(torch_chunk_gated_delta_rule)  # newer transformers would pass it on to fla
    pieces = zip(*(each.float().split(level.lengths, dim=1) for each in inputs), strict=True)
    results = [
        rule(*piece, min(_CHUNK, length), state, output_final_state=True, use_qk_l2norm_in_kernel=True)
        for piece, length, state in zip(pieces, level.lengths, states.split(1), strict=True)
    ]
    outputs, last_states = zip(*results, strict=True)
    return torch.cat(outputs, dim=1).to(inputs.value.dtype), torch.cat(last_states)


def fla_kernel(inputs: Inputs, states: Tensor, level: Level) -> tuple[Tensor, Tensor]:
    return import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule(
        *inputs,
        initial_state=states,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=level.bounds,
        cu_seqlens_cpu=level.bounds_on_host,
    )


@cache
def kernel_for(device: torch.device) -> Kernel:
    return fla_kernel if device.type == "cuda" and find_spec("fla") else torch_kernel


@torch.compiler.disable  # the levels differ from row to row
def delta_rule(inputs: Inputs, pieces: Pieces, kernel: Kernel | None = None) -> Tensor:
    """The output for each row of the pieces. The gradient flows back through the state to each piece's parent."""
    kernel = kernel or kernel_for(inputs.value.device)
    if pieces.count * _FEWEST_ROWS_PER_KEPT_STATE > len(pieces.tokens):
        return checkpoint(_by_level, pieces.levels, kernel, *inputs, use_reentrant=False)
    return _by_level(pieces.levels, kernel, *inputs)


def _by_level(levels: list[Level], kernel: Kernel, *inputs: Tensor) -> Tensor:
    _, key, value, *_ = inputs
    states = [value.new_zeros(1, value.shape[2], key.shape[3], value.shape[3], dtype=torch.float32)]
    outputs = []
    rows = [sum(level.lengths) for level in levels]
    for level, *parts in zip(levels, *(each.split(rows, dim=1) for each in inputs), strict=True):
        output, last_states = kernel(Inputs(*parts), torch.cat(states).index_select(0, level.parents), level)
        outputs.append(output)
        states.append(last_states)
    return torch.cat(outputs, dim=1)
