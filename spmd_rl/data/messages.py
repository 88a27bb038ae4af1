"""Brings a prompt, however it was stored, into one form: a list of {"role", "content"} messages."""

import json
import re
from typing import Any

from spmd_rl.data.columns import structured
from spmd_rl.data.limits import RowError
from spmd_rl.images import MARK
from spmd_rl.types import Message

_CALL_ROLES = ("function_call", "tool_call")
_SHAREGPT_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "bot", "model", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(("observation", "function_response", "tool_response"), "tool"),
}
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function")
_IMAGE_PARTS = ("image", "image_url", "input_image")
_STORED_MESSAGES = re.compile(
    r"""(?is)\s*\[\s*\{\s*["'](?:(?:loss|weight)["']\s*:.*?["'](?:role|from)|role|content|from|value)["']\s*:"""
)


def is_text(value: Any) -> bool:
    """Whether it is plain text, and not chat messages, which may be stored as text too."""
    return isinstance(value, str) and not _STORED_MESSAGES.match(value)


def to_messages(prompt: Any, key: str, template: str | None) -> list[Message]:
    """The prompt as chat messages. `template` goes around plain text, and not around stored messages."""
    if isinstance(prompt, str) and not is_text(prompt):
        prompt = structured(prompt, key)
    if not prompt or (isinstance(prompt, str) and not prompt.strip()):
        raise RowError(f"field {key} is empty")
    if isinstance(prompt, str):
        return [{"role": "user", "content": template.replace("{prompt}", prompt) if template else prompt}]
    if not isinstance(prompt, list):
        raise RowError(f"field {key} must be text or a list of chat messages, not {type(prompt).__name__}")
    return [_message(message, f"{key}[{number}]") for number, message in enumerate(prompt)]


def _message(stored: Any, key: str) -> Message:
    if not isinstance(stored, dict):
        raise RowError(f"field {key} must be a message with a role and content, not {stored!r:.80}")
    fields = {str(name).strip().lower(): value for name, value in without_nulls(stored).items()}
    role = str(fields.pop("role", None) or fields.pop("from", "")).strip().lower()
    is_call = role in _CALL_ROLES
    role = _SHAREGPT_ROLES.get(role, role)
    if role not in _ROLES:
        raise RowError(f"field {key} has the role {role!r}; it must be system, user, assistant or tool")
    content = fields.pop("content") if "content" in fields else fields.pop("value", None)
    if is_call:
        content, fields["tool_calls"] = _split_calls(content, key)
    elif call := fields.pop("function_call", None):  # OpenAI's older form
        fields["tool_calls"] = [{"type": "function", "function": structured(call, f"{key}.function_call")}]
    if content is None and "tool_calls" not in fields:
        raise RowError(f"field {key} has no content")
    places: list[Any] = []
    text = _text(content or "", f"{key}.content", places)
    return {"role": role, "content": text, **fields, **({"images": places} if any(places) else {})}


def _split_calls(content: Any, key: str) -> tuple[str, list[Any]]:
    """The thought and the calls of a `function_call` turn, which holds one call or a list of them as JSON."""
    thought = ""
    if isinstance(content, str) and content.lstrip().startswith("<think>"):
        thought, end, content = content.partition("</think>")
        thought += end
    calls = structured(content, key)
    calls = calls if isinstance(calls, list) else [calls]
    if not all(isinstance(call, dict) and "name" in call for call in calls):
        raise RowError(f"field {key} must hold calls as JSON, each with a name and arguments, not {content!r:.80}")
    return thought, [{"type": "function", "function": call} for call in calls]


def _text(content: Any, key: str, places: list[Any]) -> str:
    """The text, with a mark for each image part. `places` gets that part, or None for a mark that was in the text."""
    if isinstance(content, str):
        places += [None] * content.count(MARK)
        return content
    if isinstance(content, list):
        return "".join(_text(part, key, places) for part in content)
    if not isinstance(content, dict):
        raise RowError(f"field {key} must be text, not {type(content).__name__}")
    if content.get("type") in _IMAGE_PARTS or ("type" not in content and content.keys() & _IMAGE_PARTS):
        places.append(content)
        return MARK
    if content.get("type", "text") not in ("text", "input_text", "output_text"):
        raise RowError(
            f"field {key} has a part of type {content.get('type')!r}, and only text and images are supported"
        )
    return _text(content.get("text", content.get("value", content.get("content"))), key, places)


def without_nulls(value: Any) -> Any:
    """Drops null fields. Parquet gives each struct the keys of all others as nulls, which a template would print."""
    if isinstance(value, dict):
        return {name: without_nulls(inner) for name, inner in value.items() if inner is not None}
    return [without_nulls(inner) for inner in value] if isinstance(value, list) else value


def with_text_content(message: Message) -> Message:
    """An episode may add a message whose content is text in parts, or a number or a structure, which becomes JSON."""
    content = message.get("content")
    if isinstance(content, str | None):
        return message
    is_parts = isinstance(content, list) and all(isinstance(p, dict) and p.get("type") == "text" for p in content)
    if is_parts and content:
        return message | {"content": "".join(str(part.get("text")) for part in content)}
    return message | {"content": json.dumps(content, ensure_ascii=False)}
