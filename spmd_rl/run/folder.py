"""The layout of a run folder."""

import itertools
from pathlib import Path

from spmd_rl.config.schema import TrainerConfig
from spmd_rl.errors import UsageError
from spmd_rl.storage import require_writable

NEW_FOLDER = "For a new run, set trainer.experiment_name or trainer.default_local_dir"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.record = path / "run.json"  # says which job the folder belongs to
        self.metrics = path / "metrics.jsonl"
        self.checkpoints = path / "checkpoints"
        self.model = path / "model"
        self.best = path / "best"
        self.snapshots = path / "snapshots"
        self.samples = path / "samples"
        self.tensorboard = path / "tensorboard"
        self.wandb_id = path / "wandb_id.json"  # makes the jobs of one run continue one run in Weights & Biases
        self.stop_file = path / "STOP"

    @classmethod
    def of(cls, trainer: TrainerConfig) -> "RunFolder":
        default = Path("checkpoints", trainer.project_name, trainer.experiment_name)
        return cls(Path(trainer.default_local_dir or default).expanduser())

    def trace(self, step: int, rank: int) -> Path:
        return self.path / "traces" / f"step_{step}_rank_{rank}.json.gz"

    def contents(self) -> list[Path]:
        """What a run has written. The record comes last, so that a half-moved run is still known for what it is."""
        results = self.checkpoints, self.model, self.best, self.snapshots, self.samples, self.metrics
        return [path for path in (*results, self.tensorboard, self.wandb_id, self.config, self.record) if path.exists()]

    def set_aside(self, paths: list[Path]) -> Path:
        """Moves the paths into a new folder inside this one, and returns that. Nothing of a user's is ever deleted."""
        aside = next(p for n in itertools.count(1) if not (p := self.path / f"set_aside_{n}").exists())
        for path in paths:
            target = aside / path.relative_to(self.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            path.rename(target)
        return aside


def check_folders(trainer: TrainerConfig, models: dict[str, Path]) -> None:
    """Refuses folders that a run could not write, and models (by key) that it would write over."""
    folder = RunFolder.of(trainer)
    require_writable(folder.path, "trainer.default_local_dir")
    for name in ("rollout_data_dir", "validation_data_dir"):
        if path := getattr(trainer, name):
            require_writable(Path(path).expanduser(), f"trainer.{name}")
    for key, model in models.items():
        if any(model.resolve().is_relative_to(path.resolve()) for path in folder.contents()):
            raise UsageError(f"{key} lies where this run writes, in {folder.path}. {NEW_FOLDER}")
