"""A log whose lines each belong to a step: metrics.jsonl, pass_rates.jsonl or warnings.jsonl."""

import json
import math
import os
from pathlib import Path
from typing import Any

from spmd_rl.storage import atomic_file, whole_json_lines


class MetricsLog:
    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self) -> list[dict[str, Any]]:
        return [row for row in whole_json_lines(self._path) if isinstance(row.get("step"), int)]

    def append(self, step: int, metrics: dict[str, Any]) -> None:
        with self._path.open("ab") as file:
            file.write(_line({"step": step, **metrics}))
            file.flush()
            os.fsync(file.fileno())  # a checkpoint of this step may follow, and must not outlive it

    def amend(self, step: int, metrics: dict[str, float]) -> None:
        """Adds to the last step's line, or starts it."""
        rows = self.read()
        last = rows.pop() if rows and rows[-1]["step"] == step else {"step": step}
        self._rewrite([*rows, last | metrics])

    def forget_after(self, step: int) -> None:
        self._rewrite([row for row in self.read() if row["step"] <= step])

    def _rewrite(self, rows: list[dict[str, Any]]) -> None:
        with atomic_file(self._path) as file:
            file.writelines(map(_line, rows))


def _line(row: dict[str, Any]) -> bytes:
    """JSON has no NaN or infinity, so they are written as null."""
    finite = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value for name, value in row.items()
    }
    return json.dumps(finite).encode() + b"\n"
