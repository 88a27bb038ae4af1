"""Reward functions written for TRL: they take lists, with an item for each completion, and return a list of scores."""

import inspect
import math
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from types import SimpleNamespace
from typing import Any

from spmd_rl.types import Group, Trajectory

_ALWAYS_GIVEN = ("prompts", "completions", "trainer_state", "log_extra", "log_metric")
_NOT_COLUMNS = {"prompt", "completion"}  # TRL leaves these out too


def is_trl(function: Callable[..., Any]) -> bool:
    """TRL's own rewards of length name only `completion_ids`."""
    names = _parameters(function).keys()
    return bool(names & {"completions", "completion_ids"}) and not names & {"solution_str", "solution_strs"}


def needed_columns(function: Callable[..., Any], given: Collection[str]) -> list[str]:
    """What the function has no default for, and the data must hold. `completion_ids` is among them."""
    required = (name for name, parameter in _parameters(function).items() if parameter.default is parameter.empty)
    return [name for name in required if name not in (*_ALWAYS_GIVEN, *given)]


@dataclass
class Completions:
    """Some trajectories of one group, as a worker gets them."""

    row: dict[str, Any]
    lists: dict[str, list[Any]]
    state: SimpleNamespace

    @classmethod
    def of(cls, group: Group, trajectories: list[Trajectory], max_steps: int, columns: list[str]) -> "Completions":
        """One of `columns` that only other rows have is None, as in a `datasets.Dataset`."""
        task = group.task
        pairs = [
            (task.messages[0]["content"], each.text) if task.is_text else each.prompt_and_completion(task)
            for each in trajectories
        ]
        lists: dict[str, list[Any]] = {
            "prompts": [prompt for prompt, _ in pairs],
            "completions": [completion for _, completion in pairs],
            "completion_ids": [group.response(each).token_ids if each.sequences else None for each in trajectories],
        }
        versions = (sequence.weight_version for each in group.trajectories for sequence in each.sequences)
        state = SimpleNamespace(global_step=max(chain(*versions), default=0), max_steps=max_steps)
        return cls({str(name): task.row.get(name) for name in (*columns, *task.row)}, lists, state)

    def call(self, function: Callable[..., Any], extra: dict[str, Any]) -> Any:
        count = len(self.lists["completions"])
        self._logged: list[dict[str, Any]] = [{} for _ in range(count)]
        needed = needed_columns(function, extra)
        row = {name: self.row.get(name) for name in (*needed, *(self.row.keys() - _NOT_COLUMNS))}
        offered = {name: [value] * count for name, value in row.items()} | self.lists
        hooks = {"trainer_state": self.state, "log_extra": self._log_extra, "log_metric": self._log_metric}
        takes_all = any(each.kind is each.VAR_KEYWORD for each in inspect.signature(function).parameters.values())
        named = _parameters(function)
        bound = function.keywords if isinstance(function, partial) else ()
        taken = {n: value for n, value in (offered | hooks).items() if (takes_all or n in named) and n not in bound}
        return function(**taken | extra)

    def read(self, result: Any) -> list[dict[str, Any] | None] | str:
        """Each score with what was logged beside it, or None where the reward does not apply; or else the problem."""
        result = result.tolist() if hasattr(result, "tolist") else result
        if isinstance(result, Mapping | str) or not isinstance(result, Collection):
            return f"returned {result!r:.200}, not a list with a score for each completion"
        if len(result) != len(self._logged):
            return f"returned {len(result)} scores for {len(self._logged)} completions. Give None to skip one"
        pairs = zip(result, self._logged, strict=True)
        return [None if _is_skipped(score) else logged | {"score": score} for score, logged in pairs]

    def _log_extra(self, column: str, values: list[Any]) -> None:
        for logged, value in zip(self._logged, values, strict=False):
            logged[column] = value

    def _log_metric(self, name: str, value: float) -> None:
        name = "mean_acc" if name == "acc" else name  # which would say whether each sample is right
        self._log_extra(name, [value] * len(self._logged))


def _is_skipped(score: Any) -> bool:
    """TRL treats NaN as None."""
    with suppress(TypeError, ValueError):
        return score is None or math.isnan(score)
    return False


def _parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return {each.name: each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
