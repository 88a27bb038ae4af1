"""Decides where a run starts, and readies its folder for that."""

import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from spmd_rl.config.schema import TrainerConfig
from spmd_rl.console import warn
from spmd_rl.errors import UsageError
from spmd_rl.models.fetch import weight_files
from spmd_rl.models.instantiate import some_of
from spmd_rl.run.checkpoint import Checkpoint, list_checkpoints, step_of
from spmd_rl.run.folder import NEW_FOLDER, RunFolder, read_record, sample_files
from spmd_rl.run.identity import Identity, differences
from spmd_rl.run.manifest import FORMAT_VERSION, Checksums, Verify
from spmd_rl.run.metrics import MetricsLog
from spmd_rl.run.snapshots import NOTE
from spmd_rl.run.upgrade import warn_of_upgrade, why_rows_differ
from spmd_rl.storage import atomic_file, remove_quietly, write_json

_VERL_MARK = "latest_checkpointed_iteration.txt"
_OWN_LEFTOVER = re.compile(r"\.(model|best|step_\d+)\.(tmp|old)")


@dataclass
class Start:
    checkpoint: Checkpoint | None = None
    origin: str | None = None  # the checkpoint named by trainer.resume_from_path, as it was typed
    is_own: bool = False  # whether the same command wrote the checkpoint
    is_finished: bool = False
    obsolete: list[Path] = field(default_factory=list)

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0

    def describe(self) -> str:
        return "finished" if self.is_finished else f"goes on after step {self.step}" if self.checkpoint else "new"


def find_start(
    folder: RunFolder, trainer: TrainerConfig, identity: Identity, total_steps: int, verify: Verify
) -> Start:
    """Where the run starts. It changes nothing on disk."""
    start = _choose_start(folder, trainer, identity, total_steps, verify)
    if start.checkpoint and not start.is_finished:
        warn_of_upgrade(start.checkpoint, identity)
    if identity["command"] == "train" and not (start.is_own or start.is_finished):
        moved = [path.resolve() for path in start.obsolete]
        earlier = sample_files(trainer, after_step=start.step if start.checkpoint else -1)
        start.obsolete[:0] = [path for path in earlier if not any(map(path.is_relative_to, moved))]
    return start


def _choose_start(
    folder: RunFolder, trainer: TrainerConfig, identity: Identity, total_steps: int, verify: Verify
) -> Start:
    record = read_record(folder.record, f"Move it away to go on. {NEW_FOLDER}", identity=dict, origin=str | None)
    origin = trainer.resume_from_path
    _refuse_foreign_files(folder, record)
    if not _has_progress(folder):
        if trainer.resume_mode == "auto" and not record and (folder.path / _VERL_MARK).exists():
            raise UsageError(
                f"{folder.path} holds verl's checkpoints, which cannot be resumed here. {NEW_FOLDER}; "
                "to go on from their weights, set model.path to what verl's model merger makes of them"
            )
        start = _branch_from(origin, folder, identity, total_steps, verify) if origin else Start()
        # Set aside a failed attempt's best model, and any config.yaml that the user wrote.
        start.obsolete = list(filter(Path.exists, [folder.best] if record else [folder.best, folder.config]))
        return start
    if trainer.resume_mode == "disable":
        return Start(obsolete=folder.contents())
    if origin and origin != record.get("origin"):
        return _branch_from(origin, folder, identity, total_steps, verify)
    # From here on this is the same command again, so the folder's own checkpoints come before `origin`.
    exported = _exported_step(folder.model)
    has_weights = (files := weight_files(folder.model)) and all(file.exists() for file in files)
    if not has_weights and (folder.checkpoints / f"step_{exported}").exists():
        exported = 0  # so that it is exported again
    is_done = exported >= total_steps and not folder.validation_due.exists()
    checkpoint, damaged = Checkpoint.newest_whole(list_checkpoints(folder.checkpoints), _unread if is_done else verify)
    start = Start(checkpoint, record.get("origin"), is_own=checkpoint is not None, obsolete=damaged)
    stored = record.get("identity") or (start.checkpoint.state["identity"] if start.checkpoint else identity)
    changes = differences(stored, identity) + why_rows_differ(record, identity)
    _check_unchanged(folder, changes, is_forced=trainer.resume_mode == "force")
    # A last validation that was cut short is made up for, if there is a checkpoint to make it from.
    start.is_finished = is_done or exported >= total_steps > start.step
    if start.checkpoint is None and not start.is_finished:
        if origin:
            start.checkpoint = Checkpoint.named_by_user(origin, "trainer.resume_from_path", verify)
        elif exported or start.obsolete:
            raise UsageError(
                f"{folder.path} holds a run, but no whole checkpoint to go on from. {NEW_FOLDER}; "
                "to set this one aside and start again, set trainer.resume_mode=disable"
            )
        else:
            warn(f"the last attempt in {folder.path} ended before its first checkpoint, so the run starts again")
            results = folder.best, folder.snapshots, folder.samples, *folder.logs
            start.obsolete = [path for path in results if path.exists()]
    return start


