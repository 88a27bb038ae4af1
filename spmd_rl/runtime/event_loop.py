"""The event loop on which engines, episodes and reward calls run, on a thread of its own."""

import asyncio
import signal
import sys
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from multiprocessing import resource_tracker
from typing import Any, TypeVar

import torch

T = TypeVar("T")


class BackgroundLoop:
    """Off the main thread, SGLang installs no signal handlers, and rollout goes on while the trainer works."""

    def __init__(self, device: torch.device) -> None:
        self._loop = asyncio.new_event_loop()
        self._pending: set[Future[Any]] = set()  # a paused task that nobody holds would be collected, noisily
        _start_resource_tracker()
        threading.Thread(target=self._serve, args=[device], name="rollout", daemon=True).start()

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        self._pending.add(future := asyncio.run_coroutine_threadsafe(coroutine, self._loop))
        future.add_done_callback(self._pending.discard)
        return future

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return self.submit(coroutine).result()

    def _serve(self, device: torch.device) -> None:
        # Processes started from this thread inherit the mask. So the engine outlives a signal
        # that torchrun sends to the rank's whole process group, and the rank can still save.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT, signal.SIGUSR1})
        if device.type == "cuda":
            torch.cuda.set_device(device)
        asyncio.set_event_loop(self._loop)
        self._loop.run_forever()


def _start_resource_tracker() -> None:
    """Starting it later would undo the thread's signal mask. It cleans up after the engine, quietly."""
    sys.warnoptions.append("ignore:resource_tracker")  # the tracker inherits these
    resource_tracker.ensure_running()
    sys.warnoptions.pop()
