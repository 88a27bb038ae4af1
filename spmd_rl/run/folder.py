"""The layout of a run folder."""

import itertools
from dataclasses import dataclass
from pathlib import Path

from spmd_rl.config.schema import TrainerConfig


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def of(cls, trainer: TrainerConfig) -> "RunFolder":
        default = Path("checkpoints", trainer.project_name, trainer.experiment_name)
        return cls(Path(trainer.default_local_dir or default).expanduser())

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def record(self) -> Path:
        """Which job the folder belongs to."""
        return self.path / "run.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def best(self) -> Path:
        return self.path / "best"

    @property
    def snapshots(self) -> Path:
        return self.path / "snapshots"

    @property
    def samples(self) -> Path:
        return self.path / "samples"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def wandb_id(self) -> Path:
        """Makes the jobs of one run continue one run in Weights & Biases."""
        return self.path / "wandb_id.json"

    def trace(self, step: int, rank: int) -> Path:
        return self.path / "traces" / f"step_{step}_rank_{rank}.json.gz"

    @property
    def stop_file(self) -> Path:
        return self.path / "STOP"

    def contents(self) -> list[Path]:
        """The record comes last, so that a half-moved run is still known for what it is."""
        results = self.checkpoints, self.model, self.best, self.snapshots, self.samples, self.metrics
        return [path for path in (*results, self.tensorboard, self.wandb_id, self.config, self.record) if path.exists()]

    def set_aside(self, paths: list[Path]) -> Path:
        """Moves them into a new folder inside this one. Nothing of a user's is ever deleted."""
        aside = next(p for n in itertools.count(1) if not (p := self.path / f"set_aside_{n}").exists())
        for path in paths:
            target = aside / path.relative_to(self.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            path.rename(target)
        return aside
