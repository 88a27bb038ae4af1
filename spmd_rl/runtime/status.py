"""What this rank is doing: its phase, when it last got anywhere, and whether it was asked to stop."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


class Status:
    def __init__(self) -> None:
        self.phase_name = "start-up"
        self.on_phase: Callable[[str], None] = lambda name: None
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
        outer, start = self.phase_name, time.perf_counter()
        self.enter(name)
        yield
        self._seconds[name] += time.perf_counter() - start
        self.enter(outer)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Marks a wait for other ranks, during which this one is not the one that is stuck."""
        self.is_waiting = True
        try:
            yield
        finally:
            self.progress()
            self.is_waiting = False

    def take_timings(self) -> dict[str, float]:
        seconds, self._seconds = self._seconds, defaultdict(float)
        return {f"timing_s/{name}": value for name, value in seconds.items()}

    def enter(self, name: str) -> None:
        self.phase_name = name
        self.progress()
        self.on_phase(name)


status = Status()
