"""Writes a table's rows back with more columns, as Parquet or JSON Lines, a batch at a time."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, NamedTuple

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq

from spmd_rl.config.derived import is_multi_turn
from spmd_rl.config.schema import RolloutConfig
from spmd_rl.data.messages import with_text_content
from spmd_rl.data.table import Table
from spmd_rl.errors import UsageError
from spmd_rl.images import without_images
from spmd_rl.storage import json_line
from spmd_rl.types import Group, Trajectory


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
    "transcripts": Column(_MESSAGES, lambda group, each: without_images(each.transcript(group.task))),
    "given_turns": Column(pa.list_(pa.int64()), lambda group, each: each.given_turns),
    "turn_details": Column(_DETAILS, lambda group, each: each.extra_info),
    "scores": Column(pa.float64(), lambda group, each: each.score.value),
    "extracted_answers": Column(pa.string(), lambda group, each: each.score.answer),
    "reward_details": Column(
        pa.string(), lambda group, each: json.dumps(each.score.reward_details, ensure_ascii=False)
    ),
}
_TEXT_COLUMNS = "responses", "transcripts", "extracted_answers", "reward_details"
_BATCH_ROWS = 4096
_BATCH_CHARACTERS = 1 << 24


def added_columns(fields: list[str], samples: bool, rollout: RolloutConfig, is_graded: bool) -> list[str]:
    of_rewards = ["reward_details"] if "reward_details" in fields else []
    columns = ["responses", *(name for name in fields if name not in of_rewards)] if samples else []
    if samples and is_graded:
        columns += ["finish_reasons"]
    if samples and is_multi_turn(rollout):
        columns += ["transcripts", "turn_details", "finish_reasons"]
    if samples and rollout.custom_episode.path:
        columns += ["given_turns"]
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
    own = [name for name in _TEXT_COLUMNS if pa.field(name, pa.list_(ADDED_COLUMNS[name].item)) in schema]
    with pq.ParquetWriter(file, schema) as writer:
        for batch in _batches(_for_arrow(row, own) for row in rows):
            writer.write_table(pa.Table.from_pylist(batch, schema))


def read_output(path: str) -> pa.Table:
    with fsspec.open(path, expand=False) as file:
        if path.lower().endswith(".parquet"):
            return pq.read_table(file)
        return pa.Table.from_struct_array(pa.array([_for_arrow(json.loads(line), _TEXT_COLUMNS) for line in file]))


def _for_arrow(row: dict[str, Any], columns: Iterable[str]) -> dict[str, Any]:
    """The row with what episodes and rewards wrote in forms that Arrow takes."""
    return row | {name: _as_utf8(row[name]) for name in columns if name in row}


def _as_utf8(value: Any) -> Any:
    """Arrow refuses half of a character, and a message's fields must be text."""
    if isinstance(value, list):
        return list(map(_as_utf8, value))
    if isinstance(value, dict) and "role" in value:
        name = {} if value.get("name") is None else {"name": str(value["name"])}
        return {field: _as_utf8(each) for field, each in (with_text_content(value) | name).items()}
    return value.encode(errors="replace").decode() if isinstance(value, str) else value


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
