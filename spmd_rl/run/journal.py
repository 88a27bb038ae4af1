"""Finished rows of `generate` or `eval`, appended as they come, so that a kill loses none.

Each process writes a file of its own. A line is `row checksum json`; one that a kill cut short fails its checksum.
"""

import json
import shutil
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from spmd_rl.runtime.status import Progress

_MOST_OPEN_FILES = 256


class Journal:
    def __init__(self, folder: Path, progress: Progress) -> None:
        self._progress = progress
        self._folder = folder
        self._own: IO[bytes] | None = None

    def append(self, row: int, record: dict[str, Any]) -> None:
        if self._own is None:
            self._folder.mkdir(exist_ok=True)
            name = f"{len(list(self._folder.iterdir())):08}-{uuid.uuid4().hex}"  # a later attempt's record wins
            self._own = (self._folder / name).open("ab")
        payload = json.dumps(record, default=str).encode()  # an episode's messages may hold anything
        self._own.write(b"%d %d %s\n" % (row, zlib.crc32(payload, row), payload))
        self._own.flush()

    def close(self) -> None:
        if self._own:
            self._own.close()
            self._own = None

    def is_empty(self) -> bool:
        return not any(self._folder.glob("*"))

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def in_order(self, rows: int) -> Iterator[dict[str, Any] | None]:
        """Each row's record, or None. Only the records' places are held in memory."""
        parts = sorted(self._folder.glob("*"))
        files: dict[int, IO[bytes]] = {}
        try:
            for part, offset in _places(parts, rows, self._progress):
                self._progress()
                if part < 0:
                    yield None
                    continue
                if part not in files:
                    if len(files) == _MOST_OPEN_FILES:
                        files.popitem()[1].close()
                    files[part] = parts[part].open("rb")
                files[part].seek(offset)
                yield json.loads(files[part].readline().split(b" ", 2)[2])
        finally:
            for file in files.values():
                file.close()


def _places(parts: list[Path], rows: int, progress: Progress) -> np.ndarray:
    """For each row, the number of the file and the offset of its last whole record, or -1."""
    places = np.full((rows, 2), -1)
    for number, part in enumerate(parts):
        offset = 0
        with part.open("rb") as file:
            for line in file:
                if (row := _row_of(line)) is not None and 0 <= row < rows:
                    places[row] = number, offset
                offset += len(line)
                progress()
    return places


def _row_of(line: bytes) -> int | None:
    try:
        row, checksum, payload = line.split(b" ", 2)
        payload = payload.rstrip(b"\n")  # an empty one has the row as its checksum
        return int(row) if payload and zlib.crc32(payload, int(row)) == int(checksum) else None
    except ValueError:
        return None
