"""What an engine is asked, and what it answers. Token ids go in and come out; text never does."""

from dataclasses import dataclass
from typing import Protocol

import torch


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = -1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    stop_token_ids: frozenset[int] = frozenset()  # all of them, the model's own too
    stop: tuple[str, ...] = ()
    log_probs: bool = True


@dataclass(frozen=True)
class Request:
    prompt_ids: list[int]
    max_tokens: int
    sampling: SamplingParams
    seed: int


@dataclass(frozen=True)
class Completion:
    """The stop token is among the ids. Log-probs are after temperature, and before top-p and top-k."""

    token_ids: list[int]
    log_probs: list[float]  # empty unless asked for
    finish_reason: str  # "stop", "length" or "abort"
    weight_version: int


@dataclass(frozen=True)
class EngineLimits:
    """The load that an engine is sized for."""

    sequences: int
    tokens_per_sequence: int


class Engine(Protocol):
    """All methods run on one event loop. A sync is `begin_sync`, `load_weights` per bucket, `finish_sync`."""

    async def generate(self, request: Request) -> Completion:
        """Raises unless the engine holds whole weights."""

    async def prefill(self, prompt_ids: list[int]) -> None:
        """Computes a prompt that several requests are about to start with, so that they need not."""

    async def abort(self) -> None:
        """Makes every open `generate` return what it has so far."""

    async def sleep(self) -> None:
        """Frees the engine's memory, weights included: only a sync wakes it."""

    async def begin_sync(self) -> None:
        """Wakes the memory for weights, and forgets the old ones."""

    async def load_weights(self, bucket: list[tuple[str, torch.Tensor]]) -> None:
        """Tensors are named as in the checkpoint on disk. The caller may change them afterwards."""

    async def finish_sync(self, version: int) -> None:
        """Raises if a tensor was missing or unknown; else wakes the KV cache, empty."""


NO_WEIGHTS = "the engine has no weights: it was not synced after it started or slept"
NOT_FINITE = "the engine's logits are not finite: the weights are broken, or overflow in rollout.dtype"
