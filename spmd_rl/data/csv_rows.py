"""Rows from CSV and TSV as spreadsheets save them. Cells stay text: "025" is not 25."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from spmd_rl.data.columns import normal_name
from spmd_rl.data.files import DataFile
from spmd_rl.data.limits import MAX_ROW_BYTES, TOO_LARGE
from spmd_rl.data.text import lines, open_text
from spmd_rl.errors import UsageError

_HEADER_LINES = 50
csv.field_size_limit(MAX_ROW_BYTES)


def csv_rows(file: DataFile, expected: frozenset[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """(line, row). `expected` holds column names by which the header is told from a title above it."""
    with open_text(file) as text:
        rest = lines(text, file.name)
        head = list(islice(rest, _HEADER_LINES))
        if not any(line.strip() for line in head):
            return
        start, delimiter = _find_header(head, "\t,;|" if file.format == "tsv" else ",;\t|", expected)
        is_spaced = f"{delimiter} " in head[start]  # elsewhere a cell's leading spaces are its own
        records = _records(chain(head[start:], rest), delimiter, is_spaced, start, file)
        header = _check_header(next(records)[1], f"{file.name}, line {start + 1}")
        for line, cells in records:
            if any(cell.strip(" \t\n\x1a") for cell in cells) and [c.strip() for c in cells] != header:
                yield line, _as_row(header, cells, delimiter, f"{file.name}, line {line}")


def _find_header(head: list[str], delimiters: str, expected: frozenset[str]) -> tuple[int, str]:
    """Early lines that name an expected column compete; failing that, the first with several cells."""
    if declared := re.fullmatch(r'"?sep=(.)"?\n', head[0]):
        head, delimiters = ["", *head[1:]], declared[1]
    candidates = []
    for number, line in enumerate(head):
        for preference, delimiter in enumerate(delimiters):
            cells = [cell for cell in next(csv.reader([line], delimiter=delimiter), []) if cell.strip()]
            known = sum(normal_name(cell.strip(' "')) in expected for cell in cells)
            if cells:
                candidates.append((-known, len(cells) < 2, number, -len(cells), preference))
    *_, number, _, preference = min(candidates, default=(0, 0, 0, 0, 0))
    return number, delimiters[preference]


def _records(
    source: Iterable[str], delimiter: str, is_spaced: bool, skipped: int, file: DataFile
) -> Iterator[tuple[int, list[str]]]:
    pending: list[str] = []  # the lines of the record being read

    def remember(line: str) -> str:
        pending.append(line)
        return line

    reader = csv.reader(map(remember, source), delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
    while True:
        pending.clear()
        line = skipped + reader.line_num + 1
        try:
            cells = next(reader)
            tabs = {text.count("\t") for text in pending}
            if delimiter == "\t" and len(pending) > 1 and tabs == {len(cells) - 1} != {0}:
                raise csv.Error(f"it would join {len(pending)} lines that each look like a row")
            yield line, cells
        except StopIteration:
            return
        except csv.Error as error:
            if delimiter == "\t" and len(pending) == 1:  # most TSV writers do not quote
                yield line, pending[0].rstrip("\n").split("\t")
                continue
            cause = TOO_LARGE if "field limit" in str(error) else f"a quote is unclosed or not doubled ({error})"
            raise UsageError(f"{file.name}, line {line}: {cause}") from None


def _check_header(cells: list[str], where: str) -> list[str]:
    header = [cell.strip() for cell in cells]
    for name in filter(None, header):
        if header.count(name) > 1:
            raise UsageError(f"{where}: two columns are named {name!r}")
    return header


def _as_row(header: list[str], cells: list[str], delimiter: str, where: str) -> dict[str, Any]:
    last_named = max((number for number, name in enumerate(header, 1) if name), default=0)
    if len(cells) < last_named or any(cell.strip() for cell in cells[last_named:]):
        raise UsageError(
            f"{where}: {len(cells)} cells, but the header names {last_named}. "
            f"Put quotes around a cell that holds {delimiter!r} or a line break"
        )
    return {
        name or f"column_{number}": cell
        for number, (name, cell) in enumerate(zip(header[:last_named], cells, strict=False))
        if name or cell
    }
