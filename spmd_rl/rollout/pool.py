"""The long-lived pool of groups in flight. Each sample is scored as soon as it ends, while others decode."""

import asyncio
import queue
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

from spmd_rl.errors import EnvironmentFailure
from spmd_rl.models.chat import ChatFormat
from spmd_rl.rollout.episode import Episode, EpisodeFunction, SamplingSettings
from spmd_rl.rollout.gate import Gate
from spmd_rl.runtime.event_loop import BackgroundLoop
from spmd_rl.runtime.status import status
from spmd_rl.types import Group, Prompt, Sample, Score

_POLL_SECONDS = 0.05
_TASK_NAME = "sample"


class Judge(Protocol):
    async def score(self, prompt: Prompt, sample: Sample, from_episode: Any) -> Score: ...

    async def score_group(self, group: Group) -> None: ...


@dataclass(frozen=True)
class Writer:
    """What turns an empty sample into text."""

    gate: Gate
    chat: ChatFormat
    recipe: SamplingSettings
    episode: EpisodeFunction
    decode: Callable[[list[int]], str]


class RolloutPool:
    """Its state is plain `Group` records, which episodes fill in place."""

    def __init__(self, loop: BackgroundLoop, writer: Writer | None, judge: Judge | None) -> None:
        """Without `writer` it scores samples that are already written. Without `judge` it only samples."""
        self._loop, self._writer, self._judge = loop, writer, judge
        self._in_flight: dict[Future[None], Group] = {}
        self._finished: queue.SimpleQueue[Future[None]] = queue.SimpleQueue()
        self.last_token_time = 0.0

    @property
    def unfinished(self) -> list[Group]:
        return list(self._in_flight.values())

    def add(self, group: Group) -> None:
        """A group from a checkpoint goes on where each of its samples was."""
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
        if self._writer:
            self._loop.run(self._writer.gate.open(version))
        while not (status.stop_requested.is_set() or is_enough()):
            while len(self._in_flight) < in_flight and (group := next(waiting, None)):
                self.add(group)
            if not self._in_flight:
                break
            if finished := self._take():
                yield finished
        if self._writer:
            self._loop.run(self._writer.gate.close())

    def _take(self) -> Group | None:
        try:
            future = self._finished.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            return None
        future.result()
        return self._in_flight.pop(future)

    async def _run_group(self, group: Group) -> None:
        if self._writer:
            await self._writer.gate.share_prompt(group.prompt.token_ids, len(group.samples))
        samples = (self._run_sample(group, index) for index in range(len(group.samples)))
        await asyncio.gather(*(asyncio.create_task(sample, name=_TASK_NAME) for sample in samples))
        if self._judge:
            await self._judge.score_group(group)

    async def _run_sample(self, group: Group, index: int) -> None:
        sample, reward = group.samples[index], None
        if writer := self._writer:
            if sample.finish_reason is None:
                reward = await self._write(writer, group, index)
            sample.text = writer.decode(sample.token_ids)
        if self._judge and sample.score == Score():
            sample.score = await self._judge.score(group.prompt, sample, reward)
            status.progress()

    async def _write(self, writer: Writer, group: Group, index: int) -> Any:
        episode = Episode(writer.gate, writer.chat, writer.recipe, group, index)
        try:
            reward = await writer.episode(episode)
        except EnvironmentFailure as failure:
            reward, episode.finish_reason = None, "error"
            episode.sample.score = Score(failure="error", detail=str(failure))
        episode.sample.finish_reason, self.last_token_time = episode.finish_reason, time.perf_counter()
        return reward


async def end_open_episodes() -> None:
    """Cancels those of every pool on this loop, and waits until they have cleaned up."""
    if tasks := [task for task in asyncio.all_tasks() if task.get_name() == _TASK_NAME]:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
