"""A model's chat template, as the tokens that go around what the model samples."""

import copy
import json
import re
import uuid
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any

from spmd_rl.errors import UsageError
from spmd_rl.images import MARK, Image
from spmd_rl.models.source import ModelSource
from spmd_rl.types import Message

# Letters and digits only, so that they pass through a template's trim and tojson; and new in each process.
_SAMPLED, PROBE, _BREAK = (f"{name}{uuid.uuid4().hex}" for name in ("sampled", "reply", "break"))
QUESTION: Message = {"role": "user", "content": "?"}
_ANSWER: Message = {"role": "assistant", "content": _SAMPLED}
_IMAGE_MARK = re.compile(f"({MARK[0]}(?:{_BREAK})?{MARK[1:]})")  # in SmolVLM it is a special token, so it gets a break
_LATE_SYSTEM = [QUESTION, _ANSWER, {"role": "system", "content": PROBE}, QUESTION]


def _as_parts(message: Message) -> Message:
    if not message.get("images"):
        return message | {"content": [{"type": "text", "text": message["content"] or ""}]}
    pieces = filter(None, _IMAGE_MARK.split(message["content"]))
    parts = [{"type": "image"} if _IMAGE_MARK.fullmatch(text) else {"type": "text", "text": text} for text in pieces]
    return {name: value for name, value in message.items() if name != "images"} | {"content": parts}


def _images(messages: list[Message]) -> list[Image]:
    return [image for message in messages for image in message.get("images", ())]


def _with_text_arguments(message: Message) -> Message:
    message = copy.deepcopy(message)
    for call in message.get("tool_calls") or ():
        function = call.get("function", call)
        if not isinstance(arguments := function.get("arguments", {}), str):
            function["arguments"] = json.dumps(arguments, ensure_ascii=False)
    return message


def _first_characters(tokens: Iterable[str]) -> re.Pattern[str]:
    spellings = [re.escape(token) for token in tokens if len(token) > 1 and token.strip()]
    return re.compile(f"(?=(?:{'|'.join(spellings) or '(?!)'})).", re.DOTALL)


def _with_breaks(value: Any, places: re.Pattern[str]) -> Any:
    """The value with a break after each such place, in any text that it holds."""
    if isinstance(value, dict):
        return {_with_breaks(name, places): _with_breaks(inner, places) for name, inner in value.items()}
    if isinstance(value, list):
        return [_with_breaks(inner, places) for inner in value]
    return places.sub(lambda match: match[0] + _BREAK, value) if isinstance(value, str) else value


