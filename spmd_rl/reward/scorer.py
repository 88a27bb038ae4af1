"""Scores trajectories in worker processes, and replaces any that overruns its time or dies."""

import asyncio
import contextlib
import itertools
import signal
import socket
import subprocess
import sys
from typing import Any

from spmd_rl.config.schema import RewardConfig, RewardFunctionConfig
from spmd_rl.errors import UsageError
from spmd_rl.in_memory import InMemory
from spmd_rl.reward.trl import Completions
from spmd_rl.reward.worker import WorkerSpec, frame, receive, timed_out
from spmd_rl.runtime.environment import cores_per_rank
from spmd_rl.runtime.signals import STOP_SIGNALS
from spmd_rl.types import Group, Score, Task, Trajectory
from spmd_rl.user_modules import Sources

_MOST_DEFAULT_WORKERS = 8
_GRACE_SECONDS = 1  # lets an async call report its own timeout


class _Worker:
    """A process that starts on first use, and again after it is lost."""

    def __init__(self, spec: WorkerSpec) -> None:
        self._spec = spec
        self._process: subprocess.Popen[bytes] | None = None
        self._starting = asyncio.Lock()
        self._pending: dict[int, asyncio.Future[Any]] = {}
        self._numbers = itertools.count()
        self.is_async = False
        self.columns: list[str] | None = None
        self.sources: Sources | None = None  # the user's code, as the job's first worker read it

    async def start(self) -> None:
        async with self._starting:
            if self._process is None:
                await self._spawn()

    async def call(self, arguments: dict[str, Any]) -> Any:
        """Raises TimeoutError or ChildProcessError, and in both cases the process is gone."""
        await self.start()
        number = next(self._numbers)
        self._pending[number] = result = asyncio.get_running_loop().create_future()
        self._writer.write(frame((number, arguments)))
        try:
            async with asyncio.timeout(self._spec.timeout + (_GRACE_SECONDS if self.is_async else 0)):
                return await result
        except TimeoutError:
            self.kill()
            raise
        finally:
            self._pending.pop(number, None)

    def kill(self) -> None:
        if (process := self._process) is None:
            return
        self._process = None
        self._listener.cancel()
        self._writer.close()
        _end(process)
        for result in self._pending.values():
            if not result.done():
                result.set_exception(ChildProcessError(f"the reward process died (exit status {process.returncode})"))

    async def _spawn(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as restore:
            # The worker inherits this mask, so that no signal to the whole job ends it before it has its handlers.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            restore.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            process = subprocess.Popen(
                [sys.executable, "-m", "spmd_rl.reward.worker", str(theirs.fileno())],
                stdin=subprocess.PIPE,  # its closing tells the worker's guard that we are gone
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        reader, self._writer = await asyncio.open_connection(sock=ours)
        is_in_memory = isinstance(self._spec.function.path, InMemory)
        self._writer.write(frame((sys.path, is_in_memory, self.sources)) + frame(self._spec))
        try:
            greeting = await receive(reader)
        except (EOFError, ConnectionError):
            greeting = UsageError(f"{self._spec.key}: the process died while importing it")
        if isinstance(greeting, UsageError):
            _end(process)
            raise greeting
        self._process = process
        self.is_async, self.columns, self.sources = greeting
        self._listener = asyncio.create_task(self._listen(reader))

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                number, score = await receive(reader)
                if (result := self._pending.get(number)) and not result.done():
                    result.set_result(score)
        self.kill()


def _end(process: subprocess.Popen[bytes]) -> None:
    """Has the worker's guard kill it with all that it started, and waits for that."""
    process.communicate(b"\n")


class Scorer:
    """Runs one reward function. Each call of a plain one has a process to itself; calls of an async one share one."""

    def __init__(
        self, config: RewardConfig, function: RewardFunctionConfig, key: str, is_for_groups: bool = False
    ) -> None:
        self._spec = WorkerSpec(function, key, config.timeout, is_for_groups)
        count = config.num_workers or min(cores_per_rank(), _MOST_DEFAULT_WORKERS)
        self._workers = [_Worker(self._spec) for _ in range(count)]
        self._idle: asyncio.LifoQueue[_Worker] = asyncio.LifoQueue()
        self._shared: _Worker | None = None
        self._shared_slots = asyncio.Semaphore(config.max_concurrency)
        self.sources: Sources = {}
        self.columns: list[str] | None = None  # those that a function of TRL's needs; None for any other

    async def start(self) -> None:
        """Raises UsageError if the function cannot be loaded or called."""
        first = self._workers[0]
        await first.start()
        self.sources = first.sources or {}
        self.columns = first.columns
        if first.is_async:
            self._shared = first
            self._workers[0] = _Worker(self._spec)
        for worker in self._workers:
            worker.sources = self.sources
            self._idle.put_nowait(worker)
        if not first.is_async:
            await asyncio.gather(*(worker.start() for worker in self._workers))

    def close(self) -> None:
        for worker in filter(None, (*self._workers, self._shared)):
            worker.kill()

    async def score(self, task: Task, trajectory: Trajectory) -> Score:
        return await self._call(task, solution_str=trajectory.text, extra_info=_extra_info(task, trajectory))

    async def score_group(
        self, group: Group, trajectories: list[Trajectory], max_steps: int, columns: list[str]
    ) -> list[Score]:
        task = group.task
        if self.columns is None:
            details = [_extra_info(task, each) for each in trajectories]
            result = await self._call(task, solution_strs=[each.text for each in trajectories], extra_infos=details)
        else:
            responses = [(each.text, each.starts_in_thought) for each in trajectories]
            batch = Completions.of(group, trajectories, max_steps, columns)
            result = await self._call(task, batch=batch, responses=responses)
        return [result] * len(trajectories) if isinstance(result, Score) else result

    async def _call(self, task: Task, **arguments: Any) -> Any:
        arguments |= {"data_source": task.data_source, "ground_truth": task.ground_truth}
        if self._shared:
            # When a shared process hangs or dies, nobody knows which call did it. Each tries again alone.
            async with self._shared_slots:
                with contextlib.suppress(TimeoutError, ChildProcessError):
                    return await self._shared.call(arguments)
        worker = await self._idle.get()
        try:
            return await worker.call(arguments)
        except TimeoutError:
            return timed_out(self._spec.timeout)
        except (ChildProcessError, UsageError) as error:  # the latter from an import that fails on a restart
            return Score(failure="error", detail=str(error))
        finally:
            self._idle.put_nowait(worker)


def _extra_info(task: Task, trajectory: Trajectory) -> dict[str, Any]:
    details: dict[str, Any] = {"finish_reason": trajectory.finish_reason, "messages": trajectory.transcript(task)}
    details["starts_in_thought"] = trajectory.starts_in_thought
    return task.extra_info | details | trajectory.extra_info
