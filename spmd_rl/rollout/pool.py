"""The long-lived pool of groups in flight. Each trajectory is scored as soon as it ends, while others decode."""

import asyncio
import copy
import gc
import queue
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol

from spmd_rl.errors import EnvironmentFailure
from spmd_rl.models.chat import ChatFormat
from spmd_rl.rollout.episode import Episode, EpisodeFunction
from spmd_rl.rollout.gate import Gate
from spmd_rl.rollout.settings import SamplingSettings
from spmd_rl.runtime.event_loop import BackgroundLoop
from spmd_rl.runtime.status import Status
from spmd_rl.types import Group, Score, Task, Trajectory

_OBJECTS_PER_COLLECTION = 10_000
_POLL_SECONDS = 0.05
EPISODE_TASKS = "episode"  # the name of their asyncio tasks


class Judge(Protocol):
    def load_model(self) -> None: ...

    async def score(self, task: Task, trajectory: Trajectory, from_episode: Any) -> Score: ...

    async def score_group(self, group: Group) -> None: ...


@dataclass
class EpisodeRunner:
    """Runs the episode function on an engine."""

    gate: Gate
    chat: ChatFormat
    settings: SamplingSettings
    function: EpisodeFunction
    skip_special_tokens: bool
    last_token_time: float = 0.0

    async def run(self, group: Group, index: int) -> Any:
        """Fills in one trajectory of the group, and returns the episode's own reward, if it gives one."""
        episode = Episode(self.gate, self.chat, self.settings, group, index)
        trajectory = episode.trajectory
        try:
            reward = await self.function(episode)
        except EnvironmentFailure as failure:
            reward = None
            episode.finish_reason = "error"
            trajectory.score = Score(failure=failure.kind, detail=str(failure))
        self.last_token_time = time.perf_counter()
        response = episode.sequence.token_ids[len(group.prompt_ids) :]
        if episode.calls and trajectory.prompt_length is not None:
            response = episode.calls.response()
        trajectory.text = self.chat.source.decode(response, self.skip_special_tokens)
        trajectory.finish_reason = episode.finish_reason  # last, since a checkpoint reads it from another thread
        return reward


class RolloutPool:
    """Runs and scores groups. Episodes fill them in place, so an unfinished one can be saved as it is."""

    def __init__(self, loop: BackgroundLoop, runner: EpisodeRunner | None, judge: Judge | None, status: Status) -> None:
        """Without `runner` it scores trajectories that are finished already. Without `judge` it only samples."""
        self.runner = runner
        self._loop = loop
        self._judge = judge
        self._status = status
        self._in_flight: dict[Future[None], Group] = {}
        self._finished: queue.SimpleQueue[Future[None]] = queue.SimpleQueue()

    @property
    def unfinished(self) -> list[Group]:
        return list(self._in_flight.values())

    def add(self, group: Group) -> None:
        """Starts a group. One from a checkpoint goes on where each of its trajectories was."""
        future = self._loop.submit(self._run_group(group))
        self._in_flight[future] = group
        future.add_done_callback(self._finished.put)

    def stream(
        self,
        groups: Iterable[Group | None],
        in_flight: int,
        version: int | None = None,
        is_enough: Callable[[], bool] = lambda: False,
    ) -> Iterator[Group]:
        """Yields groups as they finish, and refills at once. A stop or `is_enough` pauses the others.

        A None in `groups` means that there is none for now.
        """
        waiting = iter(groups)
        if self.runner:
            self._loop.run(self.runner.gate.open(version))
        with _collecting_seldom():
            while not (self._status.stop_requested.is_set() or is_enough()):
                while len(self._in_flight) < in_flight and (group := next(waiting, None)):
                    self.add(group)
                if not self._in_flight:
                    break
                if finished := self._take():
                    yield finished
        if self.runner:
            self._loop.run(self.runner.gate.close())

    def finish_open(self, version: int) -> None:
        """Runs the groups in flight to their end, or until a stop. The next `stream` yields them."""
        if not self.runner:
            return
        self._loop.run(self.runner.gate.open(version))
        while wait(self._in_flight, _POLL_SECONDS).not_done and not self._status.stop_requested.is_set():
            for future in filter(Future.done, self._in_flight):
                future.result()
        self._loop.run(self.runner.gate.close())

    def _take(self) -> Group | None:
        try:
            future = self._finished.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            return None
        future.result()
        return self._in_flight.pop(future)

    async def _run_group(self, group: Group) -> None:
        if self.runner:
            await self.runner.gate.share_prompt(group.prompt_ids, len(group.trajectories))
        episodes = (self._run_trajectory(group, index) for index in range(len(group.trajectories)))
        await asyncio.gather(*(asyncio.create_task(episode, name=EPISODE_TASKS) for episode in episodes))
        if self._judge:
            await self._score_group(self._judge, group)

    async def _score_group(self, judge: Judge, group: Group) -> None:
        """On a copy, since a checkpoint may read the group at any time."""
        scored = replace(group, trajectories=list(map(copy.copy, group.trajectories)))
        await judge.score_group(scored)
        if any(new.score is not old.score for new, old in zip(scored.trajectories, group.trajectories, strict=True)):
            await self._status.hold_after_stop()
            group.trajectories = scored.trajectories

    async def _run_trajectory(self, group: Group, index: int) -> None:
        trajectory = group.trajectories[index]
        reward = await self.runner.run(group, index) if self.runner and not trajectory.finish_reason else None
        if self._judge and trajectory.score == Score():
            score = await self._judge.score(group.task, trajectory, reward)
            await self._status.hold_after_stop()
            trajectory.score = score
            self._status.progress()


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """A full garbage collection walks every token of every open episode, which took a quarter of an agent's rollout."""
    before = gc.get_threshold()
    gc.set_threshold(before[0] and max(before[0], _OBJECTS_PER_COLLECTION))
    try:
        yield
    finally:
        gc.set_threshold(*before)
