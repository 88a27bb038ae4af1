"""A call's messages and tools in one checked form, so that two spellings of one conversation are seen as equal."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import PIL.Image

from spmd_rl.images import MARK, Image, content_of
from spmd_rl.thoughts import REASONING_FIELDS, split_thought
from spmd_rl.types import Message

_ROLES = {"developer": "system", "function": "tool"} | {role: role for role in ("system", "user", "assistant", "tool")}
_KINDS = {str: "text", list: "a list", dict: "an object", int: "a whole number", bool: "true or false"}


def expect(value: Any, kind: type, name: str) -> Any:
    """Returns the value, or raises ValueError if it is of another type."""
    if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        raise ValueError(f"{name} must be {_KINDS[kind]}, not {value!r:.60}")
    return value


def read_messages(given: Any) -> list[Message]:
    """Messages in OpenAI's form as chat templates take them: content is text, and a call's arguments are a dict."""
    if not expect(given, list, "messages"):
        raise ValueError("messages must not be empty")
    messages = [_message(message, f"messages[{number}]") for number, message in enumerate(given)]
    names: dict[str, str] = {}
    for message in messages:  # some templates print the name of the tool that replied
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        if message["role"] == "tool":
            message.setdefault("name", names.get(message["tool_call_id"], "unknown"))
    return messages


def read_tools(given: Any) -> list[dict[str, Any]]:
    tools = []
    for number, tool in enumerate(expect(given or [], list, "tools")):
        name = f"tools[{number}]"
        function = expect(expect(tool, dict, name).get("function"), dict, f"{name}.function")
        expect(function.get("name"), str, f"{name}.function.name")
        expect(function.get("parameters") or {}, dict, f"{name}.function.parameters")
        tools.append({"type": "function", "function": function})
    return tools


def read_text(content: Any, name: str) -> str:
    """The text of a content, which may be a list of parts."""
    if isinstance(content, list):
        return "\n".join(_part(part, f"{name}[{number}]") for number, part in enumerate(content))
    text = "" if content is None else expect(content, str, name)
    return text.encode(errors="replace").decode()  # a tokenizer refuses half of a character


def read_content(message: Message, name: str) -> Message:
    """The message's `content` as text, and any `images`: those of its parts, or those that it has for its marks."""
    content = message.get("content")
    if isinstance(content, list):
        named = ((part, f"{name}.content[{number}]") for number, part in enumerate(content))
        return content_of([read_image(*each) if is_image_part(each[0]) else _part(*each) for each in named])
    text = read_text(content, f"{name}.content")
    if not (images := expect(message.get("images") or [], list, f"{name}.images")):
        return {"content": text}
    if text.count(MARK) != len(images):
        raise ValueError(f"{name} has {text.count(MARK)} {MARK} marks, and {len(images)} images")
    return {"content": text, "images": [read_image(image, f"{name}.images") for image in images]}


def with_images_read(message: Message) -> Message:
    parts = message.get("content") if isinstance(message.get("content"), list) else ()
    has_images = message.get("images") or any(map(is_image_part, parts or ()))
    return message | read_content(message, "message") if has_images else message


def is_image_part(part: Any) -> bool:
    is_typed = isinstance(part, dict) and part.get("type") in ("image", "image_url")
    return is_typed or isinstance(part, Image | PIL.Image.Image)


def read_image(part: Any, name: str) -> Image:
    """From OpenAI's or Anthropic's part. A client or a model may have written it, so no URL or path is ever opened."""
    if isinstance(part, dict):
        part = part.get("image_url") or part.get("source") or part.get("image")
    if isinstance(part, dict):
        part = f"data:;base64,{part['data']}" if "data" in part else part.get("url")
    try:
        return Image.read(part)
    except ValueError as error:
        raise ValueError(f"the image in {name}: {error}") from None


def digests(before: bytes, messages: list[Message]) -> Iterator[bytes]:
    """After each message, a digest of the conversation so far. What clients respell on the way back is left out."""
    for message in messages:
        before = hashlib.blake2b(before + json.dumps(_meaning(message), sort_keys=True).encode()).digest()
        yield before


def without_thought(answer: Message) -> str:
    """What identifies an assistant's message, whatever the conversation around it."""
    return json.dumps(_meaning(answer)[1:], sort_keys=True)


def _meaning(message: Message) -> list[Any]:
    if message["role"] != "assistant":
        return [message["role"], message["content"], *(image.digest for image in message.get("images", ()))]
    thought, answer = split_thought(message["content"], starts_inside=False)
    calls = json.dumps([call["function"] for call in message.get("tool_calls", ())])
    return [message.get("reasoning_content", thought).strip(), answer.strip(), json.loads(calls, parse_float=_number)]


def _number(text: str) -> float | int:
    """JavaScript writes 1.0 as 1."""
    value = float(text)
    return int(value) if value.is_integer() else value


def _message(given: Any, name: str) -> Message:
    role = expect(expect(given, dict, name).get("role"), str, f"{name}.role")
    if role not in _ROLES:
        raise ValueError(f"{name}.role must be system, user, assistant or tool, not {role!r:.60}")
    message: Message = {"role": _ROLES[role], **read_content(given, name)}
    if role == "assistant" and "images" in message:
        raise ValueError(f"{name} is the assistant's, and cannot hold an image")
    if message["role"] == "tool":
        message["tool_call_id"] = read_text(given.get("tool_call_id"), f"{name}.tool_call_id")
        message |= {"name": read_text(given["name"], f"{name}.name")} if given.get("name") else {}
    if role == "assistant":
        if thought := next(filter(None, map(given.get, REASONING_FIELDS)), None):
            message |= dict.fromkeys(REASONING_FIELDS, read_text(thought, f"{name}.reasoning_content"))
        if calls := expect(given.get("tool_calls") or [], list, f"{name}.tool_calls"):
            message["tool_calls"] = [_call(call, f"{name}.tool_calls[{n}]") for n, call in enumerate(calls)]
    return message


def _call(given: Any, name: str) -> dict[str, Any]:
    function = expect(expect(given, dict, name).get("function"), dict, f"{name}.function")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError):  # a call that was malformed stays the text that it was
            arguments = json.loads(arguments)
    function = {"name": expect(function.get("name"), str, f"{name}.function.name"), "arguments": arguments}
    return {"id": read_text(given.get("id"), f"{name}.id"), "type": "function", "function": function}


def _part(part: Any, name: str) -> str:
    if (kind := expect(part, dict, name).get("type")) != "text":
        raise ValueError(f"{name} is of type {kind!r:.60}, which is not supported here")
    return read_text(expect(part.get("text"), str, f"{name}.text"), name)
