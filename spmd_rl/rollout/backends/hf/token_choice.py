"""How the hf engine picks a token from logits."""

import math

import torch

from spmd_rl.errors import RunError
from spmd_rl.rollout.backends.protocol import NOT_FINITE, Request, SamplingParams, derive_seed


def choose_token(logits: torch.Tensor, request: Request, sampled: list[int]) -> tuple[int, float, int]:
    """A token, its log-prob, and with `renormalize` how many tokens it was drawn from.

    The Gumbel noise is fixed by the seed and position, so rounding rarely changes it.
    """
    sampling = request.sampling
    log_probs = (_penalise(logits.float(), sampling, sampled) / (sampling.temperature or 1)).log_softmax(-1)
    scores = log_probs
    kept = 0
    if sampling.temperature:
        seed = derive_seed(request.seed, len(request.prompt_ids) + len(sampled))
        generator = torch.Generator(logits.device).manual_seed(seed)
        uniform = torch.rand(len(logits), generator=generator, device=logits.device, dtype=torch.float64)
        truncated = _truncate(log_probs, sampling)
        scores = truncated - (-uniform.log()).log()
        if sampling.renormalize:
            log_probs = truncated.log_softmax(-1)
            kept = int(truncated.isfinite().sum())
    token = int(scores.argmax())
    if math.isnan(log_prob := float(log_probs[token])):
        raise RunError(NOT_FINITE)
    return token, log_prob, kept


def _penalise(logits: torch.Tensor, sampling: SamplingParams, sampled: list[int]) -> torch.Tensor:
    """As in SGLang on a GPU, only the response's tokens count, and the subtractions come first."""
    penalties = sampling.presence_penalty, sampling.frequency_penalty, sampling.repetition_penalty
    if not sampled or penalties == (0, 0, 1):
        return logits
    presence, frequency, repetition = penalties
    counts = torch.bincount(torch.tensor(sampled, device=logits.device), minlength=len(logits))
    logits = logits - presence * (counts > 0) - frequency * counts
    return torch.where(counts > 0, torch.where(logits > 0, logits / repetition, logits * repetition), logits)


def _truncate(log_probs: torch.Tensor, sampling: SamplingParams) -> torch.Tensor:
    if sampling.top_k <= 0 and sampling.top_p >= 1:
        return log_probs
    ordered = log_probs.sort(descending=True).values
    probs = ordered.exp()
    kept = int((probs.cumsum(0) - probs < sampling.top_p).sum())
    if sampling.top_k > 0:
        kept = min(kept, sampling.top_k)
    return log_probs.masked_fill(log_probs < ordered[kept - 1], -torch.inf)