class ChatFormat:
    def __init__(self, source: ModelSource, options: dict[str, Any], tools: list[Any] | None = None) -> None:
        self.source = source
        self.tools = tools
        self._tokenizer = source.tokenizer
        self._options = options

    def render(self, messages: list[Message], is_open: bool = True) -> str:
        """The conversation as text. An open one ends where the assistant's next turn begins."""
        options = {"add_generation_prompt": True, "tools": self.tools, **self._options, "tokenize": False}
        if not is_open:
            options["add_generation_prompt"] = False
        vision = self.source.expect_images() if (images := _images(messages)) else None
        messages = [_as_parts(each) if self._needs_parts or each.get("images") else each for each in messages]
        try:
            text = self._tokenizer.apply_chat_template(messages, **options)
        except TypeError:  # DeepSeek's templates take a call's arguments only as text
            text = self._tokenizer.apply_chat_template(list(map(_with_text_arguments, messages)), **options)
        return vision.expand(text, images) if vision else text

    def with_images(self, ids: list[int], messages: list[Message]) -> list[int]:
        """The ids of these messages' render, with their images in place."""
        return self.source.vision.attach(ids, images) if (images := _images(messages)) else ids

    def with_options(self, options: dict[str, Any]) -> "ChatFormat":
        """This format with more variables for the template, such as one row's `enable_thinking`."""
        changed = copy.copy(self)
        changed._options = self._options | options
        changed.tools = options.get("tools", self.tools)
        # These are slow to make, and hold for any options.
        changed._spellings = self._spellings
        changed._special_spellings = self._special_spellings
        changed._needs_parts = self._needs_parts
        return changed

    def between_turns(self, last_token: int | None, messages: list[Message], unused_prompt: str = "") -> list[int]:
        """The tokens that end the assistant's turn, say `messages`, and open its next turn, less `unused_prompt`.

        They are cut from the render of a stand-in conversation, since templates may rewrite earlier turns.
        """
        text = self._after(_ANSWER, messages)
        ids = self.with_images(self.encode(text.removesuffix(unused_prompt)), messages)
        if last_token not in self.source.eos_token_ids or not ids:
            return ids
        if ids[0] in self.source.eos_token_ids:
            return ids[1:]
        if len(self._closing) == 1 and ids[0] in self._tokenizer.added_tokens_decoder:
            return ids[1:]  # gpt-oss ends its earlier turns with another token than its last
        return ids[len(self._closing) :] if ids[: len(self._closing)] == self._closing else ids

    def can_follow(self, last_token: int, messages: list[Message]) -> bool:
        """Whether `between_turns` gives what the template would write for these messages."""
        if any(message["role"] == "system" for message in messages) and not self.shows(_LATE_SYSTEM, in_place=True):
            return False
        if len(stops := self.source.eos_token_ids) == 1 or last_token not in stops:
            return True
        # GLM stops on the token that opens the next turn, so there the model has said who comes next.
        is_expected = bool(messages) and self._opening(messages[0]["role"]) == last_token
        return is_expected or len({self._opening("user"), self._opening("tool")} - {None}) < 2

    def shows(self, messages: list[Message], in_place: bool = False) -> bool:
        """Whether the render of a stand-in conversation has its PROBE; with `in_place`, after the assistant's turn."""
        try:
            text = self.render(messages)
        except Exception:  # a template may raise anything
            return False
        return PROBE in (text.rpartition(_SAMPLED)[2] if in_place else text)

    def shows_late_system(self) -> bool:
        return self.shows(_LATE_SYSTEM)

    def after_calls(self, last_token: int, calls: list[Any], replies: list[Message], unused_prompt: str) -> list[int]:
        """As `between_turns`, also for templates that show a tool's reply only after its call."""
        probes = [reply | {"content": PROBE, "images": []} for reply in replies]
        with suppress(Exception):  # then the stand-in needs the calls
            if self._after(_ANSWER, probes).count(PROBE) >= len(replies):
                return self.between_turns(last_token, replies, unused_prompt)
        marked = [call | {"function": call["function"] | {"arguments": {"mark": _SAMPLED}}} for call in calls]
        stand_in = {"role": "assistant", "content": "", "tool_calls": marked}
        stop = self.source.decode([last_token])
        if self._after(stand_in, probes).partition(stop)[2].count(PROBE) < len(replies):
            raise ValueError("it ignores some of the messages between the assistant's turns")
        text = self._after(stand_in, replies).partition(stop)[2].removesuffix(unused_prompt)
        return self.with_images(self.encode(text), replies)

    def plain_text(self, text: str) -> list[int]:
        """The text's tokens. A special token's spelling in it stays ordinary text."""
        return self.encode(self._defused(text))

    def whole_conversation(self, messages: list[Message]) -> list[int]:
        """The conversation's tokens, for a model that judges it. No text in it can forge a turn. Images stay marks."""
        defused = [each | {"content": self._defused(each["content"] or ""), "images": []} for each in messages]
        return self.encode(self.render(defused, is_open=False))

    def as_plain_text(self, messages: list[Message]) -> list[Message]:
        """The messages, marked so that no text in them can forge a turn.

        The prompt and the assistant may spell added tokens such as <think>. Replies may not, as in `between_turns`.
        """
        roles = [message["role"] for message in messages]
        first_answer = roles.index("assistant") if "assistant" in roles else len(roles)
        return [
            message | {"content": self._defused(message["content"])}
            if place > first_answer and message["role"] != "assistant"
            else _with_breaks(message, self._special_spellings)
            for place, message in enumerate(messages)
        ]

    def with_plain_tools(self, tools: list[Any]) -> "ChatFormat":
        """This format with tools on offer whose descriptions cannot forge a turn."""
        return self.with_options({"tools": _with_breaks(tools, self._special_spellings) or None})

    def without_early_stops(self, text: str) -> str:
        """The text, marked so that a stop token's spelling before its end stays ordinary text."""
        for stop in self._tokenizer.convert_ids_to_tokens(sorted(self.source.eos_token_ids)):
            if stop and len(stop) > 1 and stop in text:
                text = re.sub(rf"(?={re.escape(stop)}\s*\S).", rf"\g<0>{_BREAK}", text)
        return text

    @cached_property
    def ignored_roles(self) -> set[str]:
        """The roles of instructions that the template leaves out of a prompt."""
        ignored = set()
        for role in ("system", "developer"):
            with suppress(Exception):  # a template that raises says so itself
                if _SAMPLED not in self.render([{"role": role, "content": _SAMPLED}, QUESTION]):
                    ignored.add(role)
        return ignored

    def check_turns(self) -> None:
        """Refuses a template that could not show the model its tools, or their replies."""
        if not self._tokenizer.chat_template:
            raise UsageError("several turns need a chat template: set model.custom_chat_template")
        if not self.tools:
            return
        try:
            offer = self.render([QUESTION])
            reply = self.source.decode(self.between_turns(None, [{"role": "tool", "content": "12345"}]))
        except Exception:  # Gemma's wants user and assistant to alternate
            offer = reply = ""
        if "12345" not in reply or not all(tool["function"]["name"] in offer for tool in self.tools):
            raise UsageError("the model's chat template ignores tools or their replies: set model.custom_chat_template")

    @cached_property
    def _closing(self) -> list[int]:
        """What ends an assistant's turn, up to its stop token. Some templates write more than that token."""
        ids = self.encode(self.render([QUESTION, _ANSWER], is_open=False).rpartition(_SAMPLED)[2])
        return next((ids[: place + 1] for place, token in enumerate(ids) if token in self.source.eos_token_ids), [])

    def _opening(self, role: str) -> int | None:
        """The stop token that the template writes between the assistant's turn and one of that role."""
        with suppress(Exception):
            first = self.encode(self._after(_ANSWER, [{"role": role, "content": "?"}]))[0]
            return first if first in self.source.eos_token_ids else None
        return None

    def _after(self, stand_in: Message, messages: list[Message]) -> str:
        """The render of `messages`, from the mark in the assistant's turn before them."""
        return self.render([QUESTION, stand_in, *self.as_plain_text([stand_in, *messages])[1:]]).rpartition(_SAMPLED)[2]

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether the template shows only content that is a list of parts, as some for images do."""

        def shows(messages: list[Message]) -> bool:
            try:
                return _SAMPLED in self._tokenizer.apply_chat_template(messages, tokenize=False)
            except Exception:  # the real render will say why
                return False

        probe = [{"role": "user", "content": _SAMPLED}]
        return not shows(probe) and shows(list(map(_as_parts, probe)))

    def _defused(self, text: str) -> str:
        """Marks a break inside each added token's spelling. The pieces are encoded apart, so they stay text."""
        return _with_breaks(text, self._spellings)

    def encode(self, text: str) -> list[int]:
        """The tokens of text from the middle of a render."""
        # Each piece is encoded behind a special token, or some tokenizers would begin it with a space.
        lead = self._tokenizer.eos_token or ""
        pieces = self._tokenizer([lead + piece for piece in text.split(_BREAK)], add_special_tokens=False)
        return [token for ids in pieces["input_ids"] for token in ids[bool(lead) :]]

    def encode_after(self, token: str, text: str) -> list[int]:
        """The tokens of a render's text that follows that added token, or that begins the render if it is empty."""
        first, has_more, rest = text.partition(_BREAK)
        ids = self._tokenizer.encode(token + first, add_special_tokens=False, verbose=False)[bool(token) :]
        return ids + self.encode(rest) if has_more else ids

    @cached_property
    def _spellings(self) -> re.Pattern[str]:
        """Matches the first character of any added token, such as <|im_end|> or </tool_response>."""
        return _first_characters(self._tokenizer.get_added_vocab())

    @cached_property
    def _special_spellings(self) -> re.Pattern[str]:
        added = self._tokenizer.added_tokens_decoder.values()
        return _first_characters(token.content for token in added if token.special)
