"""Pickled rows in temporary files, which one rank writes and all ranks of its node map into memory."""

import mmap
import os
import pickle
import struct
import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from spmd_rl.errors import UsageError
from spmd_rl.parallel.node_files import Gather, once_a_node, path_for_others
from spmd_rl.runtime.environment import node_name

_ENTRY = struct.Struct("3Q")  # of the index: where a row starts, where it ends, and its line in the user's file


class RowStore:
    """The files have no names, so they go with the last process that maps them, however the job ends."""

    def __init__(self, rows: Iterable[tuple[int, bytes]], summarise: Callable[[], Any], gather: Gather) -> None:
        """Only a node's first rank reads `rows`, each (line, pickle). `summary` is then its `summarise()`."""
        with once_a_node(lambda stack: (_write(rows, stack), summarise()), gather) as ((paths, self.summary), of_all):
            self.is_same_on_all_nodes = all(summary == self.summary for _, summary in of_all)
            self._data, self._index = map(_mapped, paths)

    def __len__(self) -> int:
        return len(self._index) // _ENTRY.size

    def __getitem__(self, row: int) -> dict[str, Any]:
        start, end, _ = self._entry(row)
        return pickle.loads(self._data[start:end])

    def line(self, row: int) -> int:
        return self._entry(row)[2]

    def offset(self, row: int) -> int:
        """The bytes of all rows before this one."""
        return self._entry(row)[0]

    def _entry(self, row: int) -> tuple[int, ...]:
        return _ENTRY.unpack_from(self._index, row * _ENTRY.size)


def _write(rows: Iterable[tuple[int, bytes]], stack: ExitStack) -> list[str]:
    """Returns the paths of the data and of the index, which last as long as `stack`."""
    try:
        files = [stack.enter_context(tempfile.TemporaryFile(buffering=0)) for _ in range(2)]  # noqa: SIM115
        with _buffered(files[0]) as data, _buffered(files[1]) as index:
            end = 0
            for line, pickled in rows:
                index.write(_ENTRY.pack(end, end + len(pickled), line))
                end += data.write(pickled)
    except OSError as error:
        raise UsageError(
            f"{node_name()} cannot keep the rows in {tempfile.gettempdir()}: {error}. "
            "Set TMPDIR to a local folder with room for them"
        ) from error
    return list(map(path_for_others, files))


def _buffered(file: IO[bytes]) -> IO[bytes]:
    return os.fdopen(file.fileno(), "wb", 1 << 20, closefd=False)


def _mapped(path: str) -> mmap.mmap:
    with Path(path).open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
