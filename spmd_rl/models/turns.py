"""A stored assistant's turn, written as the model would have sampled it under its chat template."""

import os
import re
import uuid
from functools import cache
from typing import Any, NamedTuple

from spmd_rl.console import warn
from spmd_rl.models.chat import QUESTION, ChatFormat
from spmd_rl.thoughts import REASONING_FIELDS
from spmd_rl.types import Message

_START, _CONTENT = (f"{name}{uuid.uuid4().hex}" for name in ("start", "content"))
_INLINE_THOUGHT = re.compile(r"(?:\s*<think>)?(.*?)</think>(.*)", re.DOTALL)
_CONTENT_PLACE = re.compile(rf"(?:<think>\s*)?(?:</think>\s*)?{_CONTENT}")
_warn_once = cache(warn)


class WrittenTurn(NamedTuple):
    unused_prompt: str  # the end of the generation prompt that this turn lacks, such as <think> before a plain answer
    token_ids: list[int]  # up to its stop token


def write_turn(chat: ChatFormat, messages: list[Message], replies: list[Message]) -> WrittenTurn:
    """The last message. Renders are compared only after the message before it, since templates rewrite earlier ones."""
    *history, previous, message = messages
    history.append(previous | {"content": previous["content"] + _START})
    _, is_shown, prompt = chat.render(history).rpartition(_START)
    if not is_shown:
        raise ValueError(f"it ignores messages with the role {previous['role']!r}")
    text = _turn_text(chat, history, message | {"content": chat.without_early_stops(message["content"])})
    shared = prompt
    if not text.startswith(prompt):
        shared = re.sub(r"<[^<>]*\Z", "", os.path.commonprefix([prompt, text]))  # noqa: RUF071 (never half a tag)
    return WrittenTurn(prompt[len(shared) :], _up_to_stop(chat, chat.encode(text[len(shared) :]), replies))


def written_call(chat: ChatFormat, name: str, arguments: dict[str, Any]) -> str:
    """How the template writes that call; empty if it does not."""
    call = {"id": "call00001", "type": "function", "function": {"name": name, "arguments": arguments}}
    try:
        turn = write_turn(chat, [QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}], [])
    except Exception:  # a template may raise anything
        return ""
    return chat.source.decode(turn.token_ids[:-1])


def _turn_text(chat: ChatFormat, history: list[Message], message: Message) -> str:
    """The template's own render, in the first form of the message that keeps its reasoning."""
    content = message["content"]
    inline = _INLINE_THOUGHT.fullmatch(content)
    stored = next((message[name] for name in REASONING_FIELDS if message.get(name)), "")
    if not isinstance(stored, str):
        raise ValueError(f"a message's reasoning must be text, not {type(stored).__name__}")
    thought = (stored or (inline[1] if inline else "")).strip()
    answer = inline[2].lstrip("\n") if inline and not stored else content
    forms = [message, message | {"content": answer} | dict.fromkeys(REASONING_FIELDS, thought)]
    for form in forms if thought else forms[:1]:
        text = _render(chat, history, form)
        has_two_thoughts = text.count("</think>") > max(1, content.count("</think>") + bool(stored))
        if _keeps(chat, history, form, text, thought) and answer.strip() in text and not has_two_thoughts:
            return text
    # The template drops reasoning from stored turns, though the model writes it: put it where the content goes.
    bare = {name: value for name, value in message.items() if name not in REASONING_FIELDS}
    spliced = _render(chat, history, bare | {"content": _CONTENT})
    if _CONTENT in spliced:
        whole = _thought_text(chat, thought) + content if stored else content
        return _CONTENT_PLACE.sub(lambda _: whole, spliced)
    if not message.get("tool_calls"):
        raise ValueError("it ignores what the assistant says")
    _warn_once("the chat template leaves out text that stands beside a tool call, so that text is not trained on")
    return text


def _keeps(chat: ChatFormat, history: list[Message], form: Message, text: str, thought: str) -> bool:
    """Whether the render holds the thought. A short one may be in it by chance, so a stand-in confirms it."""
    if not thought or thought not in text:
        return not thought
    texts = [name for name in ("content", *REASONING_FIELDS) if isinstance(form.get(name), str)]
    marked = {name: form[name].replace("</think>", f"{_CONTENT}</think>") for name in texts}
    marked |= {name: form[name] + _CONTENT for name in texts if name != "content"}
    return _CONTENT in _render(chat, history, form | marked)


def _thought_text(chat: ChatFormat, thought: str) -> str:
    if "<channel|>" in str(chat.source.tokenizer.chat_template):  # Gemma 4
        return f"<|channel>thought\n{thought}\n<channel|>"
    return f"<think>\n{thought}\n</think>\n\n"


def _render(chat: ChatFormat, history: list[Message], message: Message) -> str:
    """The render from the end of the history's last message."""
    text = chat.render([*history, message], is_open=False).rpartition(_START)[2]
    if any(call["function"]["name"] not in text for call in message.get("tool_calls") or ()):
        raise ValueError("it ignores tool calls")
    return text


def _up_to_stop(chat: ChatFormat, ids: list[int], replies: list[Message]) -> list[int]:
    stops = chat.source.eos_token_ids
    if stops.isdisjoint(ids):  # some models stop on the token that opens the reply
        opening = chat.between_turns(None, replies or [QUESTION])
        return ids + ([token for token in opening[:1] if token in stops] or [chat.source.tokenizer.eos_token_id])
    return ids[: next(place for place, token in enumerate(ids) if token in stops) + 1]
