"""Limits on a row, far above real use, so that a wrong or hostile file is refused quickly."""

from itertools import chain
from typing import Any

MAX_ROW_BYTES = 32 << 20
MAX_DEPTH = 64
TOO_LARGE = f"a row is larger than the limit of {MAX_ROW_BYTES >> 20} MiB"
TOO_DEEP = f"a row is nested deeper than the limit of {MAX_DEPTH} levels"


class RowError(Exception):
    """A fault in one row. The caller that knows the file and the row's number adds them to the message."""


def check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH):
        items = chain.from_iterable(each.values() if isinstance(each, dict) else each for each in level)
        level = [item for item in items if isinstance(item, dict | list | tuple)]
        if not level:
            return
    raise RowError(TOO_DEEP)
