"""Lets a pool's episodes reach the engine, or holds them mid-response while the trainer has the GPU."""

import asyncio
from collections.abc import Awaitable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from spmd_rl.errors import RunError
from spmd_rl.metrics import Summary
from spmd_rl.rollout.backends.protocol import Completion, Engine, Request
from spmd_rl.rollout.clock import Clock
from spmd_rl.runtime.status import Status

T = TypeVar("T")
_ABORT_AGAIN_SECONDS = 0.02
# A request of its own costs about as much as prefilling this many tokens.
_WORTH_SHARING_TOKENS = 256


class Gate:
    def __init__(self, engine: Engine, status: Status) -> None:
        self.status = status
        self._engine = engine
        self._is_open = asyncio.Event()
        self.clock = Clock()  # runs while the gate is open
        self.clock.stop()
        self.version: int | None = None
        self.drafts = Summary()
        self._in_engine: set[asyncio.Future[Any]] = set()
        self._prefills: WeakValueDictionary[tuple[int, ...], asyncio.Future[None]] = WeakValueDictionary()

    def is_open(self) -> bool:
        return self._is_open.is_set()

    async def open(self, version: int | None) -> None:
        """`version` is the step whose weights the engine must hold; None if it read them from disk."""
        self.version = version
        if not self._is_open.is_set():
            self.clock.start()
        self._is_open.set()

    async def close(self) -> None:
        """Returns once every open request has handed back its tokens."""
        if self._is_open.is_set():
            self.clock.stop()
        self._is_open.clear()
        while self._in_engine:  # one that was on its way to the engine misses the first abort
            await self._engine.abort()
            await asyncio.sleep(_ABORT_AGAIN_SECONDS)

    async def generate(self, request: Request) -> Completion:
        """Samples a completion, which ends as "abort" if the gate closes. The next call then waits until it opens."""
        while not self._is_open.is_set():
            await self._is_open.wait()
        completion = await asyncio.shield(self._start(self._engine.generate(request)))
        self.status.progress()
        self.drafts.merge(completion.drafts)
        if completion.finish_reason == "abort" and self._is_open.is_set():
            raise RunError("the engine aborted a request, though no stop was asked for")
        # Weights a step old move log-probs less than rounding does, so the gap check cannot see them.
        if self.version is not None and (others := set(completion.tokens.weight_version) - {self.version}):
            raise RunError(
                f"the engine sampled with the weights of step {min(others)}, not step {self.version}: it was not synced"
            )
        return completion

    async def share_prompt(self, prompt_ids: list[int], samples: int) -> None:
        """Has the engine compute a prompt once, before the samples that start with it. Each of them may ask."""
        if self._is_open.is_set() and (samples - 1) * len(prompt_ids) >= _WORTH_SHARING_TOKENS:
            key = tuple(prompt_ids)
            prefill = self._prefills[key] = self._prefills.get(key) or self._start(self._engine.prefill(list(key)))
            await asyncio.shield(prefill)

    def _start(self, call: Awaitable[T]) -> asyncio.Future[T]:
        """Callers shield it: the engine goes on with a request whose episode was cancelled, so `close` must know it."""
        self._in_engine.add(task := asyncio.ensure_future(call))
        task.add_done_callback(self._in_engine.discard)
        return task
