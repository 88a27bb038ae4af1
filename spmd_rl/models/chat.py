"""A model's chat template, as the tokens that go around what the model samples."""

import re
import uuid
from functools import cached_property
from typing import Any

from spmd_rl.errors import UsageError
from spmd_rl.models.source import ModelSource
from spmd_rl.types import Message

# Letters and digits only, so that they pass through a template's trim and tojson; and new in each process.
_SAMPLED, _BREAK = (f"{name}{uuid.uuid4().hex}" for name in ("sampled", "break"))
_QUESTION: Message = {"role": "user", "content": "?"}


class ChatFormat:
    def __init__(self, source: ModelSource, options: dict[str, Any], tools: list[Any] | None = None) -> None:
        self.source = source
        self.tools = tools
        self._tokenizer = source.tokenizer
        self._options = options

    def render(self, messages: list[Message], tools: list[Any] | None = None, is_open: bool = True) -> str:
        """The conversation as text. An open one ends where the assistant's next turn begins."""
        options = {"add_generation_prompt": True, "tools": tools or self.tools, **self._options, "tokenize": False}
        if not is_open:
            options["add_generation_prompt"] = False
        return self._tokenizer.apply_chat_template(messages, **options)

    def between_turns(self, last_token: int | None, messages: list[Message]) -> list[int]:
        """The tokens that end the assistant's turn, say `messages`, and open its next turn.

        They are cut from the render of a stand-in conversation, since templates may rewrite earlier turns.
        """
        stand_in = [_QUESTION, {"role": "assistant", "content": _SAMPLED}]
        defused = [message | {"content": self._defused(message["content"])} for message in messages]
        ids = self._encode(self.render(stand_in + defused).partition(_SAMPLED)[2])
        is_ended = last_token in self.source.eos_token_ids
        return ids[1:] if is_ended and ids and ids[0] in self.source.eos_token_ids else ids

    def plain_text(self, text: str) -> list[int]:
        """The text's tokens. A special token's spelling in it stays ordinary text."""
        return self._encode(self._defused(text))

    def whole_conversation(self, messages: list[Message]) -> list[int]:
        """The conversation's tokens, for a model that judges it. No text in it can forge a turn."""
        defused = [message | {"content": self._defused(message["content"] or "")} for message in messages]
        return self._encode(self.render(defused, is_open=False))

    def assistant_turn(self, messages: list[Message], tools: list[Any] | None, replies: list[Message]) -> list[int]:
        """The last message as the model would have sampled it, up to its stop token."""
        before = self.render(messages[:-1], tools)
        after = self.render(messages, tools, is_open=False)
        if not after.startswith(before):
            raise ValueError("its generation prompt is not how it begins an assistant's turn")
        calls = messages[-1].get("tool_calls") or ()
        if any(call.get("function", call)["name"] not in after[len(before) :] for call in calls):
            raise ValueError("it ignores tool calls")
        ids = self._encode(after[len(before) :])
        stops = self.source.eos_token_ids
        if stops.isdisjoint(ids):  # some models stop on the token that opens the reply
            opening = self.between_turns(None, replies or [_QUESTION])
            return ids + ([token for token in opening[:1] if token in stops] or [self._tokenizer.eos_token_id])
        return ids[: next(place for place, token in enumerate(ids) if token in stops) + 1]

    def written_call(self, name: str) -> str:
        """How the template writes a call of that tool; empty if it does not."""
        call = {"type": "function", "function": {"name": name, "arguments": {}}}
        try:
            ids = self.assistant_turn([_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}], None, [])
        except Exception:
            return ""
        return self.source.decode(ids[:-1])

    def check_turns(self) -> None:
        """Refuses a template that could not show the model its tools, or their replies."""
        if not self._tokenizer.chat_template:
            raise UsageError("several turns need a chat template: set model.custom_chat_template")
        if not self.tools:
            return
        try:
            offer = self.render([_QUESTION])
            reply = self.source.decode(self.between_turns(None, [{"role": "tool", "content": "12345"}]))
        except Exception:  # Gemma's wants user and assistant to alternate
            offer = reply = ""
        if "12345" not in reply or not all(tool["function"]["name"] in offer for tool in self.tools):
            raise UsageError("the model's chat template ignores tools or their replies: set model.custom_chat_template")

    def _defused(self, text: str) -> str:
        """Marks a break inside each added token's spelling. The pieces are encoded apart, so they stay text."""
        return self._spellings.sub(lambda match: match[0] + _BREAK, text)

    def _encode(self, text: str) -> list[int]:
        # Each piece is encoded behind a special token, or some tokenizers would begin it with a space.
        lead = self._tokenizer.eos_token or ""
        pieces = self._tokenizer([lead + piece for piece in text.split(_BREAK)], add_special_tokens=False)
        return [token for ids in pieces["input_ids"] for token in ids[bool(lead) :]]

    @cached_property
    def _spellings(self) -> re.Pattern[str]:
        """Matches the first character of any added token, such as <|im_end|> or </tool_response>."""
        added = [token for token in self._tokenizer.get_added_vocab() if len(token) > 1 and token.strip()]
        return re.compile(f"(?=(?:{'|'.join(map(re.escape, added)) or '(?!)'})).", re.DOTALL)
