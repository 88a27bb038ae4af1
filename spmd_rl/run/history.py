"""Reads the kept groups, pass rates and warnings of a run folder, which a live job may be writing."""

from collections.abc import Container
from itertools import groupby
from typing import Any, NamedTuple

from spmd_rl.run.folder import RunFolder
from spmd_rl.run.metrics import MetricsLog
from spmd_rl.storage import whole_json_lines

TaskKey = tuple[str, int | str]  # a task's source and id


class Visit(NamedTuple):
    """How one draw of a task went. `scored` leaves out the samples whose reward failed."""

    step: int
    passed: int
    scored: int
    score: float | None


def sampled_steps(folder: RunFolder) -> list[int]:
    """A file of a step that is not logged is from before a resume, and is passed over."""
    names = {file.name for file in folder.samples.glob("*.jsonl")}
    return [row["step"] for row in MetricsLog(folder.metrics).read() if f"{row['step']}.jsonl" in names]


def read_groups(folder: RunFolder, step: int) -> list[list[dict[str, Any]]]:
    samples = whole_json_lines(folder.samples / f"{step}.jsonl")
    return [list(group) for _, group in groupby(samples, key=lambda sample: sample.get("uid"))]


def read_pass_rates(folder: RunFolder, only: Container[TaskKey] | None = None) -> dict[TaskKey, list[Visit]]:
    visits: dict[TaskKey, list[Visit]] = {}
    for row in MetricsLog(folder.pass_rates).read():
        for source, draws in row["tasks"].items():
            for task_id, *figures in draws:
                if only is None or (source, task_id) in only:
                    visits.setdefault((source, task_id), []).append(Visit(row["step"], *figures))
    return visits


def read_warnings(folder: RunFolder) -> list[dict[str, Any]]:
    return MetricsLog(folder.warnings).read()
