"""Copies metrics to TensorBoard and Weights & Biases, each from a thread of its own, so that neither can end a run."""

import json
import os
import queue
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from spmd_rl.console import warn
from spmd_rl.run.folder import RunFolder
from spmd_rl.storage import write_json

Row = tuple[int, dict[str, float]]
Logger = Callable[[Iterable[Row], dict[str, Any], RunFolder, int], None]
_STEP = "training/global_step"
_CLOSING_SECONDS = 20


def _to_tensorboard(rows: Iterable[Row], config: dict[str, Any], folder: RunFolder, first_step: int) -> None:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(os.environ.get("TENSORBOARD_DIR") or folder.tensorboard, purge_step=first_step) as writer:
        for step, metrics in rows:
            for name, value in metrics.items():
                writer.add_scalar(name, value, step)
            writer.flush()


def _to_wandb(rows: Iterable[Row], config: dict[str, Any], folder: RunFolder, first_step: int) -> None:
    import wandb

    run = wandb.init(
        id=_wandb_id(folder),
        resume="allow",
        dir=folder.path,
        project=config["trainer"]["project_name"],
        name=config["trainer"]["experiment_name"],
        config=config,
        settings=wandb.Settings(console="off", quiet=True),
    )
    run.define_metric("*", step_metric=_STEP)  # its own count never goes back, and a resumed run's may
    for step, metrics in rows:
        run.log({_STEP: step, **metrics})
    run.finish()
    wandb.teardown()


def _wandb_id(folder: RunFolder) -> str:
    if folder.wandb_id.exists():
        with suppress(ValueError, RecursionError):
            if isinstance(stored := json.loads(folder.wandb_id.read_bytes()), str) and stored:
                return stored
        warn(f"{folder.wandb_id} is damaged, so Weights & Biases gets a new run")
    run_id = os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12]
    write_json(folder.wandb_id, run_id)
    return run_id


_LOGGERS: dict[str, Logger] = {"tensorboard": _to_tensorboard, "wandb": _to_wandb}


def installed_loggers(names: list[str]) -> list[str]:
    wanted = [name for name in _LOGGERS if name in names]
    for name in wanted:
        if not find_spec(name):
            warn(f"trainer.logger: nothing will go to {name} until you `pip install {name}`")
    return list(filter(find_spec, wanted))


class Loggers:
    def __init__(self, names: list[str], config: dict[str, Any], folder: RunFolder, first_step: int) -> None:
        """`first_step` is the first that this job may log."""
        self._queues: dict[str, queue.SimpleQueue[Row | None]] = {name: queue.SimpleQueue() for name in names}
        self._arguments = config, folder, first_step
        self._threads = [threading.Thread(target=self._serve, args=[name], name=name, daemon=True) for name in names]
        for thread in self._threads:
            thread.start()

    def log(self, step: int, metrics: dict[str, float]) -> None:
        for rows in list(self._queues.values()):
            rows.put((step, metrics))

    def close(self) -> None:
        for rows in list(self._queues.values()):
            rows.put(None)
        deadline = time.monotonic() + _CLOSING_SECONDS
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
            if thread.is_alive():
                warn(f"{thread.name} did not finish within {_CLOSING_SECONDS} s, and may lack the last steps")

    def _serve(self, name: str) -> None:
        try:
            _LOGGERS[name](iter(self._queues[name].get, None), *self._arguments)
        except (Exception, SystemExit) as error:
            del self._queues[name]
            warn(f"logging to {name} failed, and the run goes on without it: {type(error).__name__}: {error}")
