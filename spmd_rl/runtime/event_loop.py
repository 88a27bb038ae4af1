"""The event loop on which engines, episodes and reward calls run, on a thread of its own."""

import asyncio
import signal
import sys
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent import futures
from contextlib import contextmanager
from multiprocessing import resource_tracker
from typing import Any, TypeVar

import torch

from spmd_rl.runtime.signals import STOP_SIGNALS

T = TypeVar("T")
_CLOSING_SECONDS = 10


class BackgroundLoop:
    """Off the main thread, SGLang installs no signal handlers, and rollout goes on while the trainer works."""

    def __init__(self, device: torch.device) -> None:
        self._loop = asyncio.new_event_loop()
        self._pending: set[futures.Future[Any]] = set()  # a paused task that nobody holds would be collected, noisily
        self.closers: list[Callable[[], None]] = []  # of what runs on the loop
        _start_resource_tracker()
        self._thread = threading.Thread(target=self._serve, args=[device], name="rollout", daemon=True)
        self._thread.start()

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> futures.Future[T]:
        self._pending.add(future := asyncio.run_coroutine_threadsafe(coroutine, self._loop))
        future.add_done_callback(self._pending.discard)
        return future

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return self.submit(coroutine).result()

    @contextmanager
    def paused(self, start: Callable[[Callable[[], None]], Coroutine[Any, Any, None]]) -> Iterator[None]:
        """Runs `start(pause)` until it calls `pause`, then the block, and then the rest. The loop waits too."""
        reached: futures.Future[None] = futures.Future()
        resumed: futures.Future[None] = futures.Future()

        def pause() -> None:
            reached.set_result(None)
            resumed.result()

        try:
            whole = self.submit(start(pause))
            futures.wait([whole, reached], return_when=futures.FIRST_COMPLETED)
            if whole.done():
                whole.result()
            yield
            resumed.set_result(None)
        finally:
            resumed.cancel()  # after a failure, `pause` raises
        whole.result()

    def cancel_tasks(self, name: str | None = None) -> None:
        """Cancels the tasks of that name, or all, and gives them a bounded time to clean up."""
        futures.wait([self.submit(_cancel_tasks(name))], _CLOSING_SECONDS)

    def close(self) -> None:
        self.cancel_tasks()
        self._loop.call_soon_threadsafe(self._stop)
        self._thread.join(_CLOSING_SECONDS)

    def _stop(self) -> None:
        """Runs on the loop, so it also finds the closer of an engine that was still starting when the job ended."""
        while self.closers:
            self._loop.call_soon(self.closers.pop())
        self._loop.call_soon(self._loop.call_soon, self._loop.stop)  # after what the closers schedule

    def _serve(self, device: torch.device) -> None:
        # Processes started from this thread inherit the mask. So the engine outlives a signal
        # that torchrun sends to the rank's whole process group, and the rank can still save.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        asyncio.set_event_loop(self._loop)
        with asyncio.Runner(loop_factory=lambda: self._loop):  # which ends the loop's tasks and threads on exit
            self._loop.run_forever()


async def _cancel_tasks(name: str | None) -> None:
    tasks = [task for task in asyncio.all_tasks() - {asyncio.current_task()} if name in (None, task.get_name())]
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def _start_resource_tracker() -> None:
    """Starts the process that removes what SGLang leaves in /dev/shm. A later start would undo the signal mask."""
    sys.warnoptions.append("ignore:resource_tracker")  # the tracker inherits these
    resource_tracker.ensure_running()
    sys.warnoptions.pop()
