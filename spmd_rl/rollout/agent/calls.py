"""One episode's chat calls. A call that continues an earlier one extends its sequence; any other begins a new one."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from spmd_rl.errors import OutOfRoom
from spmd_rl.rollout.agent.codec import Codec, too_long
from spmd_rl.rollout.agent.conversation import digests, expect, read_messages, read_tools, without_thought
from spmd_rl.rollout.sampler import Sampler
from spmd_rl.thoughts import OPENING_TOKENS, opens_thought, split_thought
from spmd_rl.types import Message, Sequence, Trajectory

_MOST_STOPS = 64
_LONGEST_STOP = 256
_MOST_REFUSALS = 1000  # in a row: the agent tries again without end


@dataclass(frozen=True)
class ChatRequest:
    messages: list[Message]
    tools: list[Any]
    max_tokens: int | None
    stop: list[str]
    reads_calls: bool = True
    shows_reasoning: bool = True

    @classmethod
    def read(cls, messages: Any, tools: Any, max_tokens: Any, stop: Any, **options: bool) -> "ChatRequest":
        """A request from arguments in OpenAI's form. A bad one raises ValueError."""
        if max_tokens is not None and expect(max_tokens, int, "max_tokens") < 1:
            raise ValueError(f"max_tokens must be at least 1, not {max_tokens}")
        stop = [stop] if isinstance(stop, str) else expect(stop or [], list, "stop")
        if len(stop) > _MOST_STOPS or any(len(expect(each, str, "a stop").encode()) > _LONGEST_STOP for each in stop):
            raise ValueError(f"stop may hold {_MOST_STOPS} strings of up to {_LONGEST_STOP} bytes")
        return cls(read_messages(messages), read_tools(tools), max_tokens, list(filter(None, stop)), **options)


@dataclass(frozen=True)
class Answer:
    message: Message  # in OpenAI's form
    finish_reason: str  # "stop", "length" or "tool_calls"
    stop: str | None  # the request's stop string that ended it
    prompt_tokens: int
    completion_tokens: int


@dataclass(eq=False)
class Call:
    request: ChatRequest
    digests: list[bytes]  # of its conversation, after each message
    parent: "Call | None"  # the call that it continues
    sequence: Sequence  # its own until it is accepted, and then perhaps its parent's
    start: int  # of its answer, in `sequence`
    known_refusal: OutOfRoom | None  # the one that the agent could have got over by making this call
    end: int = 0
    finish_reason: str = ""
    text: str = ""  # as sampled
    answer: Answer | None = None


