"""Reads the rows of CSV, TSV, JSON and JSON Lines files."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from spmd_rl.data.columns import normal_name
from spmd_rl.data.files import DataFile
from spmd_rl.data.limits import MAX_ROW_BYTES, TOO_DEEP, TOO_LARGE
from spmd_rl.data.splits import SPLITS
from spmd_rl.errors import UsageError
from spmd_rl.text import read_lines

_HEADER_LINES = 50
_WRAPPERS = ("data", "rows", "records", "examples", "items", "train", "test")
_NOT_BLANK = re.compile(r"[^\s\x1a]")  # some Windows programs end a file with 0x1a
csv.field_size_limit(MAX_ROW_BYTES)


def read_rows(file: DataFile, expected: frozenset[str]) -> Iterator[tuple[int, Any]]:
    """Yields (line, row), with line 0 inside a JSON array. `expected` column names tell a CSV's header from a title."""
    if file.format in ("csv", "tsv"):
        return _csv_rows(file, expected)
    first_line = next(filter(str.strip, _lines(file, is_document=True)), "").strip()
    if file.format == "json" or first_line == "{" or first_line.startswith("["):
        return _document_rows(file)
    return (row for number, line in enumerate(_lines(file), 1) for row in _json_values(line, file.name, number))


def _lines(file: DataFile, is_document: bool = False) -> Iterator[str]:
    with file.open() as raw:
        for number, line in enumerate(read_lines(raw, file.name, MAX_ROW_BYTES + 1), 1):
            if len(line) > MAX_ROW_BYTES and not is_document:  # a JSON document may hold all its rows on one line
                raise UsageError(f"{file.name}, line {number}: {TOO_LARGE}")
            yield line


def _document_rows(file: DataFile) -> Iterator[tuple[int, Any]]:
    """Yields the rows of an array, of an object such as {"data": [...]}, or of objects one after another."""
    values = list(_json_values("".join(_lines(file, is_document=True)), file.name, 1))
    rows = values[0][1] if len(values) == 1 else None
    if isinstance(rows, dict):
        splits = [name for name, value in rows.items() if name in SPLITS and isinstance(value, list)]
        if len(splits) > 1:
            raise UsageError(f"{file.name} holds the splits {', '.join(splits)}: save each as a file of its own")
        lists = [rows[name] for name in _WRAPPERS if isinstance(rows.get(name), list)]
        rows = lists[0] if len(lists) == 1 and all(isinstance(row, dict) for row in lists[0]) else None
    yield from ((0, row) for row in rows) if isinstance(rows, list) else values


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {Counter(name for name, _ in pairs).most_common(1)[0][0]!r} is given twice")
    return result


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys, strict=False)


def _json_values(text: str, name: str, line: int) -> Iterator[tuple[int, Any]]:
    """Yields (line, value) for each JSON value in a text that begins at `line`."""
    start = end = 0
    while found := _NOT_BLANK.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            line += text.rstrip().count("\n", start, error.pos)
            raise UsageError(f"{name}, line {line}: not valid JSON: {error.msg} (column {error.colno})") from None
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{name}, line {line}: {error if isinstance(error, ValueError) else TOO_DEEP}") from None
        yield line, value


def _csv_rows(file: DataFile, expected: frozenset[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields each row under the header's names. Cells stay text: "025" is not 25."""
    lines = _lines(file)
    head = list(islice(lines, _HEADER_LINES))
    if not any(map(str.strip, head)):
        return
    start, delimiter = _find_header(head, "\t,;|" if file.format == "tsv" else ",;\t|", expected)
    is_spaced = f"{delimiter} " in head[start]  # elsewhere a cell's leading spaces are its own
    reader = csv.reader(chain(head[start:], lines), delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
    line = start + 1
    try:
        header = [cell.strip() for cell in next(reader)]
        if repeated := [name for name in header if name and header.count(name) > 1]:
            raise ValueError(f"two columns are named {repeated[0]!r}")
        line = start + reader.line_num + 1
        for cells in reader:
            if any(cell.strip(" \t\n\x1a") for cell in cells) and [cell.strip() for cell in cells] != header:
                yield line, _named_cells(header, cells, delimiter)
            line = start + reader.line_num + 1
    except csv.Error as error:
        cause = TOO_LARGE if "field limit" in str(error) else f"a quote is unclosed or not doubled ({error})"
        raise UsageError(f"{file.name}, line {line}: {cause}") from None
    except ValueError as error:
        raise UsageError(f"{file.name}, line {line}: {error}") from None


def _find_header(head: list[str], delimiters: str, expected: frozenset[str]) -> tuple[int, str]:
    """Returns the line and delimiter that give the most expected names; failing that, the first with several cells."""
    if declared := re.fullmatch(r'"?sep=(.)"?\n', head[0]):  # Excel's way to name the delimiter
        return _find_header(["", *head[1:]], declared[1], expected)

    def rank(candidate: tuple[int, str]) -> tuple[int, ...]:
        number, delimiter = candidate
        cells = [cell for cell in next(csv.reader([head[number]], delimiter=delimiter), []) if cell.strip()]
        known = sum(normal_name(cell.strip(' "')) in expected for cell in cells)
        return known, min(len(cells), 2), -number, len(cells)

    return max(((number, delimiter) for number in range(len(head)) for delimiter in delimiters), key=rank)


def _named_cells(header: list[str], cells: list[str], delimiter: str) -> dict[str, str]:
    lines = delimiter.join(cells).split("\n")
    # Most TSV writers do not quote, so two stray quotes would swallow the rows between them.
    if delimiter == "\t" and len(lines) > 1 and all(line.count("\t") == len(cells) - 1 > 0 for line in lines):
        raise ValueError(f"a quote is unclosed: it would join {len(lines)} lines that each look like a row")
    width = max((number for number, name in enumerate(header, 1) if name), default=0)
    if len(cells) < width or any(cell.strip() for cell in cells[width:]):
        advice = f"Put quotes around a cell that holds {delimiter!r} or a line break"
        raise ValueError(f"{len(cells)} cells, but the header names {width}. {advice}")
    return {header[n] or f"column_{n}": cells[n] for n in range(width) if header[n] or cells[n]}
