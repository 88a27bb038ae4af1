"""Cascade attention for decoding, in two Triton kernels: one attends to each piece of a plan, one merges the parts.

The queries of all requests of a piece are the rows of one matrix product, so a shared prefix is read once for them.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from spmd_rl.rollout.backends.sglang.cascade_plan import Plan, Planner

QUERIES = 64  # of one program: the heads of a KV head, for each request of its piece
_TOKENS = 32  # that a program reads at a time
_WANTED_PROGRAMS = 132
_SMALL_BATCH = 64


class _Tiles(NamedTuple):
    stages: int  # of the reads of a program that attends
    heads: int  # of a program that merges
    parts: int


# A small batch has many parts in each row, and a large one too many heads for a program each. Tuned on an H100.
_SMALL_TILES = _Tiles(7, 1, 32)
_LARGE_TILES = _Tiles(5, 4, 4)


class CascadeAttention:
    """Holds the current plan at a fixed place on the device, where CUDA graphs find it."""

    def __init__(self, heads: int, kv_heads: int, most_requests: int, device: torch.device) -> None:
        self._planner = Planner(QUERIES // (heads // kv_heads), triton.cdiv(_WANTED_PROGRAMS, kv_heads))
        self._plan = Plan(*(torch.from_numpy(each).to(device) for each in self._planner.empty_plan(most_requests)))

    def plan(self, nodes: list[Any], lengths: list[int]) -> None:
        """It holds for as long as no request grows past its length here."""
        for held, new in zip(self._plan, self._planner.plan(nodes, lengths), strict=True):
            padded = torch.empty(held.shape, dtype=held.dtype, device="cpu", pin_memory=held.is_cuda)
            padded.numpy()[: len(new)] = new
            padded.numpy()[len(new) :] = 0  # so the rows that fill up a graph's batch have no parts
            held.copy_(padded, non_blocking=True)  # a burst with the plan before may still run

    def __call__(self, queries: Tensor, cache: Any, table: Tensor, requests: Any, scale: float) -> Tensor:
        """`cache` is the keys and values, by slot. `requests` is each one's row of slots in `table`, and its length."""
        batch, heads, size = queries.shape
        kv_heads, overlaps = cache[0].shape[1], queries.is_cuda
        pieces, parts = self._planner.room(batch)
        partial = tuple(queries.new_empty(parts, heads, *shape, dtype=torch.float32) for shape in ([size], []))
        sources = queries, queries.stride(0), *cache, table, table.stride(0), *requests
        tiles = _SMALL_TILES if batch <= _SMALL_BATCH else _LARGE_TILES
        constants = scale, heads, kv_heads, size, QUERIES, _TOKENS, overlaps
        options = {"num_stages": tiles.stages, "launch_pdl": overlaps}
        _attend[kv_heads, pieces](*sources, self._plan.pieces, self._plan.rows, *partial, *constants, **options)
        out = queries.new_empty(batch, heads * size)
        sizes = heads, size, tiles.heads, tiles.parts
        merge = _merge[batch, triton.cdiv(heads, tiles.heads)]
        merge(*partial, self._plan.parts, self._plan.bounds, out, *sizes, overlaps, launch_pdl=overlaps)
        return out


@triton.jit
def _attend(
    queries: tl.tensor,
    query_stride: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    table_rows: tl.tensor,
    lengths: tl.tensor,
    pieces: tl.tensor,
    rows: tl.tensor,
    means: tl.tensor,
    log_sums: tl.tensor,
    scale: tl.constexpr,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    size: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    """Stores each query's weighted mean of the values, and the base-2 logarithm of its weights' sum."""
    piece = pieces + tl.program_id(1) * 5
    first, count, row = tl.load(piece), tl.load(piece + 1), tl.load(piece + 2)
    start, end = tl.load(piece + 3), tl.load(piece + 4)
    if count == 0:
        return
    slots = table + tl.load(table_rows + row).to(tl.int64) * table_stride
    end = tl.minimum(end, tl.load(lengths + row).to(tl.int32))
    group: tl.constexpr = heads // kv_heads
    lane, column = tl.arange(0, width), tl.arange(0, size)
    part, head, is_real = first + lane // group, tl.program_id(0) * group + lane % group, lane < count * group
    queries += tl.load(rows + part, is_real, 0) * query_stride + head * size
    if overlaps:
        gdc_wait()
        gdc_launch_dependents()
    query = tl.load(queries[:, None] + column, is_real[:, None], 0)
    peak, total = tl.full([width], -1e30, tl.float32), tl.zeros([width], tl.float32)
    sums = tl.zeros([width, size], tl.float32)
    for offset in range(start, end, block):
        token = offset + tl.arange(0, block)
        slot = tl.load(slots + token, token < end, 0).to(tl.int64)
        places = (slot[:, None] * kv_heads + tl.program_id(0)) * size + column
        key, value = tl.load(keys + places, token[:, None] < end, 0), tl.load(values + places, token[:, None] < end, 0)
        scores = tl.where(token < end, tl.dot(query, tl.trans(key)) * (scale * 1.44269504089), float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        sums = tl.dot(weights.to(value.dtype), value, sums * decay[:, None])
        peak, total = higher, total * decay + tl.sum(weights, 1)
    total = tl.maximum(total, 1)  # it is less only in a piece that its request has not yet reached
    tl.store(means + (part * heads + head)[:, None] * size + column, sums / total[:, None], is_real[:, None])
    tl.store(log_sums + part * heads + head, peak + tl.log2(total), is_real)


@triton.jit
def _merge(
    means: tl.tensor,
    log_sums: tl.tensor,
    parts: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
    heads: tl.constexpr,
    size: tl.constexpr,
    head_tile: tl.constexpr,
    part_tile: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    row, head = tl.program_id(0), tl.program_id(1) * head_tile + tl.arange(0, head_tile)
    start, end, column = tl.load(bounds + row), tl.load(bounds + row + 1), tl.arange(0, size)
    if overlaps:
        gdc_wait()
        gdc_launch_dependents()
    peak, total = tl.full([head_tile], -1e30, tl.float32), tl.zeros([head_tile], tl.float32)
    sums = tl.zeros([head_tile, size], tl.float32)
    for offset in range(start, end, part_tile):
        index = offset + tl.arange(0, part_tile)
        places = tl.load(parts + index, index < end, 0) * heads + head[:, None]
        is_real = (index < end) & (head[:, None] < heads)
        logs = tl.load(log_sums + places, is_real, float("-inf"))
        values = tl.load(means + places[:, :, None] * size + column, is_real[:, :, None], 0)
        higher = tl.maximum(peak, tl.max(logs, 1))
        weights, decay = tl.exp2(logs - higher[:, None]), tl.exp2(peak - higher)
        sums = sums * decay[:, None] + tl.sum(weights[:, :, None] * values, 1)
        peak, total = higher, total * decay + tl.sum(weights, 1)
    places = (row * heads + head)[:, None] * size + column
    tl.store(out + places, sums / tl.maximum(total, 1)[:, None], head[:, None] < heads)