class Calls:
    """A call is sampled and then accepted. Only an accepted one is trained on, so one that nobody waited for is not."""

    def __init__(self, sampler: Sampler, codec: Codec, trajectory: Trajectory) -> None:
        self.last: Call | None = None  # that was accepted
        self.refusal: OutOfRoom | None = None  # unless a call that began after it was accepted
        self.sampled = 0
        self.give_up: Callable[[], None] = lambda: None  # ends the episode
        self._refusals = 0
        self._sampler = sampler
        self._codec = codec
        self._encode = codec.new_encoder()
        self._trajectory = trajectory
        self._own = trajectory.sequences[0]  # that of `Episode.generate`
        self._own_prompt = len(self._own)
        self._kept: list[Call] = []  # the first call of each sequence
        self._open: list[Call] = []
        self._answered: dict[bytes, list[Call]] = {}  # by the digest of the conversation with its answer
        self._is_sampled: dict[str, bool] = {}  # of each assistant's message, where it first appeared
        self._counts = dict.fromkeys(("chat/calls", "chat/refused", "chat/malformed"), 0)
        self._tool_calls = 0
        self._is_over = False

    async def sample(self, request: ChatRequest) -> Call:
        """Raises ValueError if the chat template refuses the request, and OutOfRoom if it does not fit."""
        call = self._begin(request)
        room = min(self._room(), self._sampler.settings.max_total_length - call.start)
        self._open.append(call)
        self._publish()
        try:
            if not self._sampler.calls and len(self._open) == 1:
                await self._sampler.share_prompt(call.sequence.token_ids)
            end = call.start + min(room, request.max_tokens or room)
            call.finish_reason = await self._sampler.sample(call.sequence, call.start, end, request.stop)
        except BaseException:
            self._open.remove(call)
            self._publish()
            raise
        return call

    def accept(self, call: Call) -> Answer:
        """Makes the call part of the trajectory, once however often it is asked."""
        if call.answer:
            return call.answer
        room = self._room()
        self._open.remove(call)
        if len(call.sequence) - call.start > room:  # calls that ran beside it used the rest
            call.sequence = call.sequence[: call.start + room]
            call.finish_reason = "length"
        call.end = len(call.sequence)
        call.answer = self._answer(call)
        if call.parent and len(call.parent.sequence) == call.parent.end:
            call.parent.sequence.routed_experts[-1] = call.sequence.routed_experts[call.parent.end - 1]
            call.parent.sequence.extend(call.sequence[call.parent.end :])
            call.sequence = call.parent.sequence
        else:
            self._kept.append(call)
        self._remember(call, read_messages([call.answer.message])[0])
        self._counts["chat/calls"] += 1
        self.sampled += call.end - call.start
        if self.last:  # or the memory would grow with the square of the turns
            self.last.request = replace(self.last.request, messages=[], tools=[])
            self.last.digests = []
        self.last = call
        self._refusals = 0
        if self.refusal is call.known_refusal:
            self.refusal = None
        self._publish()
        return call.answer

    def end(self) -> None:
        """Drops the calls that are still open, and describes the others in the trajectory."""
        self._is_over = True
        trajectory = self._trajectory
        trajectory.sequences = [self._own, *(call.sequence for call in self._kept)]
        if self._kept and len(self._own) == self._own_prompt:
            del trajectory.sequences[0]
            trajectory.prompt_length = self._kept[0].start
        if self.last or self.refusal:
            trajectory.metrics |= self._counts | {"chat/sequences": len(trajectory.sequences)}

    def transcript(self) -> list[Message]:
        """The last call's conversation and its answer. Each answer that came back unchanged is shown as sampled."""
        assert self.last
        return [
            {"role": "assistant", "content": calls[0].text}
            if (calls := self._answered.get(digest))
            else self._codec.as_text(message)
            for message, digest in zip(self.last.request.messages, self.last.digests, strict=True)
        ] + [{"role": "assistant", "content": self.last.text}]

    def given_turns(self) -> list[int]:
        """The places in `transcript` of the assistant's messages that the agent wrote or changed."""
        assert self.last
        pairs = enumerate(zip(self.last.request.messages, self.last.digests, strict=True))
        return [
            place
            for place, (said, digest) in pairs
            if said["role"] == "assistant"
            and not (digest in self._answered or self._is_sampled.get(without_thought(said)))
        ]

    def response(self) -> list[int]:
        """The last call's sequence, from the first answer in it."""
        assert self.last
        sequence = self.last.sequence
        return sequence.token_ids[sequence.loss_mask.index(1) :]

    def _remember(self, call: Call, answer: Message) -> None:
        [digest] = digests(call.digests[-1], [answer])
        self._answered.setdefault(digest, []).append(call)
        if not self.last:  # an example in the first prompt may equal a later answer
            examples = (said for said in call.request.messages if said["role"] == "assistant")
            self._is_sampled = dict.fromkeys(map(without_thought, examples), False)
        self._is_sampled.setdefault(without_thought(answer), True)

    def _begin(self, request: ChatRequest) -> Call:
        limit = self._sampler.settings.max_total_length
        seen = list(digests(json.dumps(request.tools, sort_keys=True).encode(), request.messages))
        try:
            parent, ids = self._context(request, seen, limit)
        except OutOfRoom as error:
            self._refuse(str(error))
        if len(ids) >= limit:
            self._refuse(too_long(f"{len(ids)} tokens", limit))
        sequence = self._sampler.context(ids)
        if parent:
            sequence.routed_experts[: parent.end] = parent.sequence.routed_experts[: parent.end]
        return Call(request, seen, parent, sequence, len(ids), self.refusal)

    def _context(self, request: ChatRequest, seen: list[bytes], limit: int) -> tuple[Call | None, list[int]]:
        """The latest call that the request continues, if any, and the ids to sample after."""
        place = next((place for place in reversed(range(len(seen))) if seen[place] in self._answered), None)
        if place is not None:
            parent = max(self._answered[seen[place]], key=lambda call: len(call.sequence) == call.end)
            ids = parent.sequence.token_ids[: parent.end]
            answer, *later = request.messages[place:]
            if between := self._codec.continuation(ids[-1], answer, later, request.tools, limit):
                return parent, ids + between
        return None, self._codec.prompt(request.messages, request.tools, limit, self._encode)

    def _room(self) -> int:
        """The tokens that the episode may still sample, which are at least 1."""
        if self._is_over:
            raise ValueError("this episode has ended")
        most = self._sampler.settings.max_response_length
        if (room := most - self.sampled - (len(self._own) - self._own_prompt)) < 1:
            self._refuse(f"this episode has sampled all of its {most} tokens (data.max_response_length)")
        return room

    def _refuse(self, reason: str) -> NoReturn:
        self._counts["chat/refused"] += 1
        self._refusals += 1
        if self._refusals == _MOST_REFUSALS and not self._is_over:
            self.give_up()
        self.refusal = OutOfRoom(reason)
        raise self.refusal

    def _publish(self) -> None:
        """Open calls are shown too, since the age of their tokens decides which step must wait for them."""
        if not self._is_over:
            self._trajectory.sequences = [self._own, *(call.sequence for call in (*self._kept, *self._open))]

    def _answer(self, call: Call) -> Answer:
        request = call.request
        source = self._codec.source
        ids = call.sequence.token_ids[call.start :]
        call.text = source.decode(ids[:-1] if ids[-1] in source.eos_token_ids else ids)
        stop = min((stop for stop in request.stop if stop in call.text), key=call.text.index, default=None)
        opening = source.decode(call.sequence.token_ids[max(0, call.start - OPENING_TOKENS) : call.start])
        self._trajectory.starts_in_thought = opens_thought(opening)
        text = call.text.partition(stop)[0] if stop else call.text
        in_thought = self._trajectory.starts_in_thought
        thought, text = split_thought(text, in_thought) if in_thought or self._codec.has_thoughts else ("", text)
        message = {"role": "assistant"} | self._content(text, request)
        if thought and request.shows_reasoning:
            message["reasoning_content"] = thought
        has_calls = "tool_calls" in message and call.finish_reason == "stop"
        return Answer(message, "tool_calls" if has_calls else call.finish_reason, stop, call.start, len(ids))

    def _content(self, text: str, request: ChatRequest) -> Message:
        """Calls of which one cannot be read stay text, so that the agent sees what the model wrote."""
        before, calls = (
            self._codec.tool_calls(text, request.tools) if request.tools and request.reads_calls else ("", [])
        )
        is_malformed = any(call.problem for call in calls)
        self._counts["chat/malformed"] += is_malformed
        if is_malformed or not calls:
            return {"content": text}
        written = []
        for call in calls:
            self._tool_calls += 1
            function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
            # Mistral's templates take only ids of 9 letters and digits.
            written.append({"id": f"call{self._tool_calls:05}", "type": "function", "function": function})
        return {"content": before.strip() or None, "tool_calls": written}
