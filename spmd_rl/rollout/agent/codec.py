"""Turns a call's conversation into tokens, and the sampled text into an assistant's message."""

import re
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

from spmd_rl.errors import OutOfRoom, UsageError
from spmd_rl.models.chat import PROBE, QUESTION, ChatFormat
from spmd_rl.models.turns import written_call
from spmd_rl.rollout.agent.parsers import PROBE_ARGUMENTS, Parser, ToolCall, choose_format
from spmd_rl.thoughts import REASONING_FIELDS, THOUGHT_END
from spmd_rl.types import Message

Encode = Callable[[str, str], list[int]]
_CHARACTERS_PER_TOKEN = 16  # few texts have more, so a longer one is measured by its start


class Codec:
    """One serves all episodes of a rank. Whatever the chat template refuses raises ValueError."""

    def __init__(self, chat: ChatFormat, call_format: str) -> None:
        self.source = chat.source
        self._chat = chat
        self._call_format = cache(lambda: choose_format(call_format, written_call(chat, "probe", PROBE_ARGUMENTS)))
        self._shows_tools = cache(lambda: _shows_tools(chat))
        self._shared_encode = lru_cache(maxsize=256)(chat.encode_after)  # for system prompts
        stops = filter(None, map(self.source.decode, ([token] for token in sorted(self.source.eos_token_ids))))
        added = self.source.tokenizer.get_added_vocab()
        # A model without marks of its own writes them only where the prompt asks, and the agent then wants to see them.
        self.has_thoughts = bool(THOUGHT_END.search(" ".join([str(self.source.tokenizer.chat_template), *added])))
        self._turn_ends = re.compile(f"({'|'.join(re.escape(stop) for stop in stops if stop in added) or '(?!)'})")

    def new_encoder(self) -> Encode:
        """An encoder that remembers one episode's turns, since each call sends them all again."""
        return cache(self._shared_encode)

    def prompt(self, messages: list[Message], tools: list[Any], limit: int, encode: Encode) -> list[int]:
        """The tokens of a whole conversation. One that is far over `limit` raises before it is all encoded."""
        if len(messages) > limit:
            raise OutOfRoom(too_long(f"{len(messages)} messages", limit))
        if any("images" in message for message in messages):
            self.source.expect_images()
        try:
            self._check(messages, tools)
            text = self._chat.with_plain_tools(tools).render(self._chat.as_plain_text(messages))
        except Exception as error:  # a template may raise anything
            raise ValueError(f"the chat template cannot write this call: {error}") from error
        text = text.encode(errors="replace").decode()  # a tokenizer refuses half of a character
        self._check_length(text, limit)
        parts = ["", *self._turn_ends.split(text), ""]  # turns and their ends alternate
        turns = zip(parts[::2], parts[1::2], parts[2::2], strict=False)
        ids = [token for before, turn, end in turns for token in encode(before, turn + end)]
        return self._chat.with_images(ids, messages)

    def continuation(
        self, last_token: int, answer: Message, messages: list[Message], tools: list[Any], limit: int
    ) -> list[int] | None:
        """The tokens that end a sampled answer's turn, say `messages`, and open the next.

        It is None where the template can write these messages only as part of a whole conversation, if at all.
        """
        self._check_length(" ".join(message["content"] for message in messages), limit)
        chat = self._chat.with_plain_tools(tools)
        try:
            self._check(messages, [])
            if not chat.can_follow(last_token, messages):
                return None
            if answer.get("tool_calls"):
                return chat.after_calls(last_token, answer["tool_calls"], messages, "")
            return chat.between_turns(last_token, messages)
        except Exception:  # `prompt` will say why, if it fails too
            return None

    def tool_calls(self, text: str, tools: list[Any]) -> tuple[str, list[ToolCall]]:
        """The text before the first call, and the calls, of a turn whose thought has been taken off."""
        parse = Parser(self._call_format(), tools)
        return parse.text_before_calls(text), parse(text)

    def as_text(self, message: Message) -> Message:
        """The message for a transcript, where an assistant's reasoning and calls are part of its content."""
        thought = f"<think>\n{message[REASONING_FIELDS[0]]}\n</think>\n\n" if REASONING_FIELDS[0] in message else ""
        calls = [written_call(self._chat, **call["function"]) for call in message.get("tool_calls", ())]
        content = thought + "\n".join(filter(None, (message["content"], *calls)))
        return {name: message[name] for name in ("role", "name", "images") if name in message} | {"content": content}

    def _check(self, messages: list[Message], tools: list[Any]) -> None:
        """Refuses what the template would leave out without a word."""
        if not self.source.tokenizer.chat_template:
            raise UsageError("the model has none. Set model.custom_chat_template")
        if ignored := self._chat.ignored_roles.intersection(message["role"] for message in messages):
            raise UsageError(f"it ignores {min(ignored)} messages")
        roles = [message["role"] for message in messages]
        if "system" in roles[1:] and not self._chat.shows_late_system():
            raise UsageError("it takes a system message only as the first")
        if (tools or "tool" in roles) and not self._shows_tools():
            raise UsageError("it ignores tools or their replies. Set model.custom_chat_template")
        if tools:
            self._call_format()

    def _check_length(self, text: str, limit: int) -> None:
        size = limit * _CHARACTERS_PER_TOKEN
        while size < len(text):
            if len(self._chat.encode(text[:size])) > 2 * limit:
                raise OutOfRoom(too_long(f"{len(text)} characters", limit))
            size *= 2


def _shows_tools(chat: ChatFormat) -> bool:
    def offering(name: str) -> ChatFormat:
        parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "?"}}, "required": []}
        function = {"name": name, "description": "?", "parameters": parameters}
        return chat.with_plain_tools([{"type": "function", "function": function}])

    call = {"id": "call00001", "type": "function", "function": {"name": "probe", "arguments": PROBE_ARGUMENTS}}
    reply = {"role": "tool", "name": "probe", "tool_call_id": call["id"], "content": PROBE}
    exchange = [QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}, reply]
    return offering(PROBE).shows([QUESTION]) and offering("probe").shows(exchange)


def too_long(size: str, limit: int) -> str:
    """The wording holds the phrases by which agent libraries know this error from OpenAI and Anthropic."""
    return f"prompt is too long: it has {size}, and this model's maximum context length is {limit} tokens"
