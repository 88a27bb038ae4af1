"""The rows of some files, as they were stored, with where each came from."""

import bisect
import hashlib
import lzma
import os
import pickle
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from spmd_rl.config.schema import DataConfig
from spmd_rl.data.columns import expected_names
from spmd_rl.data.files import DataFile, Skip, find_files
from spmd_rl.data.gym import SCHEME, gym_rows
from spmd_rl.data.in_memory import rows_in_memory
from spmd_rl.data.limits import MAX_DEPTH, MAX_ROW_BYTES, TOO_DEEP, TOO_LARGE, RowError, check_depth
from spmd_rl.data.readers import read_rows
from spmd_rl.data.row_store import RowStore
from spmd_rl.errors import UsageError
from spmd_rl.in_memory import InMemory
from spmd_rl.parallel.node_files import Gather
from spmd_rl.runtime.status import Progress

BATCH_BYTES = 8 << 20  # of rows that a rank holds at once, so that large blobs stay out of its memory


@dataclass
class _Contents:
    """What the rank that read the files tells the others."""

    file_starts: list[int] = field(default_factory=list)
    schemas: list[pa.Schema] = field(default_factory=list)
    fingerprint: str = ""


class Table:
    """One rank of each node reads the files into a RowStore. Each access to a row gives a new copy of it."""

    def __init__(
        self,
        patterns: Sequence[str],
        key: str,
        config: DataConfig,
        progress: Progress,
        skip: Skip | None = None,
        gather: Gather = lambda value: [value],
    ) -> None:
        """With `gather`, all of its ranks make the table together."""
        self.key = key
        entries = [find_files([pattern], key, skip) for pattern in patterns]
        self.files = [file for files in entries for file in files]
        self._contents = _Contents()
        self._rows = RowStore(self._pickled_rows(config, progress), lambda: self._contents, gather)
        self._contents = self._rows.summary
        if not self._rows.is_same_on_all_nodes:
            raise UsageError(f"{key}: the nodes read different rows from {', '.join(patterns)}")
        # A schema for each file, or none if any file lacks one.
        self.schemas = self._contents.schemas if len(self._contents.schemas) == len(self.files) else []
        first_files = accumulate(map(len, entries[:-1]), initial=0)
        self.entry_starts = [self._contents.file_starts[number] for number in first_files]  # each pattern's first row

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, row: int) -> dict[str, Any]:
        return self._rows[row]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(len(self)))

    def batches(self, rows: range, most: int) -> Iterator[range]:
        """The rows in runs of at most `most`, and of about BATCH_BYTES at most."""
        while rows:
            size = bisect.bisect(rows[:most], self._rows.offset(rows[0]) + BATCH_BYTES, key=self._rows.offset)
            yield rows[:size]
            rows = rows[size:]

    def fingerprint(self) -> str:
        """A hash of the rows, so that a file may be moved or compressed."""
        return self._contents.fingerprint

    def locate(self, row: int) -> str:
        """Where a row came from. Rows count from 0 in each file, as in pandas; lines from 1, as in an editor."""
        index = self._file_of(row)
        return _place(self.files[index], row - self._contents.file_starts[index], self._rows.line(row))

    def file(self, row: int) -> DataFile:
        return self.files[self._file_of(row)]

    def is_spreadsheet(self, row: int) -> bool:
        return self.file(row).format in ("csv", "tsv")

    def file_label(self, row: int) -> str | None:
        """A short name for the row's file, or None if there is only one. Shards count as one file."""
        return self._labels.get(self._file_of(row))

    @cached_property
    def _labels(self) -> dict[int, str]:
        paths = {number: str(file.unpacked) for number, file in enumerate(self.files) if file.path}
        stems = {number: re.sub(r"[-_]\d+-of-\d+.*", "", path.rpartition(".")[0]) for number, path in paths.items()}
        if len(set(stems.values())) < 2:
            return {}
        shared = os.path.commonprefix(list(stems.values())).rfind("/") + 1  # noqa: RUF071
        return {number: stem[shared:] for number, stem in stems.items()}

    def _file_of(self, row: int) -> int:
        return bisect.bisect_right(self._contents.file_starts, row) - 1

    def _pickled_rows(self, config: DataConfig, progress: Progress) -> Iterator[tuple[int, bytes]]:
        """Yields (line, pickle) for each row that is not blank, and fills `_contents`."""
        digest = hashlib.sha256()
        count = line = 0
        for file in self.files:
            self._contents.file_starts.append(first := count)
            try:
                for line, row in self._read(file, config):
                    progress()
                    if isinstance(row, dict) and all(value is None or value == "" for value in row.values()):
                        continue
                    pickled, spelled = _checked(row)
                    digest.update(spelled.encode())
                    yield line, pickled
                    count += 1
            except RowError as error:
                raise UsageError(f"{_place(file, count - first, line)}: {error}") from None
            except (OSError, EOFError, zlib.error, lzma.LZMAError, pa.ArrowException) as error:
                raise UsageError(f"{self.key}: cannot read {file.name} as {file.format or 'rows'}: {error}") from error
        if not count:
            raise UsageError(f"{self.key}: no rows in {', '.join(file.name for file in self.files)}")
        self._contents.fingerprint = f"{count} rows, {digest.hexdigest()[:16]}"
        pa.default_memory_pool().release_unused()

    def _read(self, file: DataFile, config: DataConfig) -> Iterator[tuple[int, Any]]:
        """Yields each row with its line, or with 0 where there are no lines."""
        if isinstance(file.name, InMemory):
            rows = rows_in_memory(file.name.value, self.key, config)
            is_arrow = isinstance(rows, pa.Table)
            yield from self._arrow_rows(rows.schema, rows.to_batches(256)) if is_arrow else ((0, row) for row in rows)
        elif file.name.startswith(SCHEME):
            yield from ((0, row) for row in gym_rows(file.name, self.key, bool(config.prompt_template)))
        elif file.format == "parquet":
            with file.open() as raw:
                parquet = pq.ParquetFile(raw, pre_buffer=False, buffer_size=1 << 20)
                groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
                size = min((_batch_size(group.num_rows, group.total_byte_size) for group in groups), default=1)
                yield from self._arrow_rows(parquet.schema_arrow, parquet.iter_batches(size, use_threads=False))
        elif file.format == "arrow":
            with file.open() as raw:
                stream = pa.ipc.open_stream(raw)
                yield from self._arrow_rows(stream.schema, stream)
        else:
            yield from read_rows(file, expected_names(config))

    def _arrow_rows(self, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[int, Any]]:
        self._contents.schemas.append(schema)
        for batch in batches:
            size = _batch_size(len(batch), batch.nbytes)
            for start in range(0, len(batch), size):
                columns = map(_values, batch.slice(start, size).columns, schema.names)
                yield from ((0, dict(zip(schema.names, row, strict=True))) for row in zip(*columns, strict=True))


