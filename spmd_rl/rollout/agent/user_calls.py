"""Calls a user's tool or interaction away from the engine's loop, so that a call that blocks holds up no other."""

import asyncio
import inspect
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any

from spmd_rl.console import say_here
from spmd_rl.runtime.status import status

_POLL_SECONDS, _POLLS_UNTIL_BLOCKED = 0.03, 4
_BOUND_TO_A_LOOP = ("asyncio", "_asyncio", "aio", "anyio", "httpx", "openai")  # packages of locks and clients


class UserCalls:
    """A plain function gets a thread per call. An object's async methods share one loop, until one is seen to block
    it. From then on they get a thread per call too, unless the object holds locks or clients that need that loop."""

    def __init__(self, name: str, target: Any, timeout: float) -> None:
        self._name, self._target, self._timeout = name, target, timeout
        self._loop = asyncio.new_event_loop()
        self._leaves_loop: bool | None = None  # decided when it first blocks
        threading.Thread(target=self._loop.run_forever, name=f"user-{name}", daemon=True).start()

    async def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Raises what the function raises, or TimeoutError. A thread that never ends is left behind."""
        call = partial(function, *args, **kwargs)
        try:
            async with asyncio.timeout(self._timeout):
                is_shared = inspect.iscoroutinefunction(function) and not self._leaves_loop
                return await (self._on_shared_loop(call) if is_shared else _on_own_thread(call))
        finally:
            status.progress()

    async def _on_shared_loop(self, call: Callable[[], Any]) -> Any:
        claim, outcome = threading.Lock(), _new_outcome()  # whoever takes the claim makes the call

        async def unless_taken() -> None:
            if claim.acquire(blocking=False):
                with _failing_into(outcome):  # set here: a task's own result would queue behind a call that blocks
                    outcome.set_result(await call())

        task, result = asyncio.run_coroutine_threadsafe(unless_taken(), self._loop), asyncio.wrap_future(outcome)
        try:
            busy_polls = 0
            while not claim.locked():
                await asyncio.wait([result], timeout=_POLL_SECONDS)
                busy_polls = busy_polls + 1 if asyncio.current_task(self._loop) else 0
                if self._leaves_loop is None and busy_polls >= _POLLS_UNTIL_BLOCKED:
                    self._decide()
                if self._leaves_loop and claim.acquire(blocking=False):
                    return await _on_own_thread(call)
            return await result
        finally:
            result.cancel()
            task.cancel()

    def _decide(self) -> None:
        owners = self._target, type(self._target), inspect.getmodule(self._target)
        held = [value for owner in owners for value in getattr(owner, "__dict__", {}).values()]
        self._leaves_loop = not any(type(value).__module__.startswith(_BOUND_TO_A_LOOP) for value in held)
        outcome = "each of its calls now gets a thread" if self._leaves_loop else "it holds up its other calls"
        say_here(f"warning: {self._name} blocks its event loop, so {outcome}. Use asyncio.to_thread in it")


async def _on_own_thread(call: Callable[[], Any]) -> Any:
    outcome = _new_outcome()

    def work() -> None:
        with _failing_into(outcome):
            result = call()
            outcome.set_result(asyncio.run(result) if inspect.iscoroutine(result) else result)

    threading.Thread(target=work, daemon=True).start()
    return await asyncio.wrap_future(outcome)


def _new_outcome() -> Future[Any]:
    outcome: Future[Any] = Future()
    outcome.set_running_or_notify_cancel()  # so that it can still be set after the caller gave up
    return outcome


@contextmanager
def _failing_into(outcome: Future[Any]) -> Iterator[None]:
    try:
        yield
    except (SystemExit, StopIteration, asyncio.CancelledError) as error:  # a future cannot carry these
        outcome.set_exception(RuntimeError(repr(error)))
    except Exception as error:
        outcome.set_exception(error)
