"""A run folder's exported models, which `eval` scores one after another."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from spmd_rl.compat.verl.keys import native_name
from spmd_rl.config.arguments import Argument, read_settings
from spmd_rl.config.keys import DEFAULTS
from spmd_rl.errors import UsageError
from spmd_rl.run.folder import RunFolder
from spmd_rl.storage import read_json

NOTE = "spmd_rl.json"  # says which step of a run an exported folder holds
_SHOWN = re.compile(r"(test_score|pass@\d+|maj@\d+)/.*")


def as_run_folder(path: Any) -> RunFolder | None:
    """It may be given any setting. For some, pathlib would raise."""
    if not isinstance(path, str | Path):
        return None
    folder = RunFolder(Path(os.path.expanduser(path)))  # noqa: PTH111
    return folder if os.path.isfile(folder.record) else None  # noqa: PTH113


def models_by_step(folder: RunFolder) -> dict[int, Path]:
    exports = (folder.best, *folder.snapshots.glob("step_*"), folder.model)
    found = {note["step"]: path for path in exports if (note := read_json(path / NOTE))}
    if not found:
        raise UsageError(f"{folder.path} has no model yet. trainer.snapshot_freq keeps one every so many steps")
    return dict(sorted(found.items()))


def with_run_settings(arguments: Sequence[Argument]) -> Sequence[Argument]:
    """Replaces a run folder at the start of `eval`'s arguments by that run's own config, set to validate as it did."""
    if late := next(filter(as_run_folder, arguments[1:]), None):
        raise UsageError(f"eval takes one run folder, as its first argument: {late} would replace what comes before it")
    if not (arguments and (folder := as_run_folder(arguments[0]))):
        return arguments
    run = DEFAULTS | {native_name(name): value for name, value, _ in read_settings([folder.config, *arguments[1:]])}
    validation = {name: run[f"rollout.val_kwargs.{name}"] for name in ("n", "temperature", "top_p", "top_k")}
    length = run["rollout.val_kwargs.max_response_length"] or run["data.max_response_length"]
    data = {"path": None, "max_response_length": length, "min_score": None}
    rollout = validation | {"renormalize": False, "load_format": None}
    model = {"path": folder.path, "lora_adapter_path": None}
    return [folder.config, {"model": model, "data": data, "rollout": rollout, "dpo.beta": None}, *arguments[1:]]


def table_by_step(figures: dict[int, dict[str, Any]]) -> str:
    """The main figures, with a column for each step."""
    names = dict.fromkeys(name for each in figures.values() for name in each if _SHOWN.fullmatch(name))
    width = max(map(len, names))
    lines = ["step".ljust(width) + "".join(f"{step:>8}" for step in figures)]
    for name in names:
        lines.append(name.ljust(width) + "".join(f"{each.get(name, float('nan')):8.3f}" for each in figures.values()))
    return "\n".join(lines)
