"""This rank's part in sampling: its engine, episodes and rewards. Every command that samples uses it."""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from spmd_rl.balance import ceildiv
from spmd_rl.config.derived import is_multi_turn, max_sequences
from spmd_rl.config.schema import RolloutConfig
from spmd_rl.console import say
from spmd_rl.parallel.topology import Topology
from spmd_rl.rollout.agent.setup import EpisodeSetup
from spmd_rl.rollout.backends.choice import start_engine
from spmd_rl.rollout.backends.protocol import Engine, EngineLimits, derive_seed
from spmd_rl.rollout.gate import Gate
from spmd_rl.rollout.pool import EPISODE_TASKS, EpisodeRunner, Judge, RolloutPool
from spmd_rl.rollout.settings import SamplingSettings
from spmd_rl.runtime.event_loop import BackgroundLoop
from spmd_rl.types import Group

_ROWS_IN_FLIGHT_TO_SCORE = 256


@dataclass
class RolloutWorker:
    config: RolloutConfig
    topology: Topology
    loop: BackgroundLoop
    episodes: EpisodeSetup | None  # without them it only scores
    judge: Judge | None  # without one it only samples
    engine: Engine | None = None  # until `start_engine`, and on a rank that only trains
    engine_name: str = ""
    _capacity: int = 0  # the sequences that the engine runs at once

    def __post_init__(self) -> None:
        self._ranks = self.topology.world
        if self.episodes:
            self.loop.closers.append(self.episodes.close)

    def start_engine(
        self,
        name: str,
        loads: list[tuple[int, SamplingSettings]],
        start: int,
        from_disk: bool,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> None:
        """Starts an engine that is sized for `loads`: the settings it will serve, each with its groups on all ranks.

        `start` is how far a resumed job has got, so that it does not draw the same random numbers again.
        `meanwhile` runs while the engine's process does its imports, before that looks at the GPU's free memory.
        """
        assert self.episodes
        self.engine_name = name
        if name == "sglang":
            say("starting SGLang, which takes a minute or two, and longer while its kernels are not yet compiled")
        if not (tp_group := self.topology.tp_group):
            meanwhile()
            return
        busiest = max(ceildiv(groups, self.topology.dims.engines) * settings.n for groups, settings in loads)
        self._capacity = min(busiest, max_sequences(self.config, name))
        limits = EngineLimits(self._capacity, max(settings.max_total_length for _, settings in loads))
        seed = derive_seed(loads[0][1].seed, start, self.topology.engine_number)
        source = self.episodes.chat.source

        async def start_and_register(pause: Callable[[], None]) -> None:
            """Notes the closer on the loop's thread, since Ctrl-C may end this one's wait."""
            self.engine = await start_engine(name, self.config, source, tp_group, limits, seed, from_disk, pause)
            self.loop.closers.append(self.engine.close)
            if name == "sglang":  # it sets uvloop's policy, under which our loop could not start a subprocess
                asyncio.set_event_loop_policy(None)

        began = time.perf_counter()
        with self._ranks.status.phase("start_engine"), self.loop.paused(start_and_register):
            meanwhile()
            if self.judge:
                self.judge.load_model()
            torch.cuda.empty_cache()  # the engine sizes itself by the memory that is free now
        if name == "sglang":
            say(f"SGLang is ready after {time.perf_counter() - began:.0f} s")

    def new_pool(self, settings: SamplingSettings | None) -> RolloutPool:
        """Without settings the pool only scores."""
        if self.judge:
            self.judge.load_model()
        runner = None
        if settings and self.engine and (episodes := self.episodes):
            gate = Gate(self.engine, self._ranks.status)
            runner = EpisodeRunner(gate, episodes.chat, settings, episodes.function, self.config.skip_special_tokens)
        return RolloutPool(self.loop, runner, self.judge, self._ranks.status)

    @contextmanager
    def ending_episodes(self) -> Iterator[None]:
        """When the job ends, also by a stop or an error, lets episodes release their tools and servers."""
        try:
            yield
        except Exception:
            self._end_episodes()
            raise
        self._end_episodes()

    def _end_episodes(self) -> None:
        if is_multi_turn(self.config):
            self.loop.cancel_tasks(EPISODE_TASKS)

    def deal(self, count: int, under_way: int, n: int, is_fixed: bool = False) -> tuple[Iterable[int], int]:
        """This rank's part of range(count), taken as its engine has room; and how many groups to have in flight."""
        engines = self.topology.dims.engines
        shared = self._ranks.share_out(count)
        fair_share = max(1, ceildiv(under_way, engines))
        if not self.topology.takes_prompts:
            return (), 0
        if is_fixed:
            return range(self.topology.engine_number, count, engines), fair_share
        # Some wait in line, so that no slot stays empty. The rest are left for whichever engine runs dry.
        return shared, min(fair_share, ceildiv(self._capacity * 3 // 2, n))

    def sweep(
        self,
        new_group: Callable[[int], Group],
        count: int,
        settings: SamplingSettings | None,
        in_flight: int | None,
        version: int | None = None,
    ) -> Iterator[Group]:
        """Finishes this rank's share of `count` groups. Without settings they come with their responses."""
        if settings:
            numbers, room = self.deal(count, count, settings.n)
        else:
            numbers = self._ranks.share_out(count)
            room = _ROWS_IN_FLIGHT_TO_SCORE
        return self.new_pool(settings).stream(map(new_group, numbers), in_flight or room, version)
