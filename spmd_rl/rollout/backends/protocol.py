"""What an engine is asked, and what it answers. Token ids go in and come out; text never does."""

import hashlib
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from spmd_rl.metrics import Summary
from spmd_rl.types import Sequence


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
    renormalize: bool = False  # log-probs are among the tokens that top-p and top-k keep, which `kept_tokens` counts
    routes: bool = False  # asks for the experts that each token visits


@dataclass(frozen=True)
class Request:
    prompt_ids: list[int]
    max_tokens: int
    sampling: SamplingParams
    seed: int
    routes_from: int = 0  # the first token of the prompt whose experts are wanted


@dataclass(frozen=True)
class Completion:
    """The sampled tokens, stop token included. Any log-probs are after temperature, and before top-p and top-k."""

    tokens: Sequence
    finish_reason: str  # "stop", "length" or "abort"
    routes: list[bytes] = field(default_factory=list)  # from `routes_from` up to the last token, which was no input
    drafts: Summary = field(default_factory=Summary)  # the tokens that a draft proposed, and how many were accepted

    @classmethod
    def of(cls, token_ids: list[int], finish_reason: str, version: int, **arrays: list[Any]) -> "Completion":
        """A completion of sampled tokens. `arrays` are any others that Sequence declares."""
        count = len(token_ids)
        tokens = Sequence(token_ids, loss_mask=[1] * count, weight_version=[version] * count, **arrays)
        return cls(tokens, finish_reason)


@dataclass(frozen=True)
class EngineLimits:
    """The load that an engine is sized for."""

    sequences: int
    tokens_per_sequence: int


class Engine(Protocol):
    """All methods run on one event loop. A sync is `begin_sync`, `load_weights` per bucket, `finish_sync`."""

    async def generate(self, request: Request) -> Completion:
        """Samples a completion. Raises unless the engine holds whole weights."""

    async def prefill(self, prompt_ids: list[int]) -> None:
        """Computes a prompt that several requests are about to start with, so that they need not."""

    async def abort(self) -> None:
        """Makes every open `generate` return what it has so far."""

    async def sleep(self) -> None:
        """Frees the engine's memory, weights included: only a sync wakes it."""

    async def begin_sync(self) -> None:
        """Wakes the memory for weights, and forgets the old ones."""

    async def load_weights(self, bucket: list[tuple[str, torch.Tensor]]) -> None:
        """Takes tensors that are named as in the checkpoint on disk. The caller may change them afterwards."""

    async def finish_sync(self, version: int) -> None:
        """Raises if a tensor was missing or unknown; else wakes the KV cache, empty."""

    def close(self) -> None:
        """Frees all that it holds, once nothing runs on the loop any more."""


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


NO_WEIGHTS = "the engine has no weights: it was not synced after it started or slept"
NOT_FINITE = "the engine's logits are not finite: the weights are broken, or overflow in rollout.dtype"
