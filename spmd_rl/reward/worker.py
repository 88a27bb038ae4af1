"""The program that a reward process runs. It must stay light: no torch."""

import asyncio
import contextlib
import inspect
import json
import math
import os
import pickle
import reprlib
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle

from spmd_rl.config.schema import RewardFunctionConfig
from spmd_rl.errors import UsageError
from spmd_rl.in_memory import InMemory, keywords_taken
from spmd_rl.reward.answers import final_answer
from spmd_rl.reward.trl import Completions, is_trl, needed_columns
from spmd_rl.runtime.children import fork_under_guard, give_children_default_signals
from spmd_rl.runtime.signals import STOP_SIGNALS
from spmd_rl.types import Score
from spmd_rl.user_modules import Sources, freeze, read_sources
from spmd_rl.usercode import check_keywords, describe_failure, load_function

KEYWORDS = ("data_source", "solution_str", "ground_truth", "extra_info")
_GROUP_KEYWORDS = ("data_source", "solution_strs", "ground_truth", "extra_infos")
_SOURCES_FILE = "SPMD_RL_REWARD_SOURCES"  # an environment variable


@dataclass(frozen=True)
class WorkerSpec:
    """What a worker is told at its start. `key` is the config section that names the function."""

    function: RewardFunctionConfig
    key: str
    timeout: float
    is_for_groups: bool


def frame(message: Any) -> bytes:
    data = cloudpickle.dumps(message)  # a row may hold an object of a class in the caller's script
    return len(data).to_bytes(8) + data


async def receive(reader: asyncio.StreamReader) -> Any:
    return pickle.loads(await reader.readexactly(int.from_bytes(await reader.readexactly(8))))


class _Caller:
    """Calls the user's function. A call gives a score per response, or one failure for all."""

    def __init__(self, spec: WorkerSpec) -> None:
        self._pid = os.getpid()
        self._timeout = spec.timeout
        self._function = _load(spec)
        self._extra = spec.function.reward_kwargs
        self.is_async = _is_async(self._function)
        self.columns = needed_columns(self._function, self._extra) if is_trl(self._function) else None
        self._left_out: set[str] = set()  # a function from Python need name only the keywords that it uses
        if isinstance(spec.function.path, InMemory) and self.columns is None:
            self._left_out = set(KEYWORDS) - set(keywords_taken(self._function, KEYWORDS))

    def call(self, arguments: dict[str, Any]) -> Score | list[Score]:
        try:
            result = self._invoke(arguments)
            return _read(asyncio.run(result) if inspect.iscoroutine(result) else result, arguments)
        except (Exception, SystemExit):
            if os.getpid() != self._pid:  # a child that the function forked is ending
                raise
            return Score(failure="error", detail=traceback.format_exc())

    async def call_async(self, arguments: dict[str, Any]) -> Score | list[Score]:
        try:
            async with asyncio.timeout(self._timeout) as limit:
                return _read(await self._invoke(arguments), arguments)
        except (Exception, SystemExit, asyncio.CancelledError):
            if limit.expired():
                return timed_out(self._timeout)
            return Score(failure="error", detail=traceback.format_exc())

    def _invoke(self, arguments: dict[str, Any]) -> Any:
        if batch := arguments.get("batch"):
            return batch.call(self._function, self._extra)
        return self._function(**{n: value for n, value in arguments.items() if n not in self._left_out}, **self._extra)


def timed_out(seconds: float) -> Score:
    return Score(failure="timeout", detail=f"no result within reward.timeout ({seconds:g} s)")


def _load(spec: WorkerSpec) -> Callable[..., Any]:
    custom = spec.function
    if not custom.path:
        from spmd_rl.reward import grader

        return getattr(grader, custom.name)
    keywords = [*(_GROUP_KEYWORDS if spec.is_for_groups else KEYWORDS), *custom.reward_kwargs]
    function = load_function(custom.path, custom.name, spec.key)
    if isinstance(custom.path, InMemory) or is_trl(function):
        return function
    try:
        check_keywords(function, custom.name, spec.key, keywords)
    except UsageError:
        if not (inspect.isclass(function) or custom.name.startswith("get_")):
            raise
        return _made_by(function, spec)
    return function


def _made_by(factory: Callable[..., Any], spec: WorkerSpec) -> Callable[..., Any]:
    """The reward that a class, or one of TRL's `get_...` functions, makes of reward_kwargs. It uses them up."""
    try:
        function = factory(**spec.function.reward_kwargs)
        if not is_trl(function):
            check_keywords(function, "its result", spec.key, _GROUP_KEYWORDS if spec.is_for_groups else KEYWORDS)
    except Exception as error:
        cause = error if isinstance(error, UsageError) else describe_failure(error)
        raise UsageError(f"{spec.key}: {spec.function.name}(**reward_kwargs) made no reward: {cause}") from error
    spec.function.reward_kwargs.clear()
    return function


