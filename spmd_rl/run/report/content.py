"""Reads what a report shows from a run folder, which a live job may be writing."""

import json
from pathlib import Path
from typing import Any

from spmd_rl.config.arguments import read_settings
from spmd_rl.errors import UsageError
from spmd_rl.run.folder import RunFolder
from spmd_rl.run.history import Visit, read_groups, read_pass_rates, read_warnings, sampled_steps
from spmd_rl.run.metrics import MetricsLog
from spmd_rl.run.report.group import shown_group

# These bound one run's part of the page, which keeps it quick to open.
_SAMPLE_BYTES = 10_000_000
_PASS_RATE_BYTES = 1_000_000  # from a larger file, only the tasks whose samples are in the page
_PASS_RATE_POINTS = 100_000

Samples = dict[str, list[dict[str, Any]]]


def read_run(path: str, sample_steps: range | None = None) -> dict[str, Any]:
    folder = RunFolder(Path(path).expanduser())
    if not (folder.metrics.is_file() or folder.record.is_file()):
        inside = [str(file.parent) for depth in ("*", "*/*") for file in folder.path.glob(f"{depth}/metrics.jsonl")]
        hint = f". Runs inside it: {', '.join(sorted(inside)[:10])}" if inside else ""
        raise UsageError(f"{path} is no run folder: it has no metrics.jsonl{hint}")
    steps = sampled_steps(folder)
    rows = MetricsLog(folder.metrics).read()
    metrics: dict[str, list[tuple[int, Any]]] = {}
    for row in rows:
        for name in row.keys() - {"step"}:
            metrics.setdefault(name, []).append((row["step"], _short(row[name])))
    warnings = read_warnings(folder)
    wanted = [step for step in steps if sample_steps is None or step in sample_steps]
    samples = _spread_samples(folder, wanted, [warning["step"] for warning in warnings])
    return {
        "path": str(Path(path)),
        "parts": folder.path.resolve().parts[-4:],
        "is_finished": folder.model.exists(),
        "steps": rows[-1]["step"] if rows else 0,
        "settings": _settings(folder.config),
        "metrics": dict(sorted(metrics.items())),
        "warnings": warnings,
        "samples": samples,
        "sampled_steps": len(steps),
        **_tasks(folder, samples),
    }


def _short(value: Any) -> Any:
    """More digits than a chart can show would make a long run's metrics nearly twice as large."""
    return float(f"{value:.6g}") if isinstance(value, float) else value


def _settings(file: Path) -> dict[str, str]:
    try:
        return {name: json.dumps(value, ensure_ascii=False) for name, value, _ in read_settings([str(file)])}
    except UsageError as error:
        return {file.name: str(error)}


def _spread_samples(folder: RunFolder, steps: list[int], warned: list[int]) -> Samples:
    """The samples of as many steps as fit: the last, the first, those of warnings, then steps that halve the gaps."""
    near = {min(steps, key=lambda step: abs(step - wanted), default=None) for wanted in warned}
    order = sorted(range(len(steps)), key=lambda n: (n != len(steps) - 1, n != 0, steps[n] not in near, -(n & -n)))
    chosen = {}
    size = 0
    for step in (steps[number] for number in order):
        if size > _SAMPLE_BYTES:
            break
        chosen[str(step)] = [sample for group in read_groups(folder, step) for sample in shown_group(group)]
        size += len(json.dumps(chosen[str(step)]))
    return chosen


def _tasks(folder: RunFolder, samples: Samples) -> dict[str, Any]:
    has_all = not folder.pass_rates.exists() or folder.pass_rates.stat().st_size <= _PASS_RATE_BYTES
    groups = (sample["group"] for of_step in samples.values() for sample in of_step if "group" in sample)
    visits = read_pass_rates(folder, None if has_all else {(group["data_source"], group["row"]) for group in groups})
    most = max(2, _PASS_RATE_POINTS // max(1, len(visits)))
    tasks = [
        {"data_source": source, "row": row, "draws": len(own), "rates": _rates(own, most)}
        for (source, row), own in visits.items()
    ]
    return {"tasks": tasks, "has_all_tasks": has_all}


def _rates(visits: list[Visit], most: int) -> list[tuple[int, float, float]]:
    """The step, pass rate and mean score of each draw, or of neighbouring draws together if there are too many."""
    scored = [visit for visit in visits if visit.scored]
    width = len(scored) // (most + 1) + 1
    points = []
    for start in range(0, len(scored), width):
        part = scored[start : start + width]
        count = sum(visit.scored for visit in part)
        score = sum((visit.score or 0) * visit.scored for visit in part) / count
        points.append((part[-1].step, round(sum(visit.passed for visit in part) / count, 3), round(score, 4)))
    return points
