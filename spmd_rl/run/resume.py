"""Decides where a run starts, and readies its folder for that."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

from spmd_rl.config.schema import TrainerConfig
from spmd_rl.console import warn
from spmd_rl.errors import UsageError
from spmd_rl.run.checkpoint import FORMAT_VERSION, Checkpoint, DamagedCheckpoint, list_checkpoints, step_of
from spmd_rl.run.export import NOTE
from spmd_rl.run.folder import RunFolder
from spmd_rl.run.identity import Identity, differences
from spmd_rl.run.metrics import MetricsLog
from spmd_rl.storage import read_json, write_json

NEW_FOLDER = "For a new run, set trainer.experiment_name or trainer.default_local_dir"


@dataclass
class Start:
    checkpoint: Checkpoint | None = None
    origin: str | None = None  # the checkpoint named by trainer.resume_from_path, as it was typed
    is_finished: bool = False
    obsolete: list[Path] = field(default_factory=list)

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0


def find_start(folder: RunFolder, trainer: TrainerConfig, identity: Identity, total_steps: int) -> Start:
    """Changes nothing on disk."""
    record = read_json(folder.record) or {}
    if trainer.resume_mode == "disable" or not (_has_progress(folder) or trainer.resume_from_path):
        return Start(obsolete=folder.contents() if _has_progress(folder) else [])
    origin = trainer.resume_from_path
    if origin and (origin != record.get("origin") or not _has_progress(folder)):
        return _branch_from(origin, folder, identity)
    # From here on this is the same command again, so the folder's own checkpoints come before `origin`.
    start = _newest_whole(folder)
    start.origin = record.get("origin")
    stored = record.get("identity") or (start.checkpoint.state["identity"] if start.checkpoint else identity)
    _check_unchanged(folder, differences(stored, identity), is_forced=trainer.resume_mode == "force")
    exported = (read_json(folder.model / NOTE) or {}).get("step", 0)
    start.is_finished = exported >= total_steps
    if start.checkpoint is None and not start.is_finished:
        if origin:
            start.checkpoint = Checkpoint.named_by_user(origin, "trainer.resume_from_path")
        elif exported or start.obsolete:
            raise UsageError(
                f"{folder.path} holds a run, but no whole checkpoint to go on from. {NEW_FOLDER}; "
                "to set this one aside and start again, set trainer.resume_mode=disable"
            )
    return start


def prepare_folder(folder: RunFolder, start: Start, identity: Identity) -> None:
    if start.obsolete:
        names = ", ".join(str(path.relative_to(folder.path)) for path in start.obsolete)
        warn(f"moved {names} to {folder.set_aside(start.obsolete)}")
    for parent in (folder.path, folder.checkpoints, folder.snapshots):
        for leftover in (*parent.glob(".*.tmp"), *parent.glob(".*.old")):
            _clear_leftover(leftover)
    folder.stop_file.unlink(missing_ok=True)
    MetricsLog(folder.metrics).forget_after(start.step if start.checkpoint else -1)
    write_json(folder.record, {"format_version": FORMAT_VERSION, "identity": identity, "origin": start.origin})


def _clear_leftover(path: Path) -> None:
    """A kill between the two renames that replace an export leaves the old one hidden."""
    visible = path.with_name(path.stem.removeprefix("."))
    if path.suffix == ".old" and (path / NOTE).exists() and not visible.exists():
        path.rename(visible)
    elif path.is_dir():
        shutil.rmtree(path)


def _has_progress(folder: RunFolder) -> bool:
    """A job that failed before its first step may be rerun with any settings."""
    steps = [row["step"] for row in MetricsLog(folder.metrics).read()]
    return bool(any(steps) or list_checkpoints(folder.checkpoints) or folder.model.exists())


def _newest_whole(folder: RunFolder) -> Start:
    start = Start()
    for path in reversed(list_checkpoints(folder.checkpoints)):
        try:
            start.checkpoint = Checkpoint.open(path)
            break
        except DamagedCheckpoint as damage:
            warn(f"{path} is damaged ({damage}); falling back to the checkpoint before it")
            start.obsolete.append(path)
    return start


def _branch_from(origin: str, folder: RunFolder, identity: Identity) -> Start:
    """Naming a checkpoint is consent to go on from it with other settings."""
    checkpoint = Checkpoint.named_by_user(origin, "trainer.resume_from_path")
    if changes := differences(checkpoint.state["identity"], identity):
        warn("\n".join([f"going on from {checkpoint.folder} with changes:", *changes]))
    if checkpoint.folder.parent != folder.checkpoints.resolve():
        if _has_progress(folder):
            raise UsageError(f"{folder.path} holds another run than {origin}. {NEW_FOLDER}")
        return Start(checkpoint, origin)
    later = [path for path in list_checkpoints(folder.checkpoints) if step_of(path) > checkpoint.step]
    return Start(checkpoint, origin, obsolete=later + [folder.model] * folder.model.exists())


def _check_unchanged(folder: RunFolder, changes: list[str], is_forced: bool) -> None:
    if changes and is_forced:
        warn("\n".join([f"going on in {folder.path} despite changes:", *changes]))
    elif changes:
        advice = f"{NEW_FOLDER}. To go on with this one regardless, set trainer.resume_mode=force"
        raise UsageError("\n".join([f"{folder.path} holds a run with other settings:", *changes, advice]))
