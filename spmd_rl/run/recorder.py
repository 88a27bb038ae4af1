"""What happens between training steps: samples, snapshots, validation, metrics and checkpoints."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from spmd_rl.console import say, warn
from spmd_rl.engine.updater import Updater
from spmd_rl.jobs.run_plan import RunPlan
from spmd_rl.rollout.collector import Rollout
from spmd_rl.run.checkpoint import Checkpoint
from spmd_rl.run.export import NOTE, export_model, save_metadata
from spmd_rl.run.loggers import Loggers
from spmd_rl.run.metrics import MetricsLog
from spmd_rl.run.resume import Start
from spmd_rl.run.samples import write_samples
from spmd_rl.run.saver import CheckpointSaver
from spmd_rl.runtime.status import status
from spmd_rl.storage import read_json

_DEFAULT_SAVE_SECONDS = 1800
_GROUPS_IN_RUN_FOLDER = 2
Validation = Callable[[int], tuple[dict[str, float], float]]  # from a step to metrics, and a merit for `save_best`


class DataPosition(Protocol):
    draws: int

    def carried(self) -> list[dict[str, Any]]: ...

    def restore(self, checkpoint: Checkpoint) -> None: ...


class Recorder:
    """Knows how far the run has got: `step` updates are done."""

    def __init__(
        self, plan: RunPlan, updater: Updater | None, collector: DataPosition, validate: Validation, start: Start
    ) -> None:
        self._plan, self._updater, self._ranks, self._trainer = plan, updater, plan.ranks, plan.config.trainer
        self._collector, self._run_validation, self._log = collector, validate, MetricsLog(plan.folder.metrics)
        keep = self._trainer.max_actor_ckpt_to_keep
        self._saver = CheckpointSaver(plan.folder.checkpoints, keep, plan.ranks, self._save_metadata)
        self.step = start.step
        if start.checkpoint:
            self._restore(start.checkpoint)
        self._saved_step, self._saved_at = self.step, time.monotonic()
        names = plan.loggers if plan.ranks.rank == 0 else []
        self.loggers = Loggers(names, plan.config, plan.folder, first_step=self.step + bool(start.checkpoint))

    def begin(self) -> None:
        """Validates before training, or where a stop cut the last step's validation short."""
        rows = self._ranks.on_first(lambda: self._log.read()[-1:])
        if self._is_validation_due() and not any(name.startswith("val") for row in rows for name in row):
            metrics = self._validate()
            self._ranks.on_first(lambda: self._log.amend(self.step, metrics))
            self.loggers.log(self.step, metrics)
        status.take_timings()

    def end_step(self, metrics: dict[str, float]) -> None:
        self.step += 1
        if _is_multiple(self.step, self._trainer.snapshot_freq):
            self._export(self._plan.folder.snapshots / f"step_{self.step}")
        try:
            if self._is_validation_due():
                metrics = metrics | self._validate()
            if self._is_save_due():
                self._stage_checkpoint()
        finally:  # the step is done, even if a stop ends its validation
            if self._ranks.rank == 0:
                self._log.append(self.step, metrics := status.take_timings() | metrics)
                self.loggers.log(self.step, metrics)
        self._ranks.barrier()
        self._saver.write_staged()

    def finish(self) -> None:
        with status.phase("save_checkpoint"):
            self._saver.wait()
        self._export(self._plan.folder.model)
        say(f"finished after step {self.step}; the model is in {self._plan.folder.model}")

    def save_now(self) -> None:
        if self.step > self._saved_step:
            self._stage_checkpoint()
            self._saver.write_staged()
        with status.phase("save_checkpoint"):
            self._saver.wait()

    def _restore(self, checkpoint: Checkpoint) -> None:
        tensors = self._updater.tensor_state() if self._updater else {}
        if "critic" not in checkpoint.state and tensors.pop("critic", None):
            warn("the checkpoint has no critic, so a new one starts")
        with status.phase("load_checkpoint"):
            checkpoint.load_into(tensors, self._ranks.control)
        if self._updater:
            self._updater.restore_counters(checkpoint.state)
        self._collector.restore(checkpoint)

    def _is_validation_due(self) -> bool:
        if self.step == 0:
            return bool(self._plan.val_prompts and self._trainer.val_before_train)
        is_last = self.step >= self._plan.total_steps
        return bool(self._plan.val_prompts) and (is_last or _is_multiple(self.step, self._trainer.test_freq))

    def _is_save_due(self) -> bool:
        every, is_last = self._trainer.save_freq, self.step == self._plan.total_steps
        if every is None:
            return is_last or self._ranks.on_first(lambda: time.monotonic() - self._saved_at > _DEFAULT_SAVE_SECONDS)
        return every > 0 and (is_last or _is_multiple(self.step, every))

    def _validate(self) -> dict[str, float]:
        (metrics, merit), best = self._run_validation(self.step), self._plan.folder.best
        if self._trainer.save_best:
            assert self._plan.val_prompts
            rows, so_far = (
                self._plan.val_prompts.table.fingerprint(),
                self._ranks.on_first(lambda: read_json(best / NOTE)),
            )
            if not so_far or so_far["validation_rows"] != rows or merit > so_far["merit"]:
                self._export(best, merit=merit, validation_rows=rows)
        return metrics

    def _stage_checkpoint(self) -> None:
        tensors, counters = (self._updater.tensor_state(), self._updater.counters()) if self._updater else ({}, {})
        state = {"step": self.step, "draws": self._collector.draws, **counters, "identity": self._plan.identity}
        with status.phase("save_checkpoint"):
            self._saver.stage(tensors, state, self._collector.carried())
        self._saved_step, self._saved_at = self.step, time.monotonic()

    def _save_metadata(self, folder: Path) -> None:
        assert self._updater  # rank 0 always trains
        save_metadata(folder, self._plan.source, self._updater.policy.model, self._updater.policy.dtype)

    def _export(self, folder: Path, **note: Any) -> None:
        if not self._updater:
            return
        policy, source, note = self._updater.policy, self._plan.source, {"step": self.step, **note}
        with status.phase("export"):
            adapters, ranks = policy.adapters(), policy.trainers.everyone
            export_model(folder, policy.named_weights(), adapters, source, policy.model, policy.dtype, note, ranks)

    def write_samples(self, rollout: Rollout) -> None:
        name, decode = f"{self.step + 1}.jsonl", self._plan.source.decode
        with status.phase("write_samples"):
            first = [group for group in rollout.groups if group.draw in rollout.draws[:_GROUPS_IN_RUN_FOLDER]]
            write_samples(self._plan.folder.samples / name, first, decode, self._ranks)
            if folder := self._trainer.rollout_data_dir:
                write_samples(Path(folder).expanduser() / name, rollout.groups, decode, self._ranks)


def _is_multiple(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
