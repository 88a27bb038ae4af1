"""Writes a table's rows back with more columns, as Parquet or JSON Lines, a batch at a time."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, NamedTuple

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq

from spmd_rl.data.table import Table
from spmd_rl.errors import UsageError
from spmd_rl.storage import json_line
from spmd_rl.types import Group, Message, Trajectory


class Column(NamedTuple):
    """An added column has a list for each row, with an item for each trajectory."""

    item: pa.DataType
    read: Callable[[Group, Trajectory], Any]


_NUMBERS = pa.list_(pa.float64())
_MESSAGES = pa.list_(pa.struct(dict.fromkeys(("role", "content", "name"), pa.string())))
_DETAILS = pa.struct({"num_turns": pa.int64(), "tool_rewards": _NUMBERS, "turn_scores": _NUMBERS})
ADDED_COLUMNS = {
    "responses": Column(pa.string(), lambda group, each: each.text),
    "token_counts": Column(pa.int64(), Group.response_length),
    "finish_reasons": Column(pa.string(), lambda group, each: each.finish_reason),
    "starts_in_thought": Column(pa.bool_(), lambda group, each: each.starts_in_thought),
    "token_ids": Column(pa.list_(pa.int64()), lambda group, each: group.response(each).token_ids),
    "log_probs": Column(_NUMBERS, lambda group, each: group.response(each).log_probs),
    "transcripts": Column(_MESSAGES, lambda group, each: list(map(_without_images, each.transcript(group.task)))),
    "turn_details": Column(_DETAILS, lambda group, each: each.extra_info),
    "scores": Column(pa.float64(), lambda group, each: each.score.value),
    "extracted_answers": Column(pa.string(), lambda group, each: each.score.answer),
    "reward_details": Column(
        pa.string(), lambda group, each: json.dumps(each.score.reward_details, ensure_ascii=False)
    ),
}
_BATCH_ROWS = 4096
_BATCH_CHARACTERS = 1 << 24


def added_columns(fields: list[str], samples: bool, is_multi_turn: bool, is_graded: bool) -> list[str]:
    of_rewards = ["reward_details"] if "reward_details" in fields else []
    columns = ["responses", *(name for name in fields if name not in of_rewards)] if samples else []
    if samples and is_graded:
        columns += ["finish_reasons"]
    if samples and is_multi_turn:
        columns += ["transcripts", "turn_details", "finish_reasons"]
    return list(dict.fromkeys(columns + (["scores", "extracted_answers", *of_rewards] if is_graded else [])))


def parquet_schema(table: Table, added: list[str], dropped: set[str]) -> pa.Schema:
    """The output's schema. Ask for it before sampling: it refuses rows that Parquet could not hold."""
    try:
        schemas = table.schemas or list({_infer(batch): None for batch in _batches(table)})
        columns = pa.unify_schemas(schemas, promote_options="permissive")
        schema = pa.schema(
            [column.with_nullable(True) for column in columns if column.name not in {*added, *dropped}]
            + [(name, pa.list_(ADDED_COLUMNS[name].item)) for name in added]
        )
        pq.ParquetWriter(pa.BufferOutputStream(), schema).close()
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        raise UsageError(f"data.output_path: Parquet cannot hold these rows ({error}). Write .jsonl") from error
    return schema


def write_rows(file: IO[bytes], rows: Iterable[dict[str, Any]], schema: pa.Schema | None) -> None:
    """Writes Parquet, or JSON Lines if there is no schema."""
    if schema is None:
        file.writelines(map(json_line, rows))
        return
    if "transcripts" in schema.names and schema.field("transcripts").type == pa.list_(_MESSAGES):
        rows = map(_with_text_contents, rows)
    with pq.ParquetWriter(file, schema) as writer:
        for batch in _batches(rows):
            writer.write_table(pa.Table.from_pylist(batch, schema))


def read_output(path: str) -> pa.Table:
    with fsspec.open(path, expand=False) as file:
        if path.lower().endswith(".parquet"):
            return pq.read_table(file)
        return pa.Table.from_struct_array(pa.array(list(map(json.loads, file))))


def _without_images(message: Message) -> Message:
    """Their marks stay in its content."""
    return {name: value for name, value in message.items() if name != "images"}


def _with_text_contents(row: dict[str, Any]) -> dict[str, Any]:
    """An episode may add a message whose content is a number or a structure. Parquet gets it as JSON."""
    for transcript in row.get("transcripts") or ():
        for message in transcript or ():
            if not isinstance(message.get("content"), str | None):
                message["content"] = json.dumps(message["content"], ensure_ascii=False)
    return row


def _infer(rows: list[dict[str, Any]]) -> pa.Schema:
    columns = []
    for name in dict.fromkeys(name for row in rows for name in row):
        try:
            columns.append((name, pa.array([row.get(name) for row in rows]).type))
        except pa.ArrowException as error:
            raise pa.ArrowInvalid(f"column {name!r} mixes types: {error}") from error
    return pa.schema(columns)


def _batches(rows: Iterable[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    batch = []
    characters = 0
    for row in rows:
        batch.append(row)
        characters += len(str(row.get("responses")))
        if len(batch) == _BATCH_ROWS or characters > _BATCH_CHARACTERS:
            yield batch
            batch = []
            characters = 0
    if batch:
        yield batch