def prepare_folder(folder: RunFolder, start: Start, identity: Identity, config_text: str) -> None:
    if start.obsolete:
        names = some_of([str(path).removeprefix(f"{folder.path}/") for path in start.obsolete])
        aside = folder.set_aside(start.obsolete)
        for log in filter(Path.exists, folder.logs):  # their later steps are about to go
            shutil.copy(log, aside)
        warn(f"moved {names} to {aside}")
    write_json(folder.record, {"format_version": FORMAT_VERSION, "identity": identity, "origin": start.origin})
    for parent in (folder.path, folder.checkpoints, folder.snapshots):
        for leftover in filter(_OWN_LEFTOVER.fullmatch, (path.name for path in parent.glob(".*"))):
            _clear_leftover(parent / leftover)
    for log in {folder.metrics, *filter(Path.exists, folder.logs)}:
        MetricsLog(log).forget_after(start.step if start.checkpoint else -1)
    with atomic_file(folder.config) as file:
        file.write(config_text.encode())


def _refuse_foreign_files(folder: RunFolder, record: dict[str, Any]) -> None:
    """Refuses files that no run wrote, and that this run would replace."""
    foreign = [path for path in (folder.model, folder.best) if path.exists() and not (path / NOTE).exists()]
    if not record and not list_checkpoints(folder.checkpoints):
        foreign += [path for path in (*folder.logs, folder.samples, folder.snapshots) if path.exists()]
    if foreign:
        raise UsageError(f"{foreign[0]} was not written by a run, and this run would replace it. {NEW_FOLDER}")


def _clear_leftover(path: Path) -> None:
    """Removes what a kill left half done, or brings back an export that was hidden to be replaced."""
    visible = path.with_name(path.stem.removeprefix("."))
    if path.suffix == ".old" and (path / NOTE).exists() and not visible.exists():
        path.rename(visible)
    elif path.is_dir():
        remove_quietly(path)


def _has_progress(folder: RunFolder) -> bool:
    """Whether a step was taken. A job that failed before its first may be run again with any settings."""
    steps = [row["step"] for row in MetricsLog(folder.metrics).read()]
    return bool(any(steps) or list_checkpoints(folder.checkpoints) or folder.model.exists())


def _branch_from(origin: str, folder: RunFolder, identity: Identity, total_steps: int, verify: Verify) -> Start:
    """The start from a checkpoint that the user named, which may have had other settings."""
    checkpoint = Checkpoint.named_by_user(origin, "trainer.resume_from_path", verify)
    if checkpoint.step >= total_steps:
        raise UsageError(
            f"trainer.resume_from_path: {origin} is of step {checkpoint.step}, and the run ends at step {total_steps}. "
            "Raise trainer.total_training_steps; or, to start a new count, `spmd_rl export` it and set model.path"
        )
    if changes := differences(checkpoint.state["identity"], identity):
        warn("\n".join([f"going on from {checkpoint.folder} with changes:", *changes]))
    if checkpoint.folder.parent != folder.checkpoints.resolve():
        if _has_progress(folder):
            raise UsageError(f"{folder.path} holds another run than {origin}. {NEW_FOLDER}")
        return Start(checkpoint, origin)
    numbered = list_checkpoints(folder.checkpoints) + list_checkpoints(folder.snapshots)
    later = [path for path in numbered if step_of(path) > checkpoint.step]
    later += [path for path in (folder.model, folder.best) if _exported_step(path) > checkpoint.step]
    return Start(checkpoint, origin, obsolete=later)


def _exported_step(model: Path) -> int:
    return read_record(model / NOTE, f"Move {model} away to go on. {NEW_FOLDER}", step=int).get("step", 0)


def _unread(folder: Path, checksums: Checksums) -> None:
    """Verifies nothing, for a checkpoint that will not be loaded."""


def _check_unchanged(folder: RunFolder, changes: list[str], is_forced: bool) -> None:
    if changes and is_forced:
        warn("\n".join([f"going on in {folder.path} despite changes:", *changes]))
    elif changes:
        advice = f"{NEW_FOLDER}. To go on with this one regardless, set trainer.resume_mode=force"
        raise UsageError("\n".join([f"{folder.path} holds a run with other settings:", *changes, advice]))
