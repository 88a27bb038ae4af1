"""Writes a table's rows back with more columns, as Parquet or JSON Lines, a batch at a time."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from spmd_rl.data.table import Table
from spmd_rl.errors import UsageError
from spmd_rl.runtime.status import status
from spmd_rl.storage import json_line

_NUMBERS = pa.list_(pa.float64())
ADDED_COLUMNS = {
    "responses": pa.list_(pa.string()),
    "token_counts": pa.list_(pa.int64()),
    "finish_reasons": pa.list_(pa.string()),
    "token_ids": pa.list_(pa.list_(pa.int64())),
    "log_probs": pa.list_(pa.list_(pa.float64())),
    "transcripts": pa.list_(pa.list_(pa.struct(dict.fromkeys(("role", "content", "name"), pa.string())))),
    "turn_details": pa.list_(pa.struct({"num_turns": pa.int64(), "tool_rewards": _NUMBERS, "turn_scores": _NUMBERS})),
    "scores": pa.list_(pa.float64()),
    "extracted_answers": pa.list_(pa.string()),
}
_BATCH_ROWS, _BATCH_CHARACTERS = 4096, 1 << 24


def parquet_schema(table: Table, added: list[str], dropped: set[str]) -> pa.Schema:
    """Call this before sampling: it refuses rows that Parquet could not hold."""
    try:
        if len(table.schemas) == len(table.files):
            schemas = table.schemas
        else:
            schemas = list({_infer(batch): None for batch in _batches(iter(table))})
        columns = pa.unify_schemas(schemas, promote_options="permissive")
        schema = pa.schema(
            [column.with_nullable(True) for column in columns if column.name not in {*added, *dropped}]
            + [(name, ADDED_COLUMNS[name]) for name in added]
        )
        pq.ParquetWriter(pa.BufferOutputStream(), schema).close()
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        raise UsageError(f"data.output_path: Parquet cannot hold these rows ({error}). Write .jsonl") from error
    return schema


def write_rows(file: IO[bytes], rows: Iterable[dict[str, Any]], schema: pa.Schema | None) -> None:
    """As JSON Lines where there is no schema."""
    if schema is None:
        for row in rows:
            file.write(json_line(row))
            status.progress()
        return
    with pq.ParquetWriter(file, schema) as writer:
        for batch in _batches(iter(rows)):
            writer.write_table(pa.Table.from_pylist(batch, schema))
            status.progress()


def _infer(rows: list[dict[str, Any]]) -> pa.Schema:
    columns = []
    for name in dict.fromkeys(name for row in rows for name in row):
        try:
            columns.append((name, pa.array([row.get(name) for row in rows]).type))
        except pa.ArrowException as error:
            raise pa.ArrowInvalid(f"column {name!r} mixes types: {error}") from error
    return pa.schema(columns)


def _batches(rows: Iterator[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    while True:
        batch, characters = [], 0
        for row in islice(rows, _BATCH_ROWS):
            batch.append(row)
            characters += len(str(row.get("responses")))
            if characters > _BATCH_CHARACTERS:
                break
        if not batch:
            return
        yield batch
