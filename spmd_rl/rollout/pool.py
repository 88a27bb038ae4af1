"""The long-lived pool of groups in flight. Each sample is scored as soon as it ends, while others decode."""

import asyncio
import queue
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Future
from itertools import islice

from spmd_rl.parallel.loop import BackgroundLoop
from spmd_rl.parallel.status import status
from spmd_rl.records import Group, Prompt, Sample, Score
from spmd_rl.rollout.episode import Episode, EpisodeFunction, Recipe
from spmd_rl.rollout.protocol import Engine

ScoreFunction = Callable[[Prompt, Sample], Awaitable[Score]]
_STOP_POLL_SECONDS = 0.1


class RolloutPool:
    """Its state is plain `Group` records, which episodes fill in place."""

    def __init__(self, loop: BackgroundLoop, score: ScoreFunction | None) -> None:
        """Without `score` it only samples."""
        self._loop, self._score = loop, score
        self._engine: Engine | None = None
        self._in_flight: dict[Future[None], Group] = {}
        self._finished: queue.SimpleQueue[Future[None]] = queue.SimpleQueue()
        self.last_token_time = 0.0

    def attach(self, engine: Engine, episode: EpisodeFunction, decode: Callable[[list[int]], str]) -> None:
        """Until then the pool can only score samples that are already written."""
        self._engine, self._episode, self._decode = engine, episode, decode

    def stream(self, groups: Iterable[Group], recipe: Recipe | None, in_flight: int) -> Iterator[Group]:
        """Yields groups as they finish, and refills at once. Ends early when a stop is requested."""
        waiting = iter(groups)
        while not status.stop_requested.is_set():
            for group in islice(waiting, in_flight - len(self._in_flight)):
                self._submit(group, recipe)
            if not self._in_flight:
                return
            if finished := self._take():
                yield finished
        self._abandon()

    def _submit(self, group: Group, recipe: Recipe | None) -> None:
        future = self._loop.submit(self._run_group(group, recipe))
        self._in_flight[future] = group
        future.add_done_callback(self._finished.put)

    def _take(self) -> Group | None:
        try:
            future = self._finished.get(timeout=_STOP_POLL_SECONDS)
        except queue.Empty:
            return None
        future.result()
        return self._in_flight.pop(future)

    def _abandon(self) -> None:
        abandoned, self._in_flight, self._finished = self._in_flight, {}, queue.SimpleQueue()
        if self._engine:
            self._loop.submit(self._engine.abort())
        for future in abandoned:
            future.cancel()

    async def _run_group(self, group: Group, recipe: Recipe | None) -> None:
        await asyncio.gather(*(self._run_sample(group, index, recipe) for index in range(len(group.samples))))

    async def _run_sample(self, group: Group, index: int, recipe: Recipe | None) -> None:
        sample = group.samples[index]
        if recipe:
            assert self._engine
            await self._episode(Episode(self._engine, recipe, group.prompt, sample, group.draw, index))
            sample.text = self._decode(sample.token_ids)
            self.last_token_time = time.perf_counter()
            status.progress()
        if self._score and sample.finish_reason != "abort":
            sample.score = await self._score(group.prompt, sample)
            status.progress()
