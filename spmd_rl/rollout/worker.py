"""This rank's part in sampling: its engine, episodes and rewards. Every command that samples uses it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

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


class RolloutWorker:
    def __init__(
        self,
        config: RolloutConfig,
        topology: Topology,
        loop: BackgroundLoop,
        episodes: EpisodeSetup | None,
        judge: Judge | None,
    ) -> None:
        """Without `episodes` it only scores, and without `judge` it only samples. The engine is started later."""
        self.config = config
        self.topology = topology
        self.loop = loop
        self.engine: Engine | None = None
        self.engine_name = ""
        self._ranks = topology.world
        self._episodes = episodes
        self._judge = judge
        self._capacity = 0
        if episodes:
            loop.closers.append(episodes.close)

    def start_engine(
        self, name: str, loads: Sequence[tuple[int, SamplingSettings]], start: int, from_disk: bool
    ) -> None:
        """`loads` has the groups at once over all ranks, for each of the settings that the engine will serve.

        `start` is how far a resumed job has got, so that it does not draw the same random numbers again.
        """
        assert self._episodes
        self.engine_name = name
        if name == "sglang":
            say("starting SGLang, which takes a minute or two")
        if not (tp_group := self.topology.tp_group):
            return
        busiest = max(ceildiv(groups, self.topology.dims.engines) * settings.n for groups, settings in loads)
        self._capacity = min(busiest, max_sequences(self.config, name))
        limits = EngineLimits(self._capacity, max(settings.max_total_length for _, settings in loads))
        seed = derive_seed(loads[0][1].seed, start, self.topology.engine_number)
        if self._judge:
            self._judge.load_model()
        torch.cuda.empty_cache()  # the engine sizes itself by the memory that is free now
        with self._ranks.status.phase("start_engine"):
            source = self._episodes.chat.source
            self.engine = self.loop.run(start_engine(name, self.config, source, tp_group, limits, seed, from_disk))
        self.loop.closers.append(self.engine.close)

    def new_pool(self, settings: SamplingSettings | None) -> RolloutPool:
        """Without settings the pool only scores."""
        if self._judge:
            self._judge.load_model()
        runner = None
        if settings and self.engine and (episodes := self._episodes):
            gate = Gate(self.engine, self._ranks.status)
            runner = EpisodeRunner(gate, episodes.chat, settings, episodes.function, self.config.skip_special_tokens)
        return RolloutPool(self.loop, runner, self._judge, self._ranks.status)

    @contextmanager
    def ending_episodes(self) -> Iterator[None]:
        """When a stop or an error ends the job, lets open episodes release their tools."""
        try:
            yield
        except Exception:
            if is_multi_turn(self.config):
                self.loop.cancel_tasks(EPISODE_TASKS)
            raise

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
