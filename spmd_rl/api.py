"""The Python API. Each function returns or raises, and leaves the process as it found it. docs/python.md has more."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spmd_rl.config.arguments import Argument
from spmd_rl.config.combinations import BUILT_IN_REWARDS
from spmd_rl.config.schema import RewardFunctionConfig
from spmd_rl.errors import UsageError
from spmd_rl.in_memory import InMemory, keywords_taken
from spmd_rl.jobs.launch import launch
from spmd_rl.reward.trl import is_trl
from spmd_rl.reward.worker import KEYWORDS
from spmd_rl.run.folder import RunFolder
from spmd_rl.run.metrics import MetricsLog

Function = Callable[..., Any]
Rewards = Sequence[Function] | Mapping[str, Function] | Function


@dataclass(frozen=True)
class Run:
    """A finished run."""

    folder: Path

    @property
    def model(self) -> Path:
        return RunFolder(self.folder).model

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The rows of metrics.jsonl."""
        return MetricsLog(RunFolder(self.folder).metrics).read()


def train(
    *settings: Argument,
    data: Any = None,
    val_data: Any = None,
    rewards: Rewards | None = None,
    episode: Function | None = None,
) -> Run:
    """Trains `model.path` on `data`. The same call again goes on from the last checkpoint.

    Settings are YAML paths, `key=value` strings, or dicts with dotted or nested keys, and later ones win.
    """
    given = _data(train_files=data, val_files=val_data) | _rewards(rewards) | _episode(episode)
    return Run(launch("train", settings, given).path.absolute())


def sft(*settings: Argument, data: Any = None, val_data: Any = None) -> Run:
    """Trains `model.path` to say the assistant's turns in `data`. It resumes as `train` does."""
    return Run(launch("sft", settings, _data(train_files=data, val_files=val_data)).path.absolute())


def dpo(*settings: Argument, data: Any = None, val_data: Any = None) -> Run:
    """Trains `model.path` to prefer `chosen` to `rejected` in `data`. It resumes as `train` does."""
    return Run(launch("dpo", settings, _data(train_files=data, val_files=val_data)).path.absolute())


def generate(*settings: Argument, data: Any = None, episode: Function | None = None) -> Any:
    """Returns a pyarrow Table of the rows, each with its `responses`. With `data.output_path` it writes that too."""
    given = _data(path=data) | _episode(episode)
    return launch("generate", [{"data.output_path": _NO_OUTPUT}, *settings], given, job=_generate_table)


def evaluate(
    *settings: Argument, data: Any = None, rewards: Rewards | None = None, episode: Function | None = None
) -> dict[Any, Any]:
    """Scores the `responses` in `data`, or samples them first. Returns the figures; for a run folder, those by step."""
    return launch("eval", settings, _data(path=data) | _rewards(rewards) | _episode(episode))


_NO_OUTPUT = "<returned>.parquet"


def _generate_table(config: Any, ranks: Any, loop: Any) -> Any:
    from spmd_rl.jobs.offline import OfflineJob
    from spmd_rl.run.output_file import OutputFile, temporary_output
    from spmd_rl.run.output_rows import parquet_schema, read_output

    job = OfflineJob(config, ranks, loop, is_graded=False)
    try:
        parquet_schema(job.table, [], set())
    except UsageError as error:
        raise UsageError(f"generate returns a pyarrow Table, which cannot hold these rows: {error.__cause__}") from None
    if config.data.output_path == _NO_OUTPUT:  # named after the job, so that the same call finds its journal again
        job.output = OutputFile(temporary_output(job.identity), ranks.status.progress, is_temporary=True)
    assert job.output
    job.run()
    table = read_output(job.output.name)
    ranks.stop_if_asked()  # before the output goes, since a stopped call returns nothing
    if job.output.is_temporary:
        ranks.on_first(job.output.remove)
    return table


def _data(**by_key: Any) -> dict[str, Any]:
    def files(data: Any) -> list[str]:
        return [os.fspath(data) if isinstance(data, str | os.PathLike) else InMemory(type(data).__name__, data)]

    return {f"data.{key}": files(data) for key, data in by_key.items() if data is not None}


def _episode(function: Function | None) -> dict[str, Any]:
    if function is None:
        return {}
    if not inspect.iscoroutinefunction(function):
        raise UsageError(f"episode must be an `async def` that takes the episode, not {function!r}")
    return {"rollout.custom_episode.path": InMemory(_name(function), function)}


def _rewards(rewards: Rewards | None) -> dict[str, Any]:
    if rewards is None:
        return {}
    if not isinstance(rewards, Mapping):
        rewards = _by_name(rewards if isinstance(rewards, list | tuple) else [rewards])
    return {f"reward.functions.{name}": RewardFunctionConfig(_reward(name, f)) for name, f in rewards.items()}


def _by_name(functions: Sequence[Any]) -> dict[str, Function]:
    """Each function under its own name, with a number if that is taken."""
    named: dict[str, Function] = {}
    for number, function in enumerate(functions):
        name = _name(function)
        named[f"{name}_{number}" if name in (*named, *BUILT_IN_REWARDS) else name] = function
    return named


def _reward(name: str, function: Function) -> InMemory:
    if not callable(function):
        raise UsageError(f"rewards takes a list of functions, or a dict of them by name, not {function!r}")
    reward = InMemory(name, function)
    try:
        if not is_trl(function):
            keywords_taken(function, KEYWORDS)
    except (UsageError, TypeError, ValueError) as error:
        raise UsageError(f"rewards: {name} is no reward function: {error}") from None
    try:
        reward.pickled  # noqa: B018
    except Exception as error:
        advice = "Make that object inside the function"
        raise UsageError(f"rewards: {name} runs in a worker, and cannot be sent there: {error}. {advice}") from None
    return reward


def _name(function: Any) -> str:
    named = getattr(function, "func", function)  # a partial's
    return getattr(named, "__name__", type(named).__name__).strip("<>")
