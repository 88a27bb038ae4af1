"""An episode grows one trajectory. It is the only place where tokens are appended, so their masks stay right."""

import copy
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from spmd_rl.errors import OutOfRoom
from spmd_rl.models.chat import ChatFormat
from spmd_rl.rollout.backends.protocol import Request, derive_seed
from spmd_rl.rollout.gate import Gate
from spmd_rl.rollout.read_only import read_only, refuse_edit
from spmd_rl.rollout.settings import SamplingSettings
from spmd_rl.thoughts import opens_thought
from spmd_rl.types import Group, Message, Sequence

_OPENING_TOKENS = 32  # of a turn's prompt: enough to hold a thought's mark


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
        """The text, with any special tokens but the one that ended it."""
        return self._chat.source.decode(self.token_ids[: len(self.token_ids) - self.ends_turn])


class Episode:
    """What an episode function is given. docs/agents.md names the part that users may rely on."""

    def __init__(self, gate: Gate, chat: ChatFormat, settings: SamplingSettings, group: Group, index: int) -> None:
        self.task = group.task
        self.data_source = group.task.data_source
        self.ground_truth = group.task.ground_truth
        self.draw = group.draw
        self.index = index
        self.trajectory = group.trajectories[index]
        self.sequence = self.trajectory.sequences[0]
        self.chat = chat
        self.finish_reason = "stop"
        self.engine_error: Exception | None = None  # ends the job, even if the episode catches it
        self._gate = gate
        self._settings = settings
        self._max_length = len(group.prompt_ids) + settings.room(len(group.prompt_ids))
        self._closed: list[Message] = []
        self._turn_start = len(group.prompt_ids)  # where the assistant's open turn begins
        self._restored = len(self.sequence) - self._turn_start  # tokens of its first call, from a checkpoint
        self._calls = 0
        self._is_sampling = False
        self._is_turn_over = False

    @cached_property
    def extra_info(self) -> dict[str, Any]:
        return copy.deepcopy(self.task.extra_info)  # the group's other episodes have the same task

    @cached_property
    def row(self) -> dict[str, Any]:
        return copy.deepcopy(self.task.row)

    @property
    def messages(self) -> list[Message]:
        """The whole conversation so far. An edit raises, as it would not reach the tokens."""
        return read_only(self.transcript())

    @messages.setter
    def messages(self, messages: list[Message]) -> None:
        refuse_edit()

    def transcript(self) -> list[Message]:
        """A copy of the whole conversation so far."""
        open_turn = [self._open_turn()] if len(self.sequence) > self._turn_start else []
        return copy.deepcopy(self.task.messages + self._closed + open_turn)

    @property
    def room(self) -> int:
        """Tokens that the response may still grow by."""
        return self._max_length - len(self.sequence)

    async def generate(self, max_tokens: int | None = None, stop: str | Iterable[str] = ()) -> Turn:
        """Samples on from the exact ids so far. A pause of the pool only delays it."""
        self._need_open_turn()
        if max_tokens is not None and max_tokens < 1:
            raise ValueError(f"max_tokens must be at least 1, not {max_tokens}")
        start = len(self.sequence) - self._restored
        if not self._restored:
            self._need_room(1)
        self._restored = 0
        opening = self.sequence.token_ids[max(0, self._turn_start - _OPENING_TOKENS) : self._turn_start]
        self.trajectory.starts_in_thought = opens_thought(self.chat.source.decode(opening))
        end = min(self._max_length, start + (max_tokens or self._max_length))
        self._is_sampling = True
        try:
            self.finish_reason = await self._sample_until(start, end, [stop] if isinstance(stop, str) else stop)
        except Exception as error:
            self.engine_error = error
            raise
        finally:
            self._is_sampling = False
        turn = Turn(self.sequence.token_ids[start:], self.finish_reason, self.chat)
        self._is_turn_over = turn.ends_turn and turn.finish_reason == "stop"
        return turn

    def add_messages(self, *messages: Message) -> None:
        """Ends the assistant's turn, adds the messages, and opens its next turn."""
        if len(self.sequence) == self._turn_start:
            raise ValueError("the assistant has not spoken yet: add messages in one call, or put them in the prompt")
        if odd := [message for message in messages if message["role"] not in ("user", "system", "tool")]:
            raise ValueError(f"a message's role must be user, system or tool, not {odd[0]['role']!r}")
        turn = self._open_turn()
        self._insert(self.chat.between_turns(self.sequence.token_ids[-1], list(messages)))
        self._closed += [turn, *copy.deepcopy(messages)]
        self._turn_start = len(self.sequence)
        self._is_turn_over = False

    def add_text(self, text: str) -> None:
        """Adds to the assistant's open turn."""
        self._need_open_turn()
        self._insert(self.chat.plain_text(text))

    async def _sample_until(self, start: int, end: int, stop: Iterable[str]) -> str:
        params = self._settings.params
        if self.index == self._settings.greedy_index:
            params = replace(params, temperature=0)
        if stop:
            params = replace(params, stop=(*params.stop, *stop))
        seed = derive_seed(self._settings.seed, self.draw, self.index, self._calls)
        self._calls += 1
        while (left := end - len(self.sequence)) > 0:
            completion = await self._gate.generate(Request(list(self.sequence.token_ids), left, params, seed))
            if (count := self._stop_across_pause(start, completion.tokens.token_ids, params.stop)) is not None:
                self.sequence.extend(completion.tokens[:count])
                return "stop"
            self.sequence.extend(completion.tokens)
            if completion.finish_reason != "abort":
                return completion.finish_reason
        return "length"

    def _stop_across_pause(self, start: int, new: list[int], stops: tuple[str, ...]) -> int | None:
        """How many new tokens complete a stop string that began before a pause, which the engine cannot see."""
        if not stops or len(self.sequence) == start:
            return None
        reach = max(len(stop.encode()) for stop in stops)  # a token is at least a byte
        before = self.sequence.token_ids[max(start, len(self.sequence) - reach - 1) :]
        for count in range(min(reach, len(new)) + 1):
            text = self.chat.source.decode(before + new[:count])
            if any(stop in text for stop in stops):
                return count
        return None

    def _need_open_turn(self) -> None:
        if self._is_turn_over:
            raise ValueError("the model has ended its turn (see `ends_turn`), so only add_messages can follow")

    def _open_turn(self) -> Message:
        return {"role": "assistant", "content": Turn(self.sequence.token_ids[self._turn_start :], "", self.chat).text}

    def _insert(self, token_ids: list[int]) -> None:
        count = len(token_ids)
        self._need_room(count + 1)  # and one to sample, or the model would never see them
        version = self._gate.version or 0
        self.sequence.extend(Sequence(token_ids, log_probs=[0.0] * count, weight_version=[version] * count))

    def _need_room(self, tokens: int) -> None:
        if self._is_sampling:
            raise ValueError("an episode does one thing at a time: await `generate` first")
        if tokens > self.room:
            self.finish_reason = "length"
            raise OutOfRoom


EpisodeFunction = Callable[[Episode], Awaitable[Any]]  # returns a reward, or None to leave that to the reward function


async def single_turn(episode: Episode) -> None:
    await episode.generate()
