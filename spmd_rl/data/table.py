"""The rows of some files, as they were stored, with where each came from."""

import bisect
import hashlib
import lzma
import os
import pickle
import re
import zlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from spmd_rl.config.schema import DataConfig
from spmd_rl.data.columns import expected_names
from spmd_rl.data.files import DataFile, Skip, find_files
from spmd_rl.data.in_memory import rows_in_memory
from spmd_rl.data.limits import MAX_DEPTH, MAX_ROW_BYTES, TOO_DEEP, TOO_LARGE, RowError, check_depth
from spmd_rl.data.readers import read_rows
from spmd_rl.errors import UsageError
from spmd_rl.in_memory import InMemory
from spmd_rl.runtime.status import Progress


class Table:
    """Rows are kept pickled: a fraction of the memory of Python objects, and each reader gets its own copy."""

    def __init__(
        self, patterns: Sequence[str], key: str, config: DataConfig, progress: Progress, skip: Skip | None = None
    ) -> None:
        self.key = key
        is_given = isinstance(patterns[0], InMemory)
        self.files = [DataFile(None, "", patterns[0])] if is_given else find_files(patterns, key, skip)
        self.schemas: list[pa.Schema] = []  # one for each file, or empty if any file has none
        self._rows: list[bytes] = []
        self._lines = array("Q")
        self._file_starts: list[int] = []
        self._digest = hashlib.sha256()
        for file in self.files:
            self._file_starts.append(len(self._rows))
            try:
                for line, row in self._read(file, config):
                    self._lines.append(line)
                    self._add(row)
                    progress()
            except RowError as error:
                raise UsageError(f"{self.locate(len(self._rows))}: {error}") from None
            except (OSError, EOFError, zlib.error, lzma.LZMAError, pa.ArrowException) as error:
                raise UsageError(f"{key}: cannot read {file.name} as {file.format or 'rows'}: {error}") from error
        if len(self.schemas) < len(self.files):
            self.schemas = []
        if not self._rows:
            raise UsageError(f"{key}: no rows in {', '.join(file.name for file in self.files)}")

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, row: int) -> dict[str, Any]:
        return pickle.loads(self._rows[row])

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(pickle.loads, self._rows)

    def fingerprint(self) -> str:
        """A hash of the rows, so that a file may be moved or compressed."""
        return f"{len(self)} rows, {self._digest.hexdigest()[:16]}"

    def locate(self, row: int) -> str:
        """Where a row came from. Rows count from 0 in each file, as in pandas; lines from 1, as in an editor."""
        index = self._file_of(row)
        line = f" (line {self._lines[row]})" if self._lines[row] else ""
        return f"{self.files[index].name}, row {row - self._file_starts[index]}{line}"

    def is_spreadsheet(self, row: int) -> bool:
        return self.files[self._file_of(row)].format in ("csv", "tsv")

    def file_label(self, row: int) -> str | None:
        """A short name for the row's file, or None if there is only one. Shards count as one file."""
        return self._labels[self._file_of(row)] if self._labels else None

    @cached_property
    def _labels(self) -> list[str]:
        stems = [re.sub(r"[-_]\d+-of-\d+.*", "", str(file.unpacked).rpartition(".")[0]) for file in self.files]
        if len(set(stems)) < 2:
            return []
        shared = os.path.commonprefix(stems).rfind("/") + 1  # noqa: RUF071
        return [stem[shared:] for stem in stems]

    def _file_of(self, row: int) -> int:
        return bisect.bisect_right(self._file_starts, row) - 1

    def _read(self, file: DataFile, config: DataConfig) -> Iterator[tuple[int, Any]]:
        """Yields each row with its line, or with 0 where there are no lines."""
        if isinstance(file.name, InMemory):
            rows = rows_in_memory(file.name.value, self.key, config)
            is_arrow = isinstance(rows, pa.Table)
            yield from self._arrow_rows(rows.schema, rows.to_batches(256)) if is_arrow else ((0, row) for row in rows)
        elif file.format == "parquet":
            with file.open() as raw:
                parquet = pq.ParquetFile(raw, pre_buffer=False)
                yield from self._arrow_rows(parquet.schema_arrow, parquet.iter_batches(256, use_threads=False))
        elif file.format == "arrow":
            with file.open() as raw:
                stream = pa.ipc.open_stream(raw)
                yield from self._arrow_rows(stream.schema, stream)
        else:
            yield from read_rows(file, expected_names(config))

    def _add(self, row: Any) -> None:
        if not isinstance(row, dict):
            raise RowError(f"a row must be an object with named fields, not {type(row).__name__}")
        if all(value is None or value == "" for value in row.values()):
            self._lines.pop()
            return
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
        self._rows.append(pickled)
        self._digest.update(spelled.encode())

    def _arrow_rows(self, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[int, Any]]:
        self.schemas.append(schema)
        for batch in batches:
            columns = map(_values, batch.columns, schema.names)
            yield from ((0, dict(zip(schema.names, row, strict=True))) for row in zip(*columns, strict=True))


def _values(column: pa.Array, name: str) -> list[Any]:
    try:
        return column.to_pylist(maps_as_pydicts="strict")
    except (ValueError, KeyError, OverflowError) as error:
        if pa.types.is_temporal(column.type):  # nanoseconds, say: as whole numbers they go back into Parquet exactly
            return column.view(f"int{column.type.bit_width}").to_pylist()
        raise pa.ArrowInvalid(f"column {name!r}: {error}") from error
