"""The layout of a run folder."""

import itertools
import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from spmd_rl.config.schema import TrainerConfig
from spmd_rl.errors import RunError, UsageError
from spmd_rl.storage import require_writable

NEW_FOLDER = "For a new run, set trainer.experiment_name or trainer.default_local_dir"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.record = path / "run.json"  # says which job the folder belongs to
        self.metrics = path / "metrics.jsonl"
        self.pass_rates = path / "pass_rates.jsonl"
        self.warnings = path / "warnings.jsonl"
        self.logs = self.metrics, self.pass_rates, self.warnings  # each of their lines belongs to a step
        self.checkpoints = path / "checkpoints"
        self.model = path / "model"
        self.best = path / "best"
        self.snapshots = path / "snapshots"
        self.samples = path / "samples"
        self.tensorboard = path / "tensorboard"
        self.wandb_id = path / "wandb_id.json"  # makes the jobs of one run continue one run in Weights & Biases
        self.mlflow_id = path / "mlflow_id.json"
        self.traces = path / "traces"
        self.stop_file = path / "STOP"
        self.validation_due = path / ".validation_due"  # exists from the final export until the last validation ends

    @classmethod
    def of(cls, trainer: TrainerConfig) -> "RunFolder":
        default = Path("checkpoints", trainer.project_name, trainer.experiment_name)
        return cls(Path(trainer.default_local_dir or default).expanduser())

    def trace(self, step: int, rank: int) -> Path:
        return self.traces / f"step_{step}_rank_{rank}.json.gz"

    def outputs(self) -> list[Path]:
        """What a run may write. The record comes last, so that a half-moved run is still known for what it is."""
        results = self.checkpoints, self.model, self.best, self.snapshots, self.samples, *self.logs
        loggers = self.tensorboard, self.wandb_id, self.mlflow_id
        return [*results, self.traces, *loggers, self.validation_due, self.config, self.record]

    def contents(self) -> list[Path]:
        return [path for path in self.outputs() if path.exists()]

    def set_aside(self, paths: list[Path]) -> Path:
        """Moves the paths into a new folder inside this one, and returns that. Nothing of a user's is ever deleted."""
        aside = next(p for n in itertools.count(1) if not (p := self.path / f"set_aside_{n}").exists())
        places = self._places(paths)
        for path in paths:
            target = aside / places[path.parent] / path.name
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, target)
        return aside

    def loss(self) -> RunError | None:
        """The error to report if the folder is gone. A later write may have made it again, but not its record."""
        if self.record.exists():
            return None
        return RunError(f"the run folder {self.path} was deleted or moved during the run: {self.record.name} is gone")

    def require_present(self) -> None:
        if loss := self.loss():
            raise loss

    @contextmanager
    def explaining_loss(self) -> Iterator[None]:
        """Reports the folder's loss in place of whichever error that led to."""
        try:
            yield
        except Exception as error:
            if loss := self.loss():
                raise loss from error
            raise

    def _places(self, paths: list[Path]) -> dict[Path, Path]:
        """Where each of the paths' folders goes when it is set aside. One from outside this folder keeps its name."""
        places: dict[Path, Path] = {}
        parents = list(dict.fromkeys(path.parent for path in paths))
        for parent in parents:
            if parent.resolve().is_relative_to(self.path.resolve()):
                places[parent] = parent.resolve().relative_to(self.path.resolve())
                continue
            names = (Path(f"{parent.name}_{n}" if n > 1 else parent.name) for n in itertools.count(1))
            places[parent] = next(n for n in names if n not in places.values() and not (self.path / n).exists())
        return places


def read_record(path: Path, advice: str, **kinds: Any) -> dict[str, Any]:
    """The JSON object in a job's file, which is empty if the file is missing. `kinds` are the types of its fields."""
    if not path.exists():
        return {}
    with suppress(OSError, ValueError, RecursionError):
        record = json.loads(path.read_bytes())
        if isinstance(record, dict) and all(isinstance(record.get(name), kind) for name, kind in kinds.items()):
            return record
    raise UsageError(f"{path} is damaged, or was not written by a run. {advice}")


def sample_files(trainer: TrainerConfig, after_step: int) -> list[Path]:
    """The files of samples that lie where the run would write those of later steps."""
    folders = filter(None, map(resolved, (trainer.rollout_data_dir, trainer.validation_data_dir)))
    files = [path for folder in folders for path in sorted(folder.glob("*.jsonl"))]
    return [path for path in files if re.fullmatch("[0-9]+", path.stem) and int(path.stem) > after_step]


def check_folders(trainer: TrainerConfig, models: dict[str, Path]) -> None:
    """Refuses folders that a run could not write or would replace, and models (by key) that it would write over."""
    folder = RunFolder.of(trainer)
    require_writable(folder.path, "trainer.default_local_dir")
    dumps = {name: resolved(getattr(trainer, name)) for name in ("rollout_data_dir", "validation_data_dir")}
    validation = dumps["validation_data_dir"]
    if validation and validation in (folder.samples.resolve(), dumps["rollout_data_dir"]):  # all get {step}.jsonl
        raise UsageError(f"trainer.validation_data_dir: {validation} gets the training samples. Choose another folder")
    reserved = [path for path in (*folder.outputs(), folder.stop_file) if path != folder.samples]
    for name, path in dumps.items():
        if path:
            require_writable(path, f"trainer.{name}")
            if taken := [own for own in reserved if path.is_relative_to(own.resolve())]:
                raise UsageError(f"trainer.{name}: the run itself writes {taken[0]}. Choose another folder")
    for key, model in models.items():
        if any(model.resolve().is_relative_to(path.resolve()) for path in folder.contents()):
            raise UsageError(f"{key} lies where this run writes, in {folder.path}. {NEW_FOLDER}")


def resolved(path: str | None) -> Path | None:
    """The folder that a key names, if it is set, however that is spelled."""
    return Path(path).expanduser().resolve() if path else None
