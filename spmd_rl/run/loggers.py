"""Copies metrics and samples to TensorBoard, W&B and MLflow, each from a thread of its own, so none can end a run."""

import json
import os
import queue
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from spmd_rl.console import warn
from spmd_rl.run.folder import RunFolder
from spmd_rl.run.sample_table import COLUMNS, Table, as_markdown, as_text, sample_table
from spmd_rl.storage import write_json

Row = tuple[int, dict[str, float]]
Entry = tuple[int, dict[str, float], Table]
Logger = Callable[[Iterable[Entry], dict[str, Any], RunFolder, int], None]
_STEP = "training/global_step"
_CLOSING_SECONDS = 20
_TABLE_EVERY = 10  # steps
# MLflow adds to a table by writing it again, and lists a run's tables in one tag of bounded length.
_STEPS_PER_MLFLOW_TABLE = 500


def _to_tensorboard(entries: Iterable[Entry], config: dict[str, Any], folder: RunFolder, first_step: int) -> None:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(os.environ.get("TENSORBOARD_DIR") or folder.tensorboard, purge_step=first_step) as writer:
        for step, metrics, table in entries:
            for name, value in metrics.items():
                writer.add_scalar(name, value, step)
            if table:
                writer.add_text("samples", as_markdown(table), step)
            writer.flush()


def _to_wandb(entries: Iterable[Entry], config: dict[str, Any], folder: RunFolder, first_step: int) -> None:
    import wandb

    run = wandb.init(
        id=_lasting_id(folder.wandb_id, "Weights & Biases", os.environ.get("WANDB_RUN_ID")),
        resume="allow",
        dir=folder.path,
        project=config["trainer"]["project_name"],
        name=config["trainer"]["experiment_name"],
        config=config,
        settings=wandb.Settings(console="off", quiet=True),
    )
    run.define_metric("*", step_metric=_STEP)  # its own count never goes back, and a resumed run's may
    for step, metrics, table in entries:
        run.log({_STEP: step, **metrics, **({"samples": wandb.Table(COLUMNS, table)} if table else {})})
    run.finish()
    wandb.teardown()


def _to_mlflow(entries: Iterable[Entry], config: dict[str, Any], folder: RunFolder, first_step: int) -> None:
    from mlflow import MlflowClient
    from mlflow.entities import Metric

    client = MlflowClient()
    run = _open_mlflow_run(client, config, _lasting_id(folder.mlflow_id, "MLflow"))
    for step, metrics, table in entries:
        now = int(time.time() * 1000)
        client.log_batch(run, [Metric(_mlflow_name(name), value, now, step) for name, value in metrics.items()])
        if table:
            file = f"samples/from_step_{step - step % _STEPS_PER_MLFLOW_TABLE}.json"
            client.log_table(run, dict(zip(COLUMNS, zip(*table, strict=True), strict=True)), file)
    client.set_terminated(run)


def _open_mlflow_run(client: Any, config: dict[str, Any], own_id: str) -> str:
    """Goes on with an earlier job's run, if this store has it. Its parameters stay, as MLflow lets none change."""
    from mlflow.entities import Param

    project = config["trainer"]["project_name"]
    name = config["trainer"]["experiment_name"]
    known = client.get_experiment_by_name(project)
    experiment = known.experiment_id if known else client.create_experiment(project)
    for earlier in client.search_runs([experiment], f"tags.spmd_rl_id = '{own_id}'"):
        client.update_run(earlier.info.run_id, status="RUNNING")
        return earlier.info.run_id
    run = client.create_run(experiment, tags={"spmd_rl_id": own_id}, run_name=name).info.run_id
    settings = {_mlflow_name(key): as_text(value, 400) for key, value in _flat(config)}
    client.log_batch(run, params=[Param(key, value) for key, value in settings.items()])
    return run


def _mlflow_name(name: str) -> str:
    """MLflow takes few characters, and only what could be a plain relative path."""
    parts = re.sub(r"[^/\w.\- ]", "_", name.replace("@", "_at_"))[-250:].split("/")
    return "/".join(part for part in parts if part.strip("."))


def _flat(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        yield from _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else [(f"{prefix}{key}", value)]


def _lasting_id(file: Path, service: str, wanted: str | None = None) -> str:
    if file.exists():
        with suppress(ValueError, RecursionError):
            if isinstance(stored := json.loads(file.read_bytes()), str) and stored:
                return stored
        warn(f"{file} is damaged, so {service} gets a new run")
    run_id = wanted or uuid.uuid4().hex[:12]
    write_json(file, run_id)
    return run_id


def _with_tables(rows: Iterable[Row], samples: Path) -> Iterator[Entry]:
    """Adds the samples of the job's first and last step, and of every tenth, or of the next step that kept any."""
    shown = step = -1
    for step, metrics in rows:
        table = sample_table(samples, step) if step // _TABLE_EVERY > shown // _TABLE_EVERY else []
        shown = step if table else shown
        yield step, metrics, table
    if step > shown and (table := sample_table(samples, step)):
        yield step, {}, table


_LOGGERS: dict[str, Logger] = {"tensorboard": _to_tensorboard, "wandb": _to_wandb, "mlflow": _to_mlflow}


def installed_loggers(names: list[str]) -> list[str]:
    wanted = [name for name in _LOGGERS if name in names]
    for name in wanted:
        if not find_spec(name):
            warn(f"trainer.logger: nothing will go to {name} until you `pip install {name}`")
    return list(filter(find_spec, wanted))


class Loggers:
    def __init__(self, names: list[str], config: dict[str, Any], folder: RunFolder, first_step: int) -> None:
        """`first_step` is the first that this job may log."""
        if "mlflow" in names:  # it would draw a bar, over the progress line, whenever it adds to a table
            os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
        self._queues: dict[str, queue.SimpleQueue[Row | None]] = {name: queue.SimpleQueue() for name in names}
        self._samples = folder.samples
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
            _LOGGERS[name](_with_tables(iter(self._queues[name].get, None), self._samples), *self._arguments)
        except (Exception, SystemExit) as error:
            del self._queues[name]
            warn(f"logging to {name} failed, and the run goes on without it: {type(error).__name__}: {error}")
