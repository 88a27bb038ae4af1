"""torch profiler traces of chosen steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch


@contextmanager
def trace_into(path: Path | None) -> Iterator[None]:
    """Writes a trace of the block that Perfetto opens. Without a path it does nothing."""
    if path is None:
        yield
        return
    with torch.profiler.profile() as profiler:
        yield
    path.parent.mkdir(exist_ok=True)
    profiler.export_chrome_trace(str(path))
