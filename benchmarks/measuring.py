"""What both sides use to take their figures."""

import json
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch


def card_gib() -> tuple[float, float]:
    """What all processes use of the card now, and its size."""
    free, size = torch.cuda.mem_get_info() if torch.cuda.is_available() else (0, 0)
    return (size - free) / 2**30, size / 2**30


@contextmanager
def card_peak_gib() -> Iterator[Callable[[], float]]:
    """The card's peak over all processes, as nvidia-smi sees it ten times a second."""
    if not torch.cuda.is_available():
        yield lambda: 0.0
        return
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--id=0", "--loop-ms=100"]
    with tempfile.NamedTemporaryFile("w") as log, subprocess.Popen(query, stdout=log) as watch:
        try:
            yield lambda: max(map(int, Path(log.name).read_text().split()), default=0) / 1024
        finally:
            watch.terminate()


def medians(steps: list[dict[str, float]]) -> dict[str, Any]:
    """Leaves out the first step, which warms up."""
    names = dict.fromkeys(name for step in steps[1:] for name in step)
    return {name: statistics.median(step[name] for step in steps[1:] if name in step) for name in names} | {
        "steps": steps
    }


def record(folder: Path, side: str, case: str, figures: dict[str, Any]) -> None:
    figures["device"] = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    (folder / f"{side}-{case}.json").write_text(json.dumps(figures))
    print(side, case, {name: value for name, value in figures.items() if name != "steps"}, flush=True)
