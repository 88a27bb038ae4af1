"""A step's kept samples as a small table, for the loggers."""

import html
import json
from itertools import islice
from pathlib import Path
from typing import Any

from spmd_rl.storage import whole_json_lines

Table = list[list[Any]]
_NUMBERS = ("uid", "score", "advantage")
_TEXTS = ("data_source", "row", "finish_reason", "input", "output", "gts", "reward_details")
COLUMNS = ["step", *_NUMBERS, *_TEXTS]
_MOST_ROWS = 64
_MOST_CHARACTERS = 4_000  # of one cell


def sample_table(samples: Path, step: int) -> Table:
    return [
        [step, *(row.get(name) for name in _NUMBERS), *(as_text(row.get(name), _MOST_CHARACTERS) for name in _TEXTS)]
        for row in islice(whole_json_lines(samples / f"{step}.jsonl"), _MOST_ROWS)
    ]


def as_text(value: Any, most_characters: int) -> str:
    """A JSON value as valid Unicode. A long one loses its middle, since an answer is at the end."""
    text = value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)
    if (left_out := len(text) - most_characters) > 0:
        text = f"{text[: most_characters // 2]}\n[{left_out:,} characters left out]\n{text[-most_characters // 2 :]}"
    return text.encode(errors="backslashreplace").decode()


def as_markdown(table: Table) -> str:
    """One line of escaped HTML, inside which Markdown reads no links, images or emphasis."""
    rows = ("".join(f"<td>{_escaped(cell)}</td>" for cell in row) for row in table)
    head = "".join(f"<th>{name}</th>" for name in COLUMNS)
    return f"<table><tr>{'</tr><tr>'.join([head, *rows])}</tr></table>"


def _escaped(cell: Any) -> str:
    text = f"{cell:.4g}" if isinstance(cell, float) else "" if cell is None else str(cell)
    return "<br>".join(html.escape(text).replace("  ", "&nbsp; ").splitlines())
