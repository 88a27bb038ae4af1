"""A decoder layer's four matrix products for a few tokens, each in one Triton kernel with the steps around it.

With so few tokens a product only streams its weights, and each small kernel between two products leaves the memory
idle. Each kernel also starts while those before it run, which needs Hopper. A small one then loads all of its weights.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

MOST_TOKENS = 16
_FEWEST_TOKENS = 8  # that a product takes
_ROWS = 16  # of the weights, for one program
_WARPS = 4
_MULTIPROCESSORS = 132
_MOST_HELD = 2048  # columns of its rows, which then take half of a program's registers


class Normed(NamedTuple):
    """An RMS norm's result but for its division, which needs a whole row, and so is left to the next product."""

    values: Tensor
    squares: Tensor | None = None  # (parts, tokens): their sum is the divisor's square


def plain_product(inputs: Normed, linear: Any) -> Tensor:
    return _launch("plain", inputs, linear, _empty(inputs, len(linear.weight)))


def gated_product(inputs: Normed, linear: Any) -> Tensor:
    """`silu(gate) * up`, which are the halves of the product."""
    half = len(linear.weight) // 2
    return _launch("gate", inputs, linear, _empty(inputs, half), half)


def rotated_product(inputs: Normed, linear: Any, turns: Tensor, positions: Tensor, cache: Any) -> Tensor:
    """Returns the queries, and writes to `cache`: keys, values, and each token's slot in them.

    `turns` has each position's cosines, then its sines.
    """
    queries = _empty(inputs, len(linear.weight) - 2 * cache[0][0].numel())
    return _launch("rotate", inputs, linear, queries, turns.shape[1] // 2, (turns, positions, *cache))


def add_product(inputs: Tensor, linear: Any, hidden: Tensor, norm: Any) -> Normed:
    """Adds the product to `hidden`, and returns the norm of that."""
    parts = len(linear.weight) // _ROWS
    normed = Normed(torch.empty_like(hidden), hidden.new_empty(parts, len(hidden), dtype=torch.float32))
    _launch("add", Normed(inputs), linear, hidden, 1, (norm.weight, *normed, float(norm.variance_epsilon)))
    return normed


def _empty(inputs: Normed, width: int) -> Tensor:
    return inputs.values.new_empty(len(inputs.values), width)


def _launch(step: str, inputs: Normed, linear: Any, out: Tensor, gap: int = 1, more: tuple[Any, ...] = ()) -> Tensor:
    outputs, size = linear.weight.shape
    parts = 0 if inputs.squares is None else len(inputs.squares)
    rounded = triton.next_power_of_2(parts), max(_FEWEST_TOKENS, triton.next_power_of_2(len(out)))
    depth, stages = _pipeline(outputs, size, len(out))
    constants = step, outputs, size, out.shape[1], gap, parts, *rounded, _ROWS, _WARPS, depth, stages, out.is_cuda
    options = {"num_warps": _WARPS, "num_stages": max(1, stages), "launch_pdl": out.is_cuda}
    _product[(outputs // _ROWS,)](*inputs, linear.weight, linear.bias, out, more, len(out), *constants, **options)
    return out


def _pipeline(outputs: int, size: int, tokens: int) -> tuple[int, int]:
    """The columns that a warp takes at a time, and how many such loads are under way: 0 is all. Tuned on Hopper."""
    depth = 64 if outputs > size else 128
    if outputs // _ROWS > _MULTIPROCESSORS:
        return depth, 3
    if size <= _MOST_HELD and tokens <= _FEWEST_TOKENS:
        return 128, 0
    return depth, {64: 4, 128: 6}[depth]  # a program must keep the memory busy by itself


@triton.jit(do_not_specialize=["count"])
def _product(
    inputs: tl.tensor,
    squares: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    more: tl.tensor,
    count: tl.tensor,
    step: tl.constexpr,
    outputs: tl.constexpr,
    size: tl.constexpr,
    width: tl.constexpr,
    gap: tl.constexpr,
    parts: tl.constexpr,
    most_parts: tl.constexpr,
    most: tl.constexpr,
    rows: tl.constexpr,
    warps: tl.constexpr,
    depth: tl.constexpr,
    stages: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    """Its rows of the weights are pairs that lie `gap` apart, since a gate and a rotation each combine two."""
    pair = tl.program_id(0) * (rows // 2) + tl.arange(0, rows // 2)
    first = pair // gap * 2 * gap + pair % gap
    row = tl.interleave(first, first + gap)
    token = tl.arange(0, most)
    is_real = (token < count)[:, None]
    column = tl.arange(0, warps)[:, None] * depth + tl.arange(0, depth)  # too few rows to share out among warps
    across, down = column[:, None, :], column[:, :, None]
    weight += row[None, :, None] * size + across
    if overlaps:
        gdc_launch_dependents()
    held = ()
    for start in tl.static_range(0, 0 if stages else size, warps * depth):
        held += (tl.load(weight + start, across < size - start, 0),)  # type: ignore[assignment]
    if overlaps:
        gdc_wait()
    if squares is not None:  # asked for now, so that they arrive during the product
        part = tl.arange(0, most_parts)
        terms = tl.load(squares + part * count + token[:, None], is_real & (part < parts), 1e-30)
    inputs += token[None, None, :] * size + down
    sums = _multiply(inputs, token[None, None, :] < count, down, weight, across, held, size, stages)
    if squares is not None:
        sums *= tl.rsqrt(tl.sum(terms, 1))[:, None]
    if bias is not None:
        sums += tl.load(bias + row)[None, :]
    if step == "gate":
        gate, up = tl.split(sums.reshape(most, rows // 2, 2))
        tl.store(out + token[:, None] * width + pair, gate * tl.sigmoid(gate) * up, is_real)
    elif step == "rotate":
        _rotate_and_store(sums, out, more, pair, row, token, is_real, width, (outputs - width) // 2, gap)
    elif step == "add":
        _add_and_norm(sums, out, more, row, token, count, width)
    else:
        tl.store(out + token[:, None] * width + row, sums, is_real)


@triton.jit
def _multiply(
    inputs: tl.tensor,
    is_real: tl.tensor,
    down: tl.tensor,
    weight: tl.tensor,
    across: tl.tensor,
    held: tl.tensor,
    size: tl.constexpr,
    stages: tl.constexpr,
) -> tl.tensor:
    """Returns (tokens, rows). Each warp sums its own columns: `down` of the inputs, `across` of the weights."""
    stride: tl.constexpr = weight.shape[0] * weight.shape[2]
    sums = tl.zeros([weight.shape[0], weight.shape[1], inputs.shape[2]], tl.float32)
    if stages:
        for start in range(0, size, stride):
            values = tl.load(inputs + start, is_real & (down < size - start), 0)
            sums = tl.dot(tl.load(weight + start, across < size - start, 0), values, sums)
    else:
        for tile in tl.static_range(len(held)):
            sums = tl.dot(held[tile], tl.load(inputs + tile * stride, is_real & (down < size - tile * stride), 0), sums)
    return tl.trans(tl.sum(sums, 0))


@triton.jit
def _add_and_norm(
    sums: tl.tensor,
    hidden: tl.tensor,
    more: tl.tensor,
    row: tl.tensor,
    token: tl.tensor,
    count: tl.tensor,
    width: tl.constexpr,
) -> None:
    scales, normed, squares, epsilon = more
    places, is_real = token[:, None] * width + row, (token < count)[:, None]
    sums += tl.load(hidden + places, is_real, 0)
    tl.store(hidden + places, sums, is_real)
    tl.store(normed + places, sums * tl.load(scales + row)[None, :], is_real)
    tl.store(squares + tl.program_id(0) * count + token, tl.sum(sums * sums + epsilon, 1) / width, token < count)


@triton.jit
def _rotate_and_store(
    sums: tl.tensor,
    queries: tl.tensor,
    more: tl.tensor,
    pair: tl.tensor,
    row: tl.tensor,
    token: tl.tensor,
    is_real: tl.tensor,
    width: tl.constexpr,
    kv_width: tl.constexpr,
    half: tl.constexpr,
) -> None:
    turns, positions, keys, values, slots = more
    turns += tl.load(positions + token[:, None], is_real, 0) * 2 * half + pair % half
    cos, sin = tl.load(turns), tl.load(turns + half)
    x, y = tl.split(sums.reshape(token.shape[0], pair.shape[0], 2))
    rotated = tl.interleave(x * cos - y * sin, y * cos + x * sin)
    in_cache = tl.load(slots + token[:, None], is_real, 0).to(tl.int64) * kv_width + row - width
    tl.store(queries + token[:, None] * width + row, rotated, is_real & (row < width))
    tl.store(keys + in_cache, rotated, is_real & (row >= width) & (row < width + kv_width))
    tl.store(values + in_cache - kv_width, sums, is_real & (row >= width + kv_width))
