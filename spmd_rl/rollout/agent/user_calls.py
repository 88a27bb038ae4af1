"""Calls a user's tool or interaction away from the engine's loop, so that a call that blocks holds up no other."""

import asyncio
import inspect
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from functools import partial
from threading import Thread
from typing import Any

from spmd_rl.console import say_here

_BLOCKED_SECONDS = 0.1
_BOUND_TO_A_LOOP = ("asyncio", "_asyncio", "aio", "anyio", "httpx", "openai")  # packages of locks and clients


class ToolFailure(Exception):
    """A tool's own report of an error, which the model gets as it is."""


class DirectCalls:
    """Calls a tool of ours on the engine's loop. Such a tool never blocks, and keeps its own time limit."""

    async def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return await function(*args, **kwargs)

    def close(self) -> None:
        """It has no loop to stop: the engine's cancels what the tool left running."""


class UserCalls:
    """Gives a plain function a thread per call. Async calls share one loop until one blocks it, and then get threads
    too, unless `target` holds locks or clients that need that loop."""

    def __init__(self, name: str, target: Any, timeout: float) -> None:
        self._name = name
        self._target = target
        self._timeout = timeout
        self._loop: asyncio.AbstractEventLoop | None = None
        self._uses_threads: bool | None = None  # decided when a call first blocks the loop

    async def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Raises what the function raises, or TimeoutError. A thread that never ends is left behind."""
        return await self.within(asyncio.timeout, partial(function, *args, **kwargs))

    async def within(self, limit: Callable[[float], AbstractAsyncContextManager[Any]], call: partial[Any]) -> Any:
        """The same, with the time kept by `limit`."""
        is_shared = inspect.iscoroutinefunction(call.func) and not self._uses_threads
        async with limit(self._timeout):
            return await (self._on_shared_loop(call) if is_shared else _on_own_thread(call))

    def close(self) -> None:
        """Stops the shared loop, which ends its thread. A later call starts another."""
        if self._loop:
            self._loop.call_soon_threadsafe(self._loop.stop)
        self._loop = None

    async def _on_shared_loop(self, call: Callable[[], Any]) -> Any:
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            Thread(target=_serve, args=(self._loop,), name=f"user-{self._name}", daemon=True).start()
        outcome: Future[Any] = Future()

        async def work() -> None:
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(await call())
                except BaseException as error:
                    _fail(outcome, error)

        task = asyncio.run_coroutine_threadsafe(work(), self._loop)
        result = asyncio.wrap_future(outcome)
        try:
            await asyncio.wait([result], timeout=_BLOCKED_SECONDS)
            has_started = outcome.running() or outcome.done()
            if not has_started and self._leaves_blocked_loop() and outcome.cancel():  # fails if it has just started
                return await _on_own_thread(call)
            return await result
        finally:
            result.cancel()
            task.cancel()

    def _leaves_blocked_loop(self) -> bool:
        if self._uses_threads is None and asyncio.current_task(self._loop):  # with no task running, it is only late
            owners = self._target, type(self._target), inspect.getmodule(self._target)
            held = [value for owner in owners for value in getattr(owner, "__dict__", {}).values()]
            self._uses_threads = not any(type(value).__module__.startswith(_BOUND_TO_A_LOOP) for value in held)
            effect = "each of its calls now gets a thread" if self._uses_threads else "it holds up its other calls"
            say_here(f"warning: {self._name} blocks its event loop, so {effect}. Use asyncio.to_thread in it")
        return bool(self._uses_threads)


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop):  # which cancels the loop's tasks and ends its threads on exit
        loop.run_forever()


async def _on_own_thread(call: Callable[[], Any]) -> Any:
    outcome: Future[Any] = Future()

    def work() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                result = call()
                outcome.set_result(asyncio.run(result) if inspect.iscoroutine(result) else result)
            except BaseException as error:
                _fail(outcome, error)

    Thread(target=work, daemon=True).start()
    return await asyncio.wrap_future(outcome)


def _fail(outcome: Future[Any], error: BaseException) -> None:
    if not isinstance(error, Exception) or isinstance(error, StopIteration):  # these would end the caller's loop
        error = RuntimeError(repr(error)).with_traceback(error.__traceback__)
    outcome.set_exception(error)
