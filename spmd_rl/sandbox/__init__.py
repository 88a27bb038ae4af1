"""Runs Python code that nobody has read, confined by the kernel. See docs/sandbox.md."""

import asyncio
import contextlib
import os
import threading
from collections.abc import AsyncIterator
from concurrent import futures

from spmd_rl.errors import UsageError
from spmd_rl.sandbox.program import Result, find_means, start

__all__ = ["Result", "check", "run"]

_LEAST_MEMORY_MB = 32
_AT_ONCE = min(16, 4 * len(os.sched_getaffinity(0)))
_queue: list[futures.Future[None]] = []  # the first _AT_ONCE have their turn
_queue_lock = threading.Lock()


def check() -> None:
    """Raises UsageError, saying why, if code cannot be confined on this machine."""
    find_means()


async def run(code: str, stdin: str = "", timeout: float = 10, memory_mb: int = 1024) -> Result:
    """Runs `code` as a script. Waiting for its turn, or for a core, does not count towards `timeout`."""
    if not isinstance(code, str) or not isinstance(stdin, str):
        raise UsageError(f"sandbox.run: code and stdin must be text, not {code!r:.40} and {stdin!r:.40}")
    if not isinstance(timeout, int | float) or not timeout > 0:
        raise UsageError(f"sandbox.run: timeout must be a number of seconds above 0, not {timeout!r}")
    if not isinstance(memory_mb, int | float) or not _LEAST_MEMORY_MB <= memory_mb < 2**40:
        raise UsageError(f"sandbox.run: memory_mb must be a number from {_LEAST_MEMORY_MB} up, not {memory_mb!r}")
    async with turn():
        with start(code, stdin.encode(errors="replace"), timeout, memory_mb) as program:
            return await program.result()


@contextlib.asynccontextmanager
async def turn() -> AsyncIterator[None]:
    """Bounds the programs of this process. An asyncio.Semaphore would serve only one event loop."""
    ticket: futures.Future[None] = futures.Future()
    try:
        with _queue_lock:
            _queue.append(ticket)
            _admit()
        await asyncio.wrap_future(ticket)
        yield
    finally:
        with _queue_lock:
            _queue.remove(ticket)
            _admit()


def _admit() -> None:
    for ticket in _queue[:_AT_ONCE]:
        with contextlib.suppress(futures.InvalidStateError):  # admitted before, or cancelled
            ticket.set_result(None)
