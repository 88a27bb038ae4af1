"""An episode grows one sample. It is the only place where tokens are appended, so their masks stay right."""

import copy
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from spmd_rl.errors import OutOfRoom
from spmd_rl.models.chat import ChatFormat
from spmd_rl.rollout.backends.hf.token_choice import derive_seed
from spmd_rl.rollout.backends.protocol import Request, SamplingParams
from spmd_rl.rollout.gate import Gate
from spmd_rl.types import Group, Message


@dataclass(frozen=True)
class SamplingSettings:
    """How a set of prompts is sampled. Training and validation have one each."""

    n: int
    sampling: SamplingParams
    max_response_length: int
    max_total_length: int
    seed: int
    greedy_index: int | None = None  # the one sample of a group that is greedy


@dataclass
class Turn:
    token_ids: list[int]
    finish_reason: str  # "stop" or "length"
    _chat: ChatFormat

    @property
    def ends_turn(self) -> bool:
        """Whether the model itself ended its turn, rather than a stop string or a limit."""
        return bool(self.token_ids) and self.token_ids[-1] in self._chat.source.eos_token_ids

    @cached_property
    def text(self) -> str:
        """With any special tokens but the one that ended it."""
        return self._chat.source.decode(self.token_ids[: len(self.token_ids) - self.ends_turn])


class Episode:
    """docs/agents.md names the part of this that users' functions may rely on."""

    def __init__(self, gate: Gate, chat: ChatFormat, recipe: SamplingSettings, group: Group, index: int) -> None:
        self.prompt, self.sample, self.draw, self.index = group.prompt, group.samples[index], group.draw, index
        self.data_source, self.ground_truth = group.prompt.data_source, group.prompt.ground_truth
        self.chat, self._gate, self._recipe = chat, gate, recipe
        self.finish_reason = "stop"
        self._closed: list[Message] = []
        self._turn_start = 0  # where the assistant's open turn begins
        self._calls, self._is_sampling, self._is_turn_over = 0, False, False
        self._restored = len(self.sample.token_ids)  # the beginning of its first call, from a checkpoint

    @cached_property
    def extra_info(self) -> dict[str, Any]:
        return copy.deepcopy(self.prompt.extra_info)  # the group's other episodes have the same row

    @property
    def messages(self) -> list[Message]:
        """The whole conversation so far."""
        is_begun = len(self.sample.token_ids) > self._turn_start
        return copy.deepcopy(self.prompt.messages + self._closed + [self._open_turn()] * is_begun)

    @property
    def room(self) -> int:
        """Tokens that the response may still grow by."""
        limit = min(self._recipe.max_response_length, self._recipe.max_total_length - len(self.prompt.token_ids))
        return limit - len(self.sample.token_ids)

    async def generate(self, max_tokens: int | None = None, stop: str | Sequence[str] = ()) -> Turn:
        """Samples on from the exact ids so far. A pause of the pool only delays it."""
        self._need_open_turn()
        if max_tokens is not None and max_tokens < 1:
            raise ValueError(f"max_tokens must be at least 1, not {max_tokens}")
        start, self._restored = len(self.sample.token_ids) - self._restored, 0
        if start == len(self.sample.token_ids):
            self._need_room(1)
        end = min(len(self.sample.token_ids) + self.room, start + (max_tokens or self._recipe.max_response_length))
        self._is_sampling = True
        try:
            self.finish_reason = await self._sample_until(end, [stop] if isinstance(stop, str) else stop)
        finally:
            self._is_sampling = False
        turn = Turn(self.sample.token_ids[start:], self.finish_reason, self.chat)
        self._is_turn_over = turn.ends_turn and turn.finish_reason == "stop"
        return turn

    def add_messages(self, *messages: Message) -> None:
        """Ends the assistant's turn, adds the messages, and opens its next turn."""
        if len(self.sample.token_ids) == self._turn_start:
            raise ValueError("the assistant has not spoken yet: add messages in one call, or put them in the prompt")
        if odd := [message for message in messages if message["role"] not in ("user", "system", "tool")]:
            raise ValueError(f"a message's role must be user, system or tool, not {odd[0]['role']!r}")
        turn = self._open_turn()
        self._insert(self.chat.between_turns(self.sample.token_ids[-1], list(messages)))
        self._closed += [turn, *copy.deepcopy(messages)]
        self._turn_start, self._is_turn_over = len(self.sample.token_ids), False

    def add_text(self, text: str) -> None:
        """Adds to the assistant's open turn."""
        self._need_open_turn()
        self._insert(self.chat.plain_text(text))

    async def _sample_until(self, end: int, stop: Sequence[str]) -> str:
        sample, sampling, reason = self.sample, self._recipe.sampling, "abort"
        if self.index == self._recipe.greedy_index:
            sampling = replace(sampling, temperature=0)
        if stop:
            sampling = replace(sampling, stop=(*sampling.stop, *stop))
        seed = derive_seed(self._recipe.seed, self.draw, self.index, self._calls)
        self._calls += 1
        while reason == "abort" and (left := end - len(sample.token_ids)) > 0:
            part = await self._gate.generate(Request(self.prompt.token_ids + sample.token_ids, left, sampling, seed))
            log_probs = part.log_probs if sampling.log_probs else [math.nan] * len(part.token_ids)
            self._append(part.token_ids, 1, log_probs, part.weight_version)
            reason = part.finish_reason
        return "length" if reason == "abort" else reason

    def _need_open_turn(self) -> None:
        if self._is_turn_over:
            raise ValueError("the model has ended its turn (see `ends_turn`), so only add_messages can follow")

    def _open_turn(self) -> Message:
        return {"role": "assistant", "content": Turn(self.sample.token_ids[self._turn_start :], "", self.chat).text}

    def _insert(self, token_ids: list[int]) -> None:
        self._need_room(len(token_ids) + 1)  # and one to sample, or the model would never see them
        self._append(token_ids, 0, [0.0] * len(token_ids), self._gate.version or 0)

    def _need_room(self, tokens: int) -> None:
        if self._is_sampling:
            raise ValueError("an episode does one thing at a time: await `generate` first")
        if tokens > self.room:
            self.finish_reason = "length"
            raise OutOfRoom

    def _append(self, token_ids: list[int], mask: int, log_probs: list[float], version: int) -> None:
        self.sample.token_ids += token_ids
        self.sample.mask += [mask] * len(token_ids)
        self.sample.log_probs += log_probs
        self.sample.weight_versions += [version] * len(token_ids)


EpisodeFunction = Callable[[Episode], Awaitable[Any]]  # returns a reward, or None to leave that to the reward function


async def single_turn(episode: Episode) -> None:
    await episode.generate()