def _place(file: DataFile, row: int, line: int) -> str:
    return f"{file.name}, row {row}" + (f" (line {line})" if line else "")


def _batch_size(rows: int, size_in_bytes: int) -> int:
    return min(256, 1 + BATCH_BYTES * rows // max(1, size_in_bytes)) if rows else 256


def _checked(row: Any) -> tuple[bytes, str]:
    """The row as a pickle, and as the text from which its fingerprint is made."""
    if not isinstance(row, dict):
        raise RowError(f"a row must be an object with named fields, not {type(row).__name__}")
    try:
        spelled = ascii(row)
    except RecursionError:
        raise RowError(TOO_DEEP) from None
    if spelled.count("[") + spelled.count("{") > MAX_DEPTH:  # with fewer brackets it cannot be too deep
        check_depth(row)
    try:
        pickled = pickle.dumps(row)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise RowError(f"a row must hold plain data: {error}") from None
    if len(pickled) > MAX_ROW_BYTES:
        raise RowError(TOO_LARGE)
    return pickled, spelled


def _values(column: pa.Array, name: str) -> list[Any]:
    try:
        return column.to_pylist(maps_as_pydicts="strict")
    except (ValueError, KeyError, OverflowError) as error:
        if pa.types.is_temporal(column.type):  # nanoseconds, say: as whole numbers they go back into Parquet exactly
            return column.view(f"int{column.type.bit_width}").to_pylist()
        raise pa.ArrowInvalid(f"column {name!r}: {error}") from error
