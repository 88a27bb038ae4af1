"""What an episode function is given: ways to grow one trajectory, turn by turn or call by call."""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from spmd_rl.errors import OutOfRoom
from spmd_rl.models.chat import ChatFormat
from spmd_rl.rollout.agent.calls import Calls, ChatRequest
from spmd_rl.rollout.agent.conversation import with_images_read
from spmd_rl.rollout.gate import Gate
from spmd_rl.rollout.read_only import read_only, refuse_edit
from spmd_rl.rollout.sampler import Sampler
from spmd_rl.rollout.settings import SamplingSettings
from spmd_rl.thoughts import OPENING_TOKENS, opens_thought
from spmd_rl.types import Group, Message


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
    """docs/agents.md names the part that users may rely on."""

    # A custom episode is given these.
    calls: Calls | None = None
    loop: asyncio.AbstractEventLoop | None = None
    connect: Callable[[], tuple[str, str]]  # returns the endpoint's URL and this episode's key

    def __init__(self, gate: Gate, chat: ChatFormat, settings: SamplingSettings, group: Group, index: int) -> None:
        self.task = group.task
        self.data_source = group.task.data_source
        self.ground_truth = group.task.ground_truth
        self.draw = group.draw
        self.index = index
        self.trajectory = group.trajectories[index]
        self.sequence = self.trajectory.sequences[0]
        self.chat_format = chat
        self.finish_reason = "stop"
        self.sampler = Sampler(gate, chat.source, settings, group.draw, index)
        self.time_limit = gate.clock.limit  # an `asyncio.timeout` that stands still during updates
        self._gate = gate
        self._max_length = len(group.prompt_ids) + settings.room(len(group.prompt_ids))
        self._closed: list[Message] = []
        self._turn_start = len(group.prompt_ids)  # where the assistant's open turn begins
        self._restored = len(self.sequence) - self._turn_start  # tokens of its first call, from a checkpoint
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
        return self._max_length - len(self.sequence) - (self.calls.sampled if self.calls else 0)

    @property
    def base_url(self) -> str:
        return f"{self.anthropic_base_url}/v1"

    @property
    def anthropic_base_url(self) -> str:
        return self.connect()[0]

    @property
    def api_key(self) -> str:
        return self.connect()[1]

    async def chat(
        self,
        messages: list[Message],
        tools: list[Any] | None = None,
        max_tokens: int | None = None,
        stop: str | Iterable[str] = (),
    ) -> Message:
        """Samples an answer to any conversation, as an assistant's message in OpenAI's form."""
        assert self.calls
        self._need_own_loop()
        await asyncio.sleep(0)  # or an agent that retries a refused call would hold the loop for good
        request = ChatRequest.read(messages, tools, max_tokens, stop if isinstance(stop, str) else list(stop or ()))
        return copy.deepcopy(self.calls.accept(await self.calls.sample(request)).message)

    async def generate(self, max_tokens: int | None = None, stop: str | Iterable[str] = ()) -> Turn:
        """Samples on from the exact ids so far. A pause of the pool only delays it."""
        self._need_own_loop()
        self._need_open_turn()
        if max_tokens is not None and max_tokens < 1:
            raise ValueError(f"max_tokens must be at least 1, not {max_tokens}")
        start = len(self.sequence) - self._restored
        if not self._restored:
            self._need_room(1)
        self._restored = 0
        opening = self.sequence.token_ids[max(0, self._turn_start - OPENING_TOKENS) : self._turn_start]
        self.trajectory.starts_in_thought = opens_thought(self.chat_format.source.decode(opening))
        end = min(len(self.sequence) + self.room, start + (max_tokens or self._max_length))
        stops = [stop] if isinstance(stop, str) else stop
        self._is_sampling = True
        try:
            self.finish_reason = await self.sampler.sample(self.sequence, start, end, stops)
        finally:
            self._is_sampling = False
        turn = Turn(self.sequence.token_ids[start:], self.finish_reason, self.chat_format)
        self._is_turn_over = turn.ends_turn and turn.finish_reason == "stop"
        return turn

    def add_messages(self, *messages: Message) -> None:
        """Ends the assistant's turn, adds the messages, and opens its next turn."""
        if len(self.sequence) == self._turn_start:
            raise ValueError("the assistant has not spoken yet: add messages in one call, or put them in the prompt")
        if odd := [message for message in messages if message["role"] not in ("user", "system", "tool")]:
            raise ValueError(f"a message's role must be user, system or tool, not {odd[0]['role']!r}")
        messages = tuple(map(with_images_read, messages))
        turn = self._open_turn()
        self._insert(self.chat_format.between_turns(self.sequence.token_ids[-1], list(messages)))
        self._closed += [turn, *copy.deepcopy(messages)]
        self._turn_start = len(self.sequence)
        self._is_turn_over = False

    def add_text(self, text: str) -> None:
        """Adds to the assistant's open turn."""
        self._need_open_turn()
        self._insert(self.chat_format.plain_text(text))
        if (place := len(self.task.messages) + len(self._closed)) not in self.trajectory.given_turns:
            self.trajectory.given_turns.append(place)

    def _need_own_loop(self) -> None:
        if self.loop not in (None, asyncio.get_running_loop()):
            raise ValueError("await this on the episode's own event loop. In a thread, give a client episode.base_url")

    def _need_open_turn(self) -> None:
        if not self.sequence:
            raise ValueError("the task has no prompt to go on from: set data.prompt_key, or use episode.chat")
        if self._is_turn_over:
            raise ValueError("the model has ended its turn (see `ends_turn`), so only add_messages can follow")

    def _open_turn(self) -> Message:
        return {
            "role": "assistant",
            "content": Turn(self.sequence.token_ids[self._turn_start :], "", self.chat_format).text,
        }

    def _insert(self, token_ids: list[int]) -> None:
        self._need_room(len(token_ids) + 1)  # and one to sample, or the model would never see them
        self.sequence.extend(self.sampler.context(token_ids))

    def _need_room(self, tokens: int) -> None:
        if self._is_sampling:
            raise ValueError("an episode does one thing at a time: await `generate` first")
        if tokens > self.room:
            self.finish_reason = "length"
            raise OutOfRoom


EpisodeFunction = Callable[[Episode], Awaitable[Any]]  # returns a reward, or None to leave that to the reward function


async def single_turn(episode: Episode) -> None:
    await episode.generate()
