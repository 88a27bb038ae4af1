"""Wires an engine and a scorer into a rollout pool. Training, validation, generate and eval all use it."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from spmd_rl.balance import ceildiv
from spmd_rl.config.schema import Config
from spmd_rl.console import say
from spmd_rl.data.prompts import PromptSet
from spmd_rl.parallel.loop import BackgroundLoop
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.parallel.status import status
from spmd_rl.pretrained.source import ModelSource
from spmd_rl.records import Group, Prompt, Sample
from spmd_rl.reward.scorer import Scorer
from spmd_rl.rollout.engines import max_sequences, start_engine
from spmd_rl.rollout.episode import EpisodeFunction, Recipe
from spmd_rl.rollout.pool import RolloutPool
from spmd_rl.rollout.protocol import Engine, EngineLimits
from spmd_rl.rollout.token_choice import derive_seed

_ROWS_IN_FLIGHT_TO_SCORE = 256


class Sampler:
    def __init__(self, config: Config, ranks: Ranks, is_graded: bool) -> None:
        """Starts the reward workers, which checks the reward function. The engine comes later."""
        self._config, self._ranks = config, ranks
        self.loop = BackgroundLoop(ranks.device)
        scorer = Scorer(config.reward) if is_graded else None
        if scorer:
            self.loop.run(scorer.start())
        self.pool = RolloutPool(self.loop, scorer.score if scorer else None)
        self._capacity = 0

    def start_engine(
        self,
        name: str,
        source: ModelSource,
        loads: Sequence[tuple[int, Recipe]],
        episode: EpisodeFunction,
        start: int,
        from_disk: bool,
    ) -> Engine:
        """`loads` has (prompts at once over all ranks, recipe). `start` keeps a resumed job off old randomness."""
        rollout, ranks = self._config.rollout, self._ranks
        busiest = max(ceildiv(prompts, ranks.size) * recipe.n for prompts, recipe in loads)
        self._capacity = min(busiest, max_sequences(rollout, name))
        limits = EngineLimits(self._capacity, max(recipe.max_total_length for _, recipe in loads))
        seed = derive_seed(self._config.trainer.seed, start, ranks.rank)
        if name == "sglang":
            say("starting SGLang, which takes a minute or two")
        with status.phase("start_engine"):
            engine = self.loop.run(start_engine(name, rollout, source, ranks.device, limits, seed, from_disk))
        decode = partial(source.decode, skip_special_tokens=rollout.skip_special_tokens)
        self.pool.attach(engine, episode, decode)
        return engine

    def sweep(self, prompts: PromptSet, indices: np.ndarray, recipe: Recipe | None) -> Iterator[Group]:
        """This rank's share of the prompts, taken as its engine has room. Without a recipe, their responses."""
        claimed = (prompts[indices[number]] for number in self._ranks.share_out(len(indices)))
        if recipe:
            groups = (new_group(prompt.row, prompt, recipe) for prompt in claimed)
            in_flight = ceildiv(2 * self._capacity, recipe.n)  # some wait in line, so that no slot stays empty
        else:
            groups = (Group(p.row, p, [Sample(text=text) for text in prompts.responses(p.row)]) for p in claimed)
            in_flight = _ROWS_IN_FLIGHT_TO_SCORE
        fair_share = ceildiv(len(indices), self._ranks.size)
        return self.pool.stream(groups, recipe, max(1, min(self._config.data.batch_size or in_flight, fair_share)))


def new_group(draw: int, prompt: Prompt, recipe: Recipe) -> Group:
    return Group(draw, prompt, [Sample() for _ in range(recipe.n)])
