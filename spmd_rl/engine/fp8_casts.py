"""Triton kernels that cast the factors of FP8 products. Those that torch compiles cost more than the products save.

Scales are powers of two, by which scaling rounds nothing.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

DTYPE = torch.float8_e4m3fn
# What a program takes at a time. Tuned on an H200.
_VALUES = {"plain": 4096, "gate": 2048, "gate_gradients": 2048}
_ROWS, _COLUMNS = 256, 128  # when it transposes
_WARPS = 8


def by_rows(step: str, sources: list[Tensor], factors: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Returns (results, rows, columns) in FP8, and each row's scale. The sources are first multiplied by row factors.

    plain           of the one source
    gate            of `silu(gate) * up`, from those two and their factors
    gate_gradients  of the gradients of both, from the same and the result's gradient, with its factors
    """
    return _by_rows(step, [each.contiguous() for each in sources], [each.contiguous() for each in factors])


def transposed(rows: Tensor, factors: Tensor, width: int) -> Tensor:
    """`(rows * factors).T` in FP8, filled up with zeros to `width`."""
    return _transposed(rows.contiguous(), factors.expand(len(rows), 1).contiguous(), width)


def _room_for_rows(step: str, sources: list[Tensor], factors: list[Tensor]) -> tuple[Tensor, Tensor]:
    rows, results = sources[0], 2 if step == "gate_gradients" else 1
    return rows.new_empty(results, *rows.shape, dtype=DTYPE), rows.new_empty(rows.shape[0], 1, dtype=torch.float32)


def _room_for_transposed(rows: Tensor, factors: Tensor, width: int) -> Tensor:
    return rows.new_empty(rows.shape[1], width, dtype=DTYPE)


@torch.library.custom_op("spmd_rl::fp8_by_rows", mutates_args=())
def _by_rows(step: str, sources: list[Tensor], factors: list[Tensor]) -> tuple[Tensor, Tensor]:
    out, scales = _room_for_rows(step, sources, factors)
    count, size = sources[0].shape
    columns = min(_VALUES[step], triton.next_power_of_2(size))
    rows = _VALUES[step] // columns
    kernel = _cast_rows[(triton.cdiv(count, rows),)]
    kernel(tuple(sources), tuple(factors), out, scales, count, step, size, rows, columns, num_warps=_WARPS)
    return out, scales


@torch.library.custom_op("spmd_rl::fp8_transposed", mutates_args=())
def _transposed(rows: Tensor, factors: Tensor, width: int) -> Tensor:
    out, (count, size) = _room_for_transposed(rows, factors, width), rows.shape
    kernel = _cast_transposed[triton.cdiv(size, _COLUMNS), triton.cdiv(width, _ROWS)]
    kernel(rows, factors, out, count, width, size, _ROWS, _COLUMNS, num_warps=_WARPS)
    return out


_by_rows.register_fake(_room_for_rows)
_transposed.register_fake(_room_for_transposed)


@triton.jit(do_not_specialize=["count"])
def _cast_rows(
    sources: tl.tensor,
    factors: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    step: tl.constexpr,
    size: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    """Reads its rows for their peaks, and then again, from the cache."""
    row = tl.minimum(tl.program_id(0).to(tl.int64) * rows + tl.arange(0, rows), count - 1)[:, None]
    column = tl.arange(0, columns)[None, :]
    peaks = tl.full([rows, columns], 1e-15, tl.float32)
    for start in range(0, size, columns):
        first, second = _results(sources, factors, row, row * size + start + column, column < size - start, step, True)
        peaks = tl.maximum(peaks, tl.maximum(tl.abs(first), tl.abs(second)))
    exponent = tl.max(peaks, 1, keep_dims=True).to(tl.int32, bitcast=True) & 0x7F800000
    scale = exponent.to(tl.float32, bitcast=True) / 128  # a peak becomes 128 to 256, and FP8 ends at 448
    inverse = (0x7F000000 - scale.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
    tl.store(scales + row, scale)
    for start in range(0, size, columns):
        places, is_real = row * size + start + column, column < size - start
        first, second = _results(sources, factors, row, places, is_real, step, False)
        tl.store(out + places, first * inverse, is_real)
        if step == "gate_gradients":
            tl.store(out + count.to(tl.int64) * size + places, second * inverse, is_real)


@triton.jit
def _results(
    sources: tl.tensor,
    factors: tl.tensor,
    row: tl.tensor,
    places: tl.tensor,
    is_real: tl.tensor,
    step: tl.constexpr,
    is_rough: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A step with one result gives it twice. Rough ones cost less, and the true ones are at most a tenth larger."""
    first = tl.load(sources[0] + places, is_real, 0).to(tl.float32)
    second = first
    if step != "plain":
        factor = tl.load(factors[0] + row)
        gate, up = first * factor, tl.load(sources[1] + places, is_real, 0).to(tl.float32) * factor
        if is_rough:
            gate, sigmoid = tl.maximum(gate, -0.28), 1.0  # the least of silu
        else:
            sigmoid = tl.sigmoid(gate)
        if step == "gate":
            first = gate * sigmoid * up
            second = first
        else:
            pull = tl.load(sources[2] + places, is_real, 0).to(tl.float32) * tl.load(factors[1] + row) * sigmoid
            first, second = pull * up * (1 + gate * (1 - sigmoid)), pull * gate
    return first, second


@triton.jit(do_not_specialize=["count"])
def _cast_transposed(
    source: tl.tensor,
    factors: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    size: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    row = tl.program_id(1).to(tl.int64) * rows + tl.arange(0, rows)[:, None]
    column = tl.program_id(0).to(tl.int64) * columns + tl.arange(0, columns)[None, :]
    values = tl.load(source + row * size + column, (row < count) & (column < size), 0.0).to(tl.float32)
    values = (values * tl.load(factors + row, row < count, 0.0)).to(out.dtype.element_ty)
    tl.store(out + column * width + row, values, (row < width) & (column < size))
