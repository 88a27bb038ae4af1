"""What this rank is doing: its phase, when it last got anywhere, and whether it was asked to stop."""

import asyncio
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

Progress = Callable[[], None]  # `Status.progress`, for a component that reports nothing else
_SIGNAL_SECONDS = 0.03  # for the supervisor to notice one


class Status:
    """Each job makes one. Its stages write to it, and its supervisor reads it."""

    def __init__(self) -> None:
        self.phase_name = "start-up"
        self.on_phase: Callable[[str], None] = lambda name: None
        self.fail: Callable[[BaseException], None] = lambda error: None  # ends the job from another thread
        self.last_progress = time.monotonic()
        self.is_waiting = False
        self.stop_requested = threading.Event()
        self.can_stop_cleanly = False  # until a job sets this it has nothing to save, and a stop ends it at once
        self.stop_file: Path | None = None
        self._seconds: defaultdict[str, float] = defaultdict(float)

    def progress(self) -> None:
        """Call after any finished piece of work: it is what tells a slow rank from a stuck one."""
        self.last_progress = time.monotonic()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Times a block. After an exception the name stays, so that the report can give it."""
        outer = self.phase_name
        start = time.perf_counter()
        self.enter(name)
        yield
        self._seconds[name] += time.perf_counter() - start
        self.enter(outer)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Marks a wait for other ranks or for a download, during which this rank does not count as stuck."""
        self.is_waiting = True
        try:
            yield
        finally:
            self.progress()
            self.is_waiting = False

    async def hold_after_stop(self) -> None:
        """Never returns after a stop, whose signal may have killed the child that a result came from."""
        await asyncio.sleep(_SIGNAL_SECONDS)
        if self.stop_requested.is_set():
            await asyncio.Event().wait()  # until the job cancels it

    def take_timings(self) -> dict[str, float]:
        timings = {f"timing_s/{name}": value for name, value in self._seconds.items()}
        self._seconds.clear()
        return timings

    def enter(self, name: str) -> None:
        self.phase_name = name
        self.progress()
        self.on_phase(name)
