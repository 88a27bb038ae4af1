"""An episode grows one sample. It is the only place where tokens are appended, so their masks stay right."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from spmd_rl.records import Prompt, Sample
from spmd_rl.rollout.gate import Gate
from spmd_rl.rollout.protocol import Request, Sampling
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
    def __init__(self, gate: Gate, recipe: Recipe, prompt: Prompt, sample: Sample, draw: int, index: int) -> None:
        self.prompt, self.sample, self.draw, self.index = prompt, sample, draw, index
        self._gate, self._recipe = gate, recipe
        self._turn = self._turn_start = 0

    @property
    def room(self) -> int:
        """Tokens that the response may still grow by."""
        limit = min(self._recipe.max_response_length, self._recipe.max_total_length - len(self.prompt.token_ids))
        return limit - len(self.sample.token_ids)

    async def generate(self, max_tokens: int | None = None) -> None:
        """Samples one turn, continuing from the exact ids so far. A pause of the pool only delays it."""
        sample, recipe = self.sample, self._recipe
        seed = derive_seed(recipe.seed, self.draw, self.index, self._turn)
        end = min(len(sample.token_ids) + self.room, self._turn_start + (max_tokens or recipe.max_response_length))
        reason = "abort"
        while reason == "abort" and (left := end - len(sample.token_ids)) > 0:
            part = await self._gate.generate(
                Request(self.prompt.token_ids + sample.token_ids, left, recipe.sampling, seed)
            )
            count, reason = len(part.token_ids), part.finish_reason
            sample.token_ids += part.token_ids
            sample.mask += [1] * count
            sample.log_probs += part.log_probs if recipe.sampling.log_probs else [math.nan] * count
            sample.weight_versions += [part.weight_version] * count
        sample.finish_reason = "length" if reason == "abort" else reason
        self._turn, self._turn_start = self._turn + 1, len(sample.token_ids)


EpisodeFunction = Callable[[Episode], Awaitable[None]]


async def single_turn(episode: Episode) -> None:
    await episode.generate()
