"""A run folder's exported models, which `eval` scores one after another."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from spmd_rl.config.arguments import Argument
from spmd_rl.config.yaml_text import read_yaml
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


def with_run_settings(arguments: Sequence[Argument]) -> list[Argument]:
    """Replaces a run folder among `eval`'s arguments by that run's own config, set to validate as the run did."""
    settings: list[Argument] = []
    for argument in arguments:
        if not (folder := as_run_folder(argument)):
            settings.append(argument)
            continue
        run = read_yaml(str(folder.config))
        validation = dict(run["rollout"]["val_kwargs"])
        length = validation.pop("max_response_length") or run["data"]["max_response_length"]
        data = {"path": run["data"]["val_files"], "max_response_length": length, "min_score": None}
        rollout = validation | {"renormalize": False, "load_format": None}
        model = {"path": folder.path, "lora_adapter_path": None}
        settings += [folder.config, {"model": model, "data": data, "rollout": rollout, "dpo.beta": None}]
    return settings


def table_by_step(figures: dict[int, dict[str, Any]]) -> str:
    """The main figures, with a column for each step."""
    names = dict.fromkeys(name for each in figures.values() for name in each if _SHOWN.fullmatch(name))
    width = max(map(len, names))
    lines = ["step".ljust(width) + "".join(f"{step:>8}" for step in figures)]
    for name in names:
        lines.append(name.ljust(width) + "".join(f"{each.get(name, float('nan')):8.3f}" for each in figures.values()))
    return "\n".join(lines)
