"""Reads what a report shows from a run folder, which a live job may be writing."""

import json
from pathlib import Path
from typing import Any

from spmd_rl.config.arguments import read_settings
from spmd_rl.errors import UsageError
from spmd_rl.run.folder import RunFolder
from spmd_rl.run.metrics import MetricsLog
from spmd_rl.storage import whole_json_lines

_MOST_CHARACTERS = 20_000  # of one text
_SAMPLE_BYTES = 10_000_000  # of one run, which keeps the page quick to open
_SAMPLE_FIELDS = ("uid", "data_source", "gts", "score", "extracted_answer", "reward_failure", "finish_reason")


def read_run(path: str) -> dict[str, Any]:
    folder = RunFolder(Path(path).expanduser())
    if not (folder.metrics.is_file() or folder.record.is_file()):
        inside = [str(file.parent) for depth in ("*", "*/*") for file in folder.path.glob(f"{depth}/metrics.jsonl")]
        hint = f". Runs inside it: {', '.join(sorted(inside)[:10])}" if inside else ""
        raise UsageError(f"{path} is no run folder: it has no metrics.jsonl{hint}")
    rows = MetricsLog(folder.metrics).read()
    metrics: dict[str, list[tuple[int, Any]]] = {}
    for row in rows:
        for name in row.keys() - {"step"}:
            metrics.setdefault(name, []).append((row["step"], row[name]))
    files = [file for row in rows if (file := folder.samples / f"{row['step']}.jsonl").is_file()]
    return {
        "path": str(Path(path)),
        "parts": folder.path.resolve().parts[-4:],
        "is_finished": folder.model.exists(),
        "steps": rows[-1]["step"] if rows else 0,
        "settings": _settings(folder.config),
        "metrics": dict(sorted(metrics.items())),
        "samples": _spread_samples(files),
        "sampled_steps": len(files),
    }


def _settings(file: Path) -> dict[str, str]:
    try:
        return {name: json.dumps(value, ensure_ascii=False) for name, value, _ in read_settings([str(file)])}
    except UsageError as error:
        return {file.name: str(error)}


def _spread_samples(files: list[Path]) -> dict[str, list[dict[str, Any]]]:
    """The samples of as many steps as fit: the last and the first, then steps that halve the gaps."""
    order = sorted(range(len(files)), key=lambda n: (n != len(files) - 1, n != 0, -(n & -n)))
    chosen = {}
    size = 0
    for number in order:
        if size > _SAMPLE_BYTES:
            break
        chosen[files[number].stem] = samples = list(map(_shown, whole_json_lines(files[number])))
        size += len(json.dumps(samples))
    return chosen


def _shown(row: dict[str, Any]) -> dict[str, Any]:
    messages = row.get("messages") or [
        {"role": "prompt", "content": row.get("input")},
        {"role": "assistant", "content": row.get("output")},
    ]
    turns = [{"role": str(m.get("role")), "name": m.get("name"), "text": _cut(_text_of(m))} for m in messages]
    texts = {name: _cut(str(row[name])) for name in ("gts", "extracted_answer") if row.get(name) is not None}
    fields = {name: row.get(name) for name in _SAMPLE_FIELDS} | texts
    return fields | {"tokens": len(row.get("response_ids") or ()), "turns": turns}


def _text_of(message: dict[str, Any]) -> str:
    calls = json.dumps(message["tool_calls"], ensure_ascii=False) if message.get("tool_calls") else ""
    return "\n".join(filter(None, (str(message.get("content") or ""), calls)))


def _cut(text: str) -> str:
    half = _MOST_CHARACTERS // 2
    left_out = len(text) - _MOST_CHARACTERS
    return text if left_out <= 0 else f"{text[:half]}\n[{left_out:,} characters left out]\n{text[-half:]}"
