"""A checkpoint on disk: torch's distributed checkpoint, and a manifest that vouches for its files."""

import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from spmd_rl.console import warn
from spmd_rl.errors import RunError, UsageError
from spmd_rl.run.folder import RunFolder
from spmd_rl.run.manifest import DamagedCheckpoint, Verify, read_manifest, verify_alone

METADATA_FOLDER = "huggingface"

_FROZEN_TOWER = "actor.freeze_vision_tower"


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that is whole. `state` holds all but tensors: step, draws, counters and the job's identity."""

    folder: Path
    state: dict[str, Any]
    format_version: int

    @classmethod
    def open(cls, folder: Path, verify: Verify = verify_alone) -> "Checkpoint":
        """Raises DamagedCheckpoint, with the file's name, unless all files are as they were written."""
        manifest = read_manifest(folder)
        verify(folder, manifest.get("checksums", {}))
        return cls(folder, manifest["state"], manifest["format_version"])

    @classmethod
    def named_by_user(cls, path: str, key: str, verify: Verify = verify_alone) -> "Checkpoint":
        """Opens a checkpoint's folder, or the newest checkpoint of a run folder."""
        folder = Path(path).expanduser()
        if not folder.is_dir():
            raise UsageError(f"{key}: {path} is not a folder")
        run = RunFolder(folder)
        found = list_checkpoints(folder) + list_checkpoints(run.checkpoints)
        if not found and run.record.exists():
            model = f". Its final model is in {run.model}" if run.model.exists() else ""
            raise UsageError(f"{key}: the run in {path} has saved no checkpoint (trainer.save_freq){model}")
        *older, newest = (each.resolve() for each in found or [folder])
        try:
            return (cls.newest_whole([*older, newest], verify)[0] if older else None) or cls.open(newest, verify)
        except DamagedCheckpoint as damage:
            raise UsageError(f"{key}: {newest} is no whole checkpoint: {damage}") from None

    @classmethod
    def newest_whole(cls, folders: list[Path], verify: Verify) -> tuple["Checkpoint | None", list[Path]]:
        """The newest whole checkpoint, and the damaged ones that are newer."""
        damaged: list[Path] = []
        for folder in reversed(folders):
            try:
                return cls.open(folder, verify), damaged
            except DamagedCheckpoint as damage:
                warn(f"{folder} is damaged ({damage}); falling back to the checkpoint before it")
                damaged.append(folder)
        return None, damaged

    @property
    def step(self) -> int:
        return self.state["step"]

    def check_optimizers(self, identity: dict[str, Any], has_tower: bool) -> None:
        """Refuses to go on with another optimizer, or with more weights to train: it holds no moments for them."""
        advice = "`spmd_rl export` the checkpoint, and start a new run from that model"
        if has_tower and self.state["identity"].get(_FROZEN_TOWER) and not identity[_FROZEN_TOWER]:
            raise UsageError(f"{self.folder} was trained with {_FROZEN_TOWER}=true. To train the tower, {advice}")
        has_critics = "critic" in self.state and identity["algorithm.adv_estimator"] == "gae"
        for key in ("actor.optim.optimizer", "critic.optim.optimizer")[: 1 + has_critics]:
            if (stored := self.state["identity"].get(key, "adamw")) != identity[key]:
                raise UsageError(
                    f"{self.folder} holds the moments of {key}={stored}, which {identity[key]} cannot use. "
                    f"To change the optimizer, {advice}"
                )

    def check_fits(self, models: dict[str, dict[str, torch.Tensor]]) -> None:
        """Refuses a model whose stored tensors have other names or shapes. `models` is keyed by the names' prefix."""
        try:
            entries: Any = dcp.FileSystemReader(self.folder).read_metadata().state_dict_metadata
        except Exception as error:  # a damaged pickle may raise anything
            raise self._unloadable(error) from error
        for prefix, tensors in models.items():
            stored = {(name, entry.size) for name, entry in entries.items() if name.startswith(prefix)}
            wanted = {(prefix + name, tensor.shape) for name, tensor in tensors.items()}
            # A model that is not stored at all starts anew.
            if stored and (odd := sorted(name.removeprefix("model.") for name, _ in stored ^ wanted)):
                raise UsageError(f"{self.folder} holds another architecture than this run's: {odd[0]} differs")

    @torch.no_grad()
    def load_into(self, tensors: dict[str, Any], group: dist.ProcessGroup | None) -> None:
        """Fills the given tensors, however they are sharded. Without a group this process reads alone."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            try:
                dcp.load(tensors, checkpoint_id=self.folder, process_group=group, no_dist=group is None)
            except dcp.CheckpointException as error:  # such as damage in format 1, which has no checksums
                cause, _ = error.failures[min(error.failures)]
                raise self._unloadable(cause) from error

    def _unloadable(self, cause: BaseException) -> RunError:
        advice = "If it is damaged, move it away, and the checkpoint before it is used"
        return RunError(f"cannot load {self.folder}: {type(cause).__name__}: {cause}\n{advice}")


def list_checkpoints(parent: Path) -> list[Path]:
    """The checkpoints' folders, oldest first. One that is still being written has another name."""
    return sorted((path for path in parent.glob("step_*") if re.fullmatch(r"step_\d+", path.name)), key=step_of)


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step_"))
