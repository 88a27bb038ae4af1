"""Watches a run's metrics, and gives each warning of `symptoms.py` once, however often the run is resumed."""

from typing import Any

from spmd_rl.config.schema import Config
from spmd_rl.console import warn
from spmd_rl.run.folder import RunFolder
from spmd_rl.run.metrics import MetricsLog
from spmd_rl.run.symptoms import CHECKS, Course


class Health:
    def __init__(self, config: Config, folder: RunFolder) -> None:
        """It goes on from the folder's logs, so that a resumed run warns at the same steps as an unbroken one."""
        self.course = Course(config)
        for row in MetricsLog(folder.metrics).read():
            self.course.add(row["step"], row)
        self._log = MetricsLog(folder.warnings)
        self._given = {warning["name"] for warning in self._log.read()}

    def observe(self, step: int, metrics: dict[str, Any]) -> None:
        """Takes a step's metrics, or later those of its validation."""
        self.course.add(step, metrics)
        for name, check in CHECKS.items():
            if name not in self._given and self.course.steps and (symptom := check(self.course)):
                self._given.add(name)
                self._log.append(step, {"name": name, **symptom._asdict()})
                warn(f"{symptom.title} (step {step})\n  {symptom.evidence}\n  Try: {symptom.advice}")
