"""The loop around the training steps, and what happens between them: snapshots, validation, metrics, checkpoints."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from spmd_rl.config.schema import TrainerConfig
from spmd_rl.console import say, warn
from spmd_rl.errors import NothingToLearn, Stopped, UsageError
from spmd_rl.run.checkpoint import Checkpoint
from spmd_rl.run.folder import RunFolder, read_record
from spmd_rl.run.health import Health
from spmd_rl.run.loggers import Loggers
from spmd_rl.run.metrics import MetricsLog
from spmd_rl.run.progress import headline, progress
from spmd_rl.run.snapshots import NOTE
from spmd_rl.run.state import RunState

_DEFAULT_SAVE_SECONDS = 1800


class Validation(NamedTuple):
    run: Callable[[int], tuple[dict[str, float], float | None]]  # from a step to metrics, and any merit
    rows: str  # the fingerprint of the validation rows: merits on different rows cannot be compared


@dataclass
class Recorder:
    """Runs the steps, and keeps what they leave. `step` is the number of steps that are done."""

    config: TrainerConfig
    total_steps: int
    state: RunState
    validation: Validation | None
    loggers: Loggers
    health: Health | None  # only rank 0 of `train` has one

    def __post_init__(self) -> None:
        self._ranks = self.state.topology.world
        self._folder = RunFolder.of(self.config)
        self._log = MetricsLog(self._folder.metrics)
        self.step = self._saved_step = 0
        self._saved_at = time.monotonic()
        self._is_exported = False

    def fit(self, take_step: Callable[[int], dict[str, float]], start: Checkpoint | None) -> None:
        """Takes the steps that are left, then exports the model. After a stop it saves, and raises."""
        status = self._ranks.status
        with closing(self.loggers), closing(self.state.saver):
            if start:
                self.step = self._saved_step = start.step
            status.can_stop_cleanly = True
            status.stop_file = self._folder.stop_file
            status.enter("step")
            try:
                self._begin()
                self._take_steps(take_step)
            except (Stopped, NothingToLearn) as reason:
                self._save_now()
                saved = ", which is saved" if self.step else ""
                advice = "; run the same command to go on" if isinstance(reason, Stopped) else ""
                say(f"stopped after step {self.step}{saved}{advice}")
                raise
            self._export_once()
            self._ranks.on_first(lambda: self._folder.validation_due.unlink(missing_ok=True))
            say(f"finished after step {self.step}; the model is in {self._folder.model}")

    def _begin(self) -> None:
        """Validates before training, or where a stop cut the last step's validation short."""
        rows = self._ranks.on_first(lambda: self._log.read()[-1:])
        if self._is_validation_due() and not any(name.startswith("val") for row in rows for name in row):
            self.loggers.log(self.step, self._validate_logged_step())
        self._ranks.status.take_timings()

    def _take_steps(self, take_step: Callable[[int], dict[str, float]]) -> None:
        ranks = self._ranks
        is_shown = ranks.rank == 0 and "console" in self.config.logger
        compares = bool(self.health and self.health.course.compares)
        with progress("step", self.step, self.total_steps, is_shown) as show:
            for step in range(self.step + 1, self.total_steps + 1):
                trace = self._folder.trace(step, ranks.rank)
                with _traced(trace) if step in self.config.profile_steps else nullcontext():
                    metrics = take_step(step)
                    self._end_step(metrics)
                show(step, headline(metrics, ranks.size, compares))

    def _end_step(self, metrics: dict[str, float]) -> None:
        self._folder.require_present()
        self.step += 1
        if _is_multiple(self.step, self.config.snapshot_freq):
            self.state.export(self._folder.snapshots / f"step_{self.step}", step=self.step)
        if is_saved := self._is_save_due():
            self._stage_checkpoint()
        if self._is_validation_due() and (is_saved or self.step == self.total_steps):
            self._save_then_validate(metrics)
            return
        try:
            if self._is_validation_due():
                metrics = metrics | self._validate()
        finally:  # the step is done, even if a stop ends its validation
            self.loggers.log(self.step, self._append(metrics))
        self._write_checkpoint()

    def _save_then_validate(self, metrics: dict[str, float]) -> None:
        """Writes the step's line and weights first, so that nothing in its validation can lose them."""
        metrics = self._append(metrics)
        try:
            self._write_checkpoint()
            metrics |= self._validate_logged_step()
        finally:
            self.loggers.log(self.step, metrics)

    def _append(self, metrics: dict[str, float]) -> dict[str, float]:
        """Writes the step's line, and returns it with its timings."""
        metrics = self._ranks.status.take_timings() | metrics
        if self._ranks.rank == 0:
            self._log.append(self.step, metrics)
        if self.health:
            self.health.observe(self.step, metrics)
        return metrics

    def _validate_logged_step(self) -> dict[str, float]:
        """Validates, and adds the result to the step's line. After the last step it exports the model first."""
        if self.step >= self.total_steps:
            self._ranks.on_first(self._folder.validation_due.touch)
            self._export_once()
        self._ranks.status.take_timings()
        metrics = self._validate()
        metrics |= self._ranks.status.take_timings() if self.step else {}
        self._ranks.on_first(lambda: self._log.amend(self.step, metrics))
        if self.health:
            self.health.observe(self.step, metrics)
        return metrics

    def _export_once(self) -> None:
        if self._is_exported:
            return
        with self._ranks.status.phase("save_checkpoint"):
            self.state.saver.wait()
        self._folder.require_present()
        self.state.export(self._folder.model, step=self.step)
        self._is_exported = True

    def _write_checkpoint(self) -> None:
        self._ranks.barrier()  # the manifest must list every rank's open groups
        self.state.saver.write_staged()

    def _save_now(self) -> None:
        if self.step > self._saved_step:
            self._stage_checkpoint()
            self._write_checkpoint()
        with self._ranks.status.phase("save_checkpoint"):
            self.state.saver.wait()

    def _is_validation_due(self) -> bool:
        if self.validation is None or self.step == 0:
            return self.validation is not None and self.config.val_before_train
        return self.step >= self.total_steps or _is_multiple(self.step, self.config.test_freq)

    def _is_save_due(self) -> bool:
        is_last = self.step == self.total_steps
        if (every := self.config.save_freq) is None:
            return is_last or self._ranks.on_first(lambda: time.monotonic() - self._saved_at > _DEFAULT_SAVE_SECONDS)
        return every > 0 and (is_last or _is_multiple(self.step, every))

    def _validate(self) -> dict[str, float]:
        assert self.validation
        metrics, merit = self.validation.run(self.step)
        if self.config.save_best:
            self._keep_if_best(merit, self.validation.rows)
        return metrics

    def _keep_if_best(self, merit: float | None, rows: str) -> None:
        if merit is None or not math.isfinite(merit):
            warn(f"trainer.save_best passes over step {self.step}, since its validation did not score every sample")
            return
        if merit > self._ranks.on_first(lambda: _merit_to_beat(self._folder, rows)):
            self.state.export(self._folder.best, step=self.step, merit=merit, validation_rows=rows)

    def _stage_checkpoint(self) -> None:
        self.state.stage(self.step)
        self._saved_step = self.step
        self._saved_at = time.monotonic()


def _merit_to_beat(folder: RunFolder, rows: str) -> float:
    """That of the best model so far. One that cannot be compared may still be the better, so it is set aside."""
    if not folder.best.exists():
        return -math.inf
    reason = f"{folder.best / NOTE} is damaged"
    with suppress(UsageError):
        note = read_record(folder.best / NOTE, "", merit=float | int, validation_rows=str)
        if note and note["validation_rows"] != rows:
            reason = "the validation rows have changed, or how they are scored"
        elif note and math.isfinite(note["merit"]):
            return note["merit"]
    warn(f"trainer.save_best starts anew, since {reason}: moved best to {folder.set_aside([folder.best])}")
    return -math.inf


@contextmanager
def _traced(path: Path) -> Iterator[None]:
    """Writes a torch profiler trace of the block, which Perfetto opens."""
    with torch.profiler.profile() as profiler:
        yield
    path.parent.mkdir(exist_ok=True)
    profiler.export_chrome_trace(str(path))


def _is_multiple(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
