"""Rows from JSON Lines and JSON."""

import json
import re
from collections.abc import Iterator
from typing import Any

from spmd_rl.data.files import DataFile
from spmd_rl.data.limits import TOO_DEEP
from spmd_rl.data.text import lines, open_text
from spmd_rl.errors import UsageError

_SPACE = re.compile(r"[\s\x1a]*")
_WRAPPERS = ("data", "rows", "records", "examples", "items", "train", "test")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"the key {next(name for name in names if names.count(name) > 1)!r} is given twice")
    return result


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=False)


def json_rows(file: DataFile) -> Iterator[tuple[int, Any]]:
    """(line, row); the line is 0 inside an array. The content decides the layout, as names often mislead."""
    if file.format == "jsonl" and not _is_document(file):
        with open_text(file) as text:
            for number, line in enumerate(lines(text, file.name), 1):
                yield from ((number, row) for _, row in _values(line, file.name, number))
        return
    with open_text(file) as text:
        values = list(_values(text.read(), file.name, 1))
    rows = _unwrap(values[0][1]) if len(values) == 1 else None
    yield from values if rows is None else ((0, row) for row in rows)


def _is_document(file: DataFile) -> bool:
    with open_text(file) as text:
        while start := text.readline(4096):
            if start.strip():
                return start.strip() == "{" or start.lstrip().startswith("[")
    return False


def _values(text: str, name: str, line: int) -> Iterator[tuple[int, Any]]:
    end = counted = 0
    while (start := _skip_space(text, end)) < len(text):
        line += text.count("\n", counted, start)
        counted = start
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            at = line + text.count("\n", start, min(error.pos, len(text.rstrip()) - 1))
            raise UsageError(f"{name}, line {at}: not valid JSON: {error.msg} (column {error.colno})") from None
        except (ValueError, RecursionError) as error:
            cause = TOO_DEEP if isinstance(error, RecursionError) else error
            raise UsageError(f"{name}, line {line}: {cause}") from None
        yield line, value


def _skip_space(text: str, position: int) -> int:
    match = _SPACE.match(text, position)
    return match.end() if match else position


def _unwrap(document: Any) -> list[Any] | None:
    """The rows of an array, or of an object such as {"data": [...]}."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else None
    inner = [document[name] for name in _WRAPPERS if isinstance(document.get(name), list)]
    return inner[0] if len(inner) == 1 and all(isinstance(row, dict) for row in inner[0]) else None
