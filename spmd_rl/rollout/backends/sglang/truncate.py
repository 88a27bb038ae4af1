"""Top-p, top-k and greedy sampling without a sort, in one Triton kernel that follows `draw_tokens`.

One pass over a row counts and weighs the tokens that are likelier than the drawn one. If they are too many, it is
drawn again from among them. Each such set holds all the tokens to keep, so those keep their proportions.
"""

import torch
import triton
import triton.language as tl

from spmd_rl.rollout.backends.sglang.draw import LANES, WARPS

_ROUNDS = 64  # each halves the odds that are left, on average: greedy on a flat row of 250,000 takes 13


def truncate(
    logits: torch.Tensor,
    temperatures: torch.Tensor,
    top_ks: torch.Tensor,
    top_ps: torch.Tensor,
    tokens: torch.Tensor,
    log_probs: torch.Tensor,
) -> None:
    """Replaces the tokens that are cut off, and their log-probs, which stay those among all tokens."""
    rows, size = logits.shape
    depth = triton.next_power_of_2(triton.cdiv(size, LANES))
    noise = log_probs.new_empty(rows, _ROUNDS, 2).uniform_()
    tensors = temperatures, top_ks, top_ps, noise, tokens, log_probs
    _truncate[(rows,)](logits, logits.stride(0), *tensors, size, LANES, depth, _ROUNDS, num_warps=WARPS)


@triton.jit
def _truncate(
    logits: tl.tensor,
    row_stride: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    noise: tl.tensor,
    tokens: tl.tensor,
    log_probs: tl.tensor,
    size: tl.constexpr,
    lanes: tl.constexpr,
    depth: tl.constexpr,
    rounds: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits = logits + row * row_stride
    noise = noise + row * rounds * 2
    temperature = tl.load(temperatures + row)
    top_k = tl.load(top_ks + row)
    top_p = tl.load(top_ps + row)
    token = tl.load(tokens + row)
    log_prob = tl.load(log_probs + row)
    lane = tl.arange(0, lanes)
    done = 0
    while done < rounds:
        logit = tl.load(logits + token)
        counts = tl.zeros([lanes], tl.int32)
        masses = tl.zeros([lanes], tl.float32)
        for start in range(0, size, lanes):
            is_likelier, probs = _likelier(logits, start + lane, size, token, logit, log_prob, temperature)
            counts += is_likelier.to(tl.int32)
            masses += probs
        if (tl.sum(counts, 0) < top_k) & (tl.sum(masses, 0) < top_p):
            done = rounds
        else:
            first = _pick(masses, tl.load(noise + 2 * done))
            _, runners = _likelier(
                logits, first + lanes * tl.arange(0, depth), size, token, logit, log_prob, temperature
            )
            token = tl.minimum(first + lanes * _pick(runners, tl.load(noise + 2 * done + 1)), size - 1)
            log_prob += (tl.load(logits + token) - logit) / temperature
            done += 1
    tl.debug_barrier()  # all warps have read the first token
    tl.store(tokens + row, token)
    tl.store(log_probs + row, log_prob)


@triton.jit
def _likelier(
    logits: tl.tensor,
    places: tl.tensor,
    size: tl.constexpr,
    token: tl.tensor,
    logit: tl.tensor,
    log_prob: tl.tensor,
    temperature: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Which places rank before the token, and their probabilities. Of equal ones the first does, as in argmax."""
    values = tl.load(logits + places, places < size, float("-inf"))
    is_likelier = (values > logit) | ((values == logit) & (places < token))
    return is_likelier, tl.where(is_likelier, tl.exp((values - logit) / temperature + log_prob), 0.0)


@triton.jit
def _pick(weights: tl.tensor, uniform: tl.tensor) -> tl.tensor:
    """A place in proportion to its weight."""
    reached = tl.where(weights > 0, tl.cumsum(weights, 0), -1.0)
    return tl.argmax((reached >= uniform * tl.max(reached, 0)).to(tl.int32), 0)
