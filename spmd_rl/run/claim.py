"""Takes a folder for one job."""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from spmd_rl.console import warn
from spmd_rl.errors import UsageError
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.storage import lock_folder

_VISIBLE_WITHIN_SECONDS = 30


@contextmanager
def claim_folder(folder: Path, ranks: Ranks, advice: str) -> Iterator[None]:
    """Locks the folder against other jobs, and checks that all ranks see it."""
    lock = lock_folder(folder, advice) if ranks.rank == 0 else None
    if ranks.rank == 0 and lock is None:
        warn(f"the file system of {folder} has no locks, so a second job writing there would go unnoticed")
    with lock or nullcontext():
        _check_shared(folder, ranks)
        yield


def _check_shared(folder: Path, ranks: Ranks) -> None:
    marker = folder / ranks.on_first(lambda: _leave_marker(folder))
    deadline = time.monotonic() + _VISIBLE_WITHIN_SECONDS
    while not marker.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
    sees_it = ranks.gather(marker.exists())
    if ranks.rank == 0:
        marker.unlink()
    if not all(sees_it):
        raise UsageError(f"rank {sees_it.index(False)} does not see {folder}: put it on a file system that all share")


def _leave_marker(folder: Path) -> str:
    for stale in folder.glob(".seen-*"):
        stale.unlink()
    (folder / (name := f".seen-{uuid.uuid4().hex}")).touch()
    return name
