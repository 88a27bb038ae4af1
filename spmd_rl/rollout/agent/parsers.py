"""Finds the tool calls in a turn's text. A call that cannot be read is kept, with what is wrong with it."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from spmd_rl.errors import UsageError
from spmd_rl.usercode import load_function

_KEY = "rollout.multi_turn.format"
_MOST_CALLS = 1024  # each may cost a pass over the text
_DECODER = json.JSONDecoder(strict=False)
_XML_CALL = re.compile(r"<function=([^<>\n]*)>(.*?)(</function>|\Z)", re.DOTALL)
_XML_PARAMETER = re.compile(r"<parameter=([^<>\n]*)>\n?(.*?)\n?(?:</parameter>|(?=<parameter=)|\Z)", re.DOTALL)


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]
    problem: str = ""


class Parser:
    def __init__(self, name: str, schemas: list[dict[str, Any]]) -> None:
        """`name` is a built-in format, or FILE.py:FUNCTION."""
        path, _, function = name.rpartition(":")
        if name not in _FORMATS and not path:
            raise UsageError(f"{_KEY} must be one of {', '.join(_FORMATS)}, or FILE.py:FUNCTION, not {name!r}")
        self._find = _FORMATS.get(name) or load_function(path, function, _KEY)
        self._schemas = schemas

    def __call__(self, text: str) -> list[ToolCall]:
        calls: list[ToolCall] = []
        try:
            for found in self._find(text.rpartition("</think>")[2], self._schemas):
                if len(calls) == _MOST_CALLS:
                    raise ValueError(f"the turn has more than {_MOST_CALLS} calls, and the rest were not read")
                calls.append(_as_call(found))
        except ValueError as error:
            calls.append(_as_call(error))
        return calls


def check_format(name: str, written_call: str) -> None:
    """Refuses a built-in format where another one reads the chat template's own calls."""
    fitting = [other for other in _FORMATS if any(not call.problem for call in Parser(other, [])(written_call))]
    if name in _FORMATS and fitting and name not in fitting:
        raise UsageError(f"{_KEY} is {name}, but the model's chat template writes calls as {fitting[0]}")


def _as_call(found: Any) -> ToolCall:
    if isinstance(found, ValueError):
        return ToolCall("", {}, str(found))
    if not isinstance(found, dict) or not isinstance(found.get("name"), str):
        return ToolCall("", {}, 'a call must be an object with a "name"')
    arguments = found.get("arguments", found.get("parameters"))
    if isinstance(arguments, str):
        arguments = _json_at(arguments, 0)[0]
    if not isinstance(arguments, dict | None):
        return ToolCall(found["name"], {}, "the arguments must be a JSON object")
    return ToolCall(found["name"], arguments or {})


def _json_at(text: str, start: int) -> tuple[Any, int]:
    """The value there and its end; or a ValueError and the same place."""
    rest = text[start:].lstrip()
    try:
        value, end = _DECODER.raw_decode(rest)
    except (ValueError, RecursionError) as error:
        return ValueError(f"the call is not valid JSON: {getattr(error, 'msg', 'too large')}"), start
    return value, len(text) - len(rest) + end


def _hermes(text: str, schemas: list[Any]) -> Iterator[Any]:
    position = 0
    while (start := text.find("<tool_call>", position)) >= 0:
        value, position = _json_at(text, start + len("<tool_call>"))
        yield value


def _llama3_json(text: str, schemas: list[Any]) -> Iterator[Any]:
    """A turn is either calls or an answer, and an answer may be JSON too."""
    text = text.strip().removeprefix("<|python_tag|>")
    while re.match(r'\s*\{\s*("type":\s*"function",\s*)?"name"\s*:', text):
        value, end = _json_at(text, 0)
        if not isinstance(value, dict) or {"parameters", "arguments"} & set(value):
            yield value
        text = text[end:].lstrip("; \n") if end else ""


def _qwen3_coder(text: str, schemas: list[Any]) -> Iterator[Any]:
    known = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in schemas}
    for name, body, closing in _XML_CALL.findall(text):
        properties = known.get(name, {}).get("properties") or {}
        arguments = {key: _typed(value, properties.get(key) or {}) for key, value in _XML_PARAMETER.findall(body)}
        yield {"name": name, "arguments": arguments} if closing else ValueError("the call lacks its </function>")


def _typed(value: str, schema: dict[str, Any]) -> Any:
    """This format writes every value as text, so the schema says what it is."""
    if "string" not in schema.get("type", "string"):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads({"True": "true", "False": "false", "None": "null"}.get(value.strip(), value))
    return value


_FORMATS: dict[str, Callable[..., Any]] = {"hermes": _hermes, "qwen3_coder": _qwen3_coder, "llama3_json": _llama3_json}