def _is_async(function: Callable[..., Any]) -> bool:
    function = function.func if isinstance(function, partial) else function
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def _read(result: Any, arguments: dict[str, Any]) -> Score | list[Score]:
    if batch := arguments.get("batch"):
        return _read_completions(result, batch, arguments["responses"])
    if (responses := arguments.get("solution_strs")) is None:
        return as_score(result, arguments["solution_str"], arguments["extra_info"].get("starts_in_thought", False))
    if isinstance(result, Mapping) or not isinstance(result, Collection) or len(result) != len(responses):
        return Score(failure="invalid", detail=f"returned {result!r:.200}, not a list of {len(responses)} scores")
    in_thought = [details.get("starts_in_thought", False) for details in arguments["extra_infos"]]
    return list(map(as_score, result, responses, in_thought))


def _read_completions(result: Any, batch: Completions, responses: list[tuple[str, bool]]) -> Score | list[Score]:
    """A score with neither a value nor a failure says that the reward does not apply."""
    if isinstance(results := batch.read(result), str):
        return Score(failure="invalid", detail=results)
    return [as_score(each, *response) if each else Score() for each, response in zip(results, responses, strict=True)]


def as_score(result: Any, response: str, starts_in_thought: bool) -> Score:
    entries = result if isinstance(result, Mapping) else {"score": result}
    metrics = {str(name): number for name, value in entries.items() if (number := _finite(value)) is not None}
    if "score" not in metrics:
        return Score(failure="invalid", detail=f"returned {result!r:.200}, not a finite number or a dict with `score`")
    metrics.pop("pred", None)
    answer = entries["pred"] if "pred" in entries else final_answer(response, starts_in_thought)
    details = {str(name): _as_json(value) for name, value in entries.items()}
    return Score(metrics.pop("score"), None if answer is None else str(answer), metrics, reward_details=details)


def _as_json(value: Any) -> Any:
    """The value in JSON's types, so that the rank can read it without the user's classes."""
    try:
        text = json.dumps(value, default=lambda each: each.tolist() if hasattr(each, "tolist") else str(each))
    except (TypeError, ValueError, RecursionError):  # keys that are no text, or a cycle
        return reprlib.repr(value)
    return json.loads(text, parse_constant=lambda _: None)


def _finite(value: Any) -> float | None:
    with contextlib.suppress(Exception):
        # The bound is float32's, in which rewards are trained on.
        if not isinstance(value, str | bytes) and math.fabs(value) < 3e38:
            return float(value)
    return None


def _next_message(channel: socket.socket) -> Any:
    """The rank's next message. Raises EOFError once the rank has closed the channel."""
    size = int.from_bytes(channel.recv(8, socket.MSG_WAITALL))
    return pickle.loads(channel.recv(size, socket.MSG_WAITALL) if size else b"")


def _serve_in_turn(caller: _Caller, channel: socket.socket) -> None:
    while True:
        number, arguments = _next_message(channel)
        channel.sendall(frame((number, caller.call(arguments))))


async def _serve_concurrently(caller: _Caller, channel: socket.socket) -> None:
    reader, writer = await asyncio.open_connection(sock=channel)

    async def answer(number: int, arguments: dict[str, Any]) -> None:
        writer.write(frame((number, await caller.call_async(arguments))))

    async with asyncio.TaskGroup() as calls:
        with contextlib.suppress(EOFError):
            while True:
                calls.create_task(answer(*await receive(reader)))


def _load_from(sources: Sources | None, channel: socket.socket) -> tuple[_Caller, Sources]:
    """Loads the function from the text that the job began with. The first worker has none, and reads the files."""
    freeze(sources or {})
    ours = set(sys.modules)
    caller = _Caller(_next_message(channel))
    if sources is None:
        sources = read_sources(set(sys.modules) - ours)
        freeze(sources)
    copy = os.memfd_create("sources")
    os.write(copy, pickle.dumps(sources))
    os.environ[_SOURCES_FILE] = f"/proc/{os.getpid()}/fd/{copy}"
    return caller, sources


def main() -> None:
    # A scheduler may signal every process of a job; only the rank decides when this one ends.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    fork_under_guard(int(sys.argv[1]))
    give_children_default_signals()
    channel = socket.socket(fileno=int(sys.argv[1]))
    channel.set_inheritable(False)
    os.register_at_fork(after_in_child=channel.close)  # or a child would hide this process's death
    folders, is_in_memory, sources = _next_message(channel)
    # A function in memory names its modules, which must be those that the caller found, and not the working folder's.
    sys.path[:] = dict.fromkeys(folders + sys.path if is_in_memory else sys.path + folders)
    try:
        caller, sources = _load_from(sources, channel)
    except UsageError as error:
        channel.sendall(frame(error))
        return
    channel.sendall(frame((caller.is_async, caller.columns, sources)))
    with contextlib.suppress(ConnectionError, EOFError):
        if caller.is_async:
            asyncio.run(_serve_concurrently(caller, channel))
        else:
            _serve_in_turn(caller, channel)


if __name__ == "__main__":
    main()
elif __name__ == "__mp_main__":  # in a child that `multiprocessing` spawned
    with contextlib.suppress(KeyError, OSError):  # one that is spawned during the import finds none
        freeze(pickle.loads(Path(os.environ[_SOURCES_FILE]).read_bytes()))
