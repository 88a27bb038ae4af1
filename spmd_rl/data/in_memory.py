"""Rows and task sources that the Python API is given."""

import copy
import pickle
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sized
from typing import Any

import cloudpickle
import numpy as np
import pyarrow as pa
import torch

from spmd_rl.config.schema import DataConfig
from spmd_rl.console import warn
from spmd_rl.data.limits import MAX_DEPTH, RowError
from spmd_rl.data.rows import TaskReader, Tokeniser
from spmd_rl.errors import UsageError
from spmd_rl.images import without_pil
from spmd_rl.in_memory import InMemory
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.types import Task, TaskResult, TaskSource


def rows_in_memory(data: Any, key: str, config: DataConfig) -> Any:
    """`data` as a pyarrow Table or an iterable of rows."""
    if (pandas := sys.modules.get("pandas")) and isinstance(data, pandas.DataFrame):
        if data.columns.has_duplicates:
            raise UsageError(f"{key}: the DataFrame has two columns of one name: {list(data.columns)}")
        data = data.copy(deep=False)
        for name in data.columns[data.dtypes == "object"]:  # `map` would turn whole numbers beside a None into floats
            data[name] = pandas.Series(list(map(without_pil, data[name])), data.index, object)
        for name in data.columns[data.dtypes == "category"]:
            if isinstance(data[name].cat.categories, pandas.IntervalIndex):  # from `cut`: no output could hold them
                data[name] = data[name].cat.rename_categories(str)
        try:
            return pa.Table.from_pandas(data, preserve_index=False).replace_schema_metadata()
        except OverflowError:
            raise UsageError(f"{key}: the DataFrame holds a whole number of over 64 bits. Give it as text") from None
    if isinstance(data, pa.Table):
        return data
    if isinstance(data, TaskSource) and isinstance(data, Sized):
        return (_stored(data.get(draw), config) for draw in range(len(data)))
    if isinstance(data, TaskSource):
        raise UsageError(f"{key}: each task is visited once here, so {type(data).__name__} needs a __len__")
    if isinstance(data, Iterable) and isinstance(data, Sized) and not isinstance(data, Mapping | bytes):
        return (_stored(row, config) for row in data)
    hint = f". Pick one of {', '.join(map(repr, data))}" if type(data).__name__ == "DatasetDict" else ""
    raise UsageError(
        f"{key} takes a list of dicts, a pyarrow Table, a DataFrame, a Dataset or a TaskSource, "
        f"not a {type(data).__name__}{hint}"
    )


class UserSource(TaskSource):
    """A user's source in training. Its tasks are read and checked as a file's rows are, but only when drawn."""

    def __init__(self, given: InMemory, reader: TaskReader, tokeniser: Tokeniser, ranks: Ranks) -> None:
        self._given = given
        self._source: TaskSource = given.value
        self._reader = reader
        self.tokeniser = tokeniser
        self.fingerprint = given.fingerprint  # before `get` can change it
        self.size = len(self._source) if isinstance(self._source, Sized) else None
        first = self.get(0)
        self.data_sources = Counter([first.data_source])
        if any(messages != first.messages for messages in ranks.gather(self.get(0).messages)):
            warn(f"{given}.get(0) gives different tasks, so this run will not repeat. Seed it with the draw")
        try:  # or the first checkpoint would fail, and lose all steps before it
            pickled_state(self._source.state_dict())
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise UsageError(f"{given}.state_dict() must give what a checkpoint can pickle: {error}") from error
        kind = type(self._source)
        if kind.update is not TaskSource.update and kind.load_state_dict is TaskSource.load_state_dict:
            warn(f"{given} has no load_state_dict, so a resume forgets what its `update` has changed")

    def get(self, draw: int) -> Task:
        given = self._source.get(draw)
        own_id = given.id if isinstance(given, Task) else None
        try:
            if not isinstance(row := _as_row(given, self._reader.config), dict):
                raise RowError(f"`get` must return a Task or a dict, not {type(given).__name__}")
            task = self._reader.read(draw if own_id is None else own_id, copy.deepcopy(row))
            if not (task and self.tokeniser.accepts(task)):
                raise RowError("data.transform or data.filter_overlong_prompts drops it, and a draw needs a task")
        except RowError as error:
            raise UsageError(f"{self._given}, draw {draw}: {error}") from None
        return task

    @property
    def columns(self) -> list[str]:
        """Those that any of its first tasks has."""
        return list({name: None for draw in range(min(self.size or 256, 256)) for name in self.get(draw).row})

    def update(self, results: list[TaskResult]) -> None:
        self._source.update(results)

    def state_dict(self) -> dict[str, Any]:
        return self._source.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._source.load_state_dict(state)

    def describe(self, scored_by: Any = None) -> list[str]:
        rewards = f", scored by {scored_by(next(iter(self.data_sources)))}" if scored_by else ""
        key = "data.source" if self._reader.config.source.path else "data.train_files"
        return [f"{key}: tasks from {self._given}{rewards}"]


def pickled_state(state: dict[str, Any]) -> bytes:
    """cloudpickle comes second: a script's classes would load as copies, which equal none of the resumed script's."""
    try:
        return pickle.dumps(state)
    except (pickle.PicklingError, AttributeError):  # such as a defaultdict's lambda
        return cloudpickle.dumps(state)


def _stored(task: Any, config: DataConfig) -> Any:
    try:
        return without_pil(_as_row(task, config))
    except (ValueError, OSError) as error:
        raise RowError(f"an image: {error}") from None


def _as_row(task: Any, config: DataConfig) -> Any:
    if not isinstance(task, Task):
        return _plain(dict(task)) if isinstance(task, Mapping) else task
    row = {config.prompt_key: task.messages, config.answer_key: task.ground_truth, "data_source": task.data_source}
    return _plain(task.row | row | ({"extra_info": task.extra_info} if task.extra_info else {}))


def _plain(value: Any, depth: int = 0) -> Any:
    """With Python's own lists, numbers and None in place of those of numpy, torch and pandas."""
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        value = value.tolist()
    if type(value) is dict and depth < MAX_DEPTH:
        return {name: _plain(each, depth + 1) for name, each in value.items()}
    if type(value) is list and depth < MAX_DEPTH:
        return [_plain(each, depth + 1) for each in value]
    return None if type(value).__name__ == "NAType" else value
