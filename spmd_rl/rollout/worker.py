"""Wires an engine and a scorer into a rollout pool. Training, validation, generate and eval all use it."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from functools import partial

import numpy as np

from spmd_rl.balance import ceildiv
from spmd_rl.config.derived import is_multi_turn
from spmd_rl.config.schema import Config
from spmd_rl.console import say
from spmd_rl.data.prompts import PromptSet
from spmd_rl.jobs.script import Script
from spmd_rl.models.source import ModelSource
from spmd_rl.parallel.topology import Topology
from spmd_rl.reward.rewards import Rewards
from spmd_rl.rollout.backends.choice import max_sequences, start_engine
from spmd_rl.rollout.backends.hf.token_choice import derive_seed
from spmd_rl.rollout.backends.protocol import Engine, EngineLimits
from spmd_rl.rollout.episode import EpisodeFunction, SamplingSettings
from spmd_rl.rollout.gate import Gate
from spmd_rl.rollout.pool import RolloutPool, Writer, end_open_episodes
from spmd_rl.runtime.event_loop import BackgroundLoop
from spmd_rl.runtime.status import status
from spmd_rl.types import Group, Prompt, Sample

_ROWS_IN_FLIGHT_TO_SCORE = 256
_CLEAN_UP_SECONDS = 10


class RolloutWorker:
    def __init__(self, config: Config, topology: Topology, source: ModelSource | None, is_graded: bool) -> None:
        """Starts the reward workers, which checks the reward function. The engine comes later."""
        self._config, self._topology, self._ranks = config, topology, topology.world
        self.script = Script(config, source, self._ranks) if source else None
        self.loop = BackgroundLoop(self._ranks.device)
        self._rewards = Rewards(config, self._ranks.device) if is_graded and topology.takes_prompts else None
        if self._rewards:
            self.loop.run(self._rewards.start())
        self._engine: Engine | None = None
        self._capacity = 0

    def start_engine(
        self,
        name: str,
        loads: Sequence[tuple[int, SamplingSettings]],
        episode: EpisodeFunction | None,
        start: int,
        from_disk: bool,
    ) -> Engine | None:
        """`loads` has (prompts at once over all ranks, recipe). `start` keeps a resumed job off old randomness."""
        assert self.script
        rollout, topology, source = self._config.rollout, self._topology, self.script.chat.source
        if name == "sglang":
            say("starting SGLang, which takes a minute or two")
        if not topology.tp_group:
            return None
        busiest = max(ceildiv(prompts, topology.dims.engines) * recipe.n for prompts, recipe in loads)
        self._capacity = min(busiest, max_sequences(rollout, name))
        limits = EngineLimits(self._capacity, max(recipe.max_total_length for _, recipe in loads))
        seed = derive_seed(self._config.trainer.seed, start, topology.engine_number)
        self._load_reward_model()  # first, since the engine sizes itself by the memory that is free
        with status.phase("start_engine"):
            self._engine = self.loop.run(
                start_engine(name, rollout, source, topology.tp_group, limits, seed, from_disk)
            )
        decode = partial(source.decode, skip_special_tokens=rollout.skip_special_tokens)
        self._writer = partial(Writer, chat=self.script.chat, episode=episode or self.script.episode, decode=decode)
        return self._engine

    def new_pool(self, recipe: SamplingSettings | None) -> RolloutPool:
        """Without a recipe it only scores."""
        self._load_reward_model()
        writer = self._writer(Gate(self._engine), recipe=recipe) if recipe and self._engine else None
        return RolloutPool(self.loop, writer, self._rewards)

    @contextmanager
    def ending_episodes(self) -> Iterator[None]:
        """When a stop or an error ends the job, lets open episodes release their tools, for a bounded time."""
        try:
            yield
        except Exception:
            if is_multi_turn(self._config.rollout):
                futures.wait([self.loop.submit(end_open_episodes())], timeout=_CLEAN_UP_SECONDS)
            raise

    def deal(
        self, count: int, under_way: int, recipe: SamplingSettings, is_fixed: bool = False
    ) -> tuple[Iterable[int], int]:
        """This rank's part of range(count), taken as its engine has room; and how many groups to have in flight."""
        topology, engines = self._topology, self._topology.dims.engines
        shared, fair_share = self._ranks.share_out(count), max(1, ceildiv(under_way, engines))
        if not topology.takes_prompts:
            return (), 0
        if is_fixed:
            return range(topology.engine_number, count, engines), fair_share
        # Some wait in line, so that no slot stays empty. The rest are left for whichever engine runs dry.
        return shared, min(fair_share, ceildiv(self._capacity * 3 // 2, recipe.n))

    def sweep(
        self, prompts: PromptSet, indices: np.ndarray, recipe: SamplingSettings | None, version: int | None = None
    ) -> Iterator[Group]:
        """This rank's share of the prompts. Without a recipe, the responses that their rows hold."""
        if recipe:
            numbers, in_flight = self.deal(len(indices), len(indices), recipe)
        else:
            numbers, in_flight = self._ranks.share_out(len(indices)), _ROWS_IN_FLIGHT_TO_SCORE
        claimed = (prompts[indices[number]] for number in numbers)
        groups = (new_group(p.row, p, recipe) if recipe else _stored_group(p, prompts) for p in claimed)
        return self.new_pool(recipe).stream(groups, self._config.data.batch_size or in_flight, version)

    def _load_reward_model(self) -> None:
        if self._rewards:
            self._rewards.load_model()


def _stored_group(prompt: Prompt, prompts: PromptSet) -> Group:
    return Group(prompt.row, prompt, prompts.stored_samples(prompt))


def new_group(draw: int, prompt: Prompt, recipe: SamplingSettings) -> Group:
    return Group(draw, prompt, [Sample() for _ in range(recipe.n)])
