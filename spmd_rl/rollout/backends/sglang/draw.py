"""Samples a token from each row of logits and takes its log-prob, in one Triton kernel.

A row is dealt into lanes. One race picks a lane by its summed odds, and a second a token within it. In a race each
runner waits an exponential time divided by its odds, so it wins in proportion to them.
"""

import torch
import triton
import triton.language as tl

LANES = 4096
WARPS = 16


def draw_tokens(logits: torch.Tensor, temperatures: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns ids and log-probs, which are NaN for a row with NaN. torch draws the noise, so that shards agree."""
    rows, size = logits.shape
    depth = triton.next_power_of_2(triton.cdiv(size, LANES))
    waits = logits.new_empty(rows, LANES + depth, dtype=torch.float32).exponential_()
    tokens = waits.new_empty(rows, dtype=torch.int32)
    log_probs = waits.new_empty(rows)
    kernel = _draw[(rows,)]
    kernel(logits, logits.stride(0), temperatures, waits, tokens, log_probs, size, LANES, depth, num_warps=WARPS)
    return tokens, log_probs


@triton.jit
def _draw(
    logits: tl.tensor,
    row_stride: tl.tensor,
    temperatures: tl.tensor,
    waits: tl.tensor,
    tokens: tl.tensor,
    log_probs: tl.tensor,
    size: tl.constexpr,
    lanes: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits = logits + row * row_stride
    waits = waits + row * (lanes + depth)
    temperature = tl.load(temperatures + row)
    lane = tl.arange(0, lanes)
    level = tl.arange(0, depth)
    peaks = tl.full([lanes], -1e30, tl.float32)  # finite, or an empty lane would give NaN
    odds = tl.zeros([lanes], tl.float32)
    for start in range(0, size, lanes):
        values = tl.load(logits + start + lane, start + lane < size, float("-inf")) / temperature
        higher = tl.maximum(peaks, values)
        odds = odds * tl.exp(peaks - higher) + tl.exp(values - higher)
        peaks = higher
    peak = tl.max(peaks, 0)
    odds *= tl.exp(peaks - peak)
    first = tl.argmax(odds / tl.load(waits + lane), 0)
    runners = tl.load(logits + first + lanes * level, first + lanes * level < size, float("-inf")) / temperature - peak
    token = first + lanes * tl.argmax(runners - tl.log(tl.load(waits + lanes + level)), 0)
    token = tl.minimum(token, size - 1)  # NaN can make any place win
    tl.store(tokens + row, token)
    tl.store(log_probs + row, tl.load(logits + token) / temperature - peak - tl.log(tl.sum(odds, 0)))
