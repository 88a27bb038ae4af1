"""An episode grows one sample. It is the only place where tokens are appended, so their masks stay right."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from spmd_rl.records import Prompt, Sample
from spmd_rl.rollout.protocol import Engine, Request, Sampling
from spmd_rl.rollout.token_choice import derive_seed


@dataclass(frozen=True)
class Recipe:
    """How a set of prompts is sampled. Training and validation have one each."""

    n: int
    sampling: Sampling
    max_response_length: int
    max_total_length: int
    seed: int


class Episode:
    def __init__(self, engine: Engine, recipe: Recipe, prompt: Prompt, sample: Sample, draw: int, index: int) -> None:
        self.prompt, self.sample, self.draw, self.index = prompt, sample, draw, index
        self._engine, self._recipe = engine, recipe
        self._turn = 0

    @property
    def room(self) -> int:
        """Tokens that the response may still grow by."""
        limit = min(self._recipe.max_response_length, self._recipe.max_total_length - len(self.prompt.token_ids))
        return limit - len(self.sample.token_ids)

    async def generate(self, max_tokens: int | None = None) -> None:
        """Samples one turn, continuing from the exact ids so far."""
        sample, recipe = self.sample, self._recipe
        seed = derive_seed(recipe.seed, self.draw, self.index, self._turn)
        limit = min(self.room, max_tokens or self.room)
        turn = await self._engine.generate(
            Request(self.prompt.token_ids + sample.token_ids, limit, recipe.sampling, seed)
        )
        self._turn += 1
        count = len(turn.token_ids)
        sample.token_ids += turn.token_ids
        sample.mask += [1] * count
        sample.log_probs += turn.log_probs if recipe.sampling.log_probs else [math.nan] * count
        sample.weight_versions += [turn.weight_version] * count
        sample.finish_reason = turn.finish_reason


EpisodeFunction = Callable[[Episode], Awaitable[None]]


async def single_turn(episode: Episode) -> None:
    await episode.generate()
