"""Finds the tool calls in a turn's text. A call that cannot be read is kept, with what is wrong with it."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from spmd_rl.config.keys import DEFAULTS
from spmd_rl.errors import UsageError
from spmd_rl.usercode import load_function

_KEY = "rollout.multi_turn.format"
_MOST_CALLS = 1024  # each may cost a pass over the text
_DECODER = json.JSONDecoder(strict=False)
_XML_CALL = re.compile(r"<function=([^<>\n]*)>(.*?)(</function>|\Z)", re.DOTALL)
_XML_PARAMETER = re.compile(r"<parameter=([^<>\n]*)>\n?(.*?)\n?(?:</parameter>|(?=<parameter=)|\Z)", re.DOTALL)
_GLM_CALL = re.compile(r"<tool_call>([^<]*)(.*?)(</tool_call>|\Z)", re.DOTALL)
_GLM_ARGUMENT = re.compile(r"<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)(?:</arg_value>|\Z)", re.DOTALL)
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}
_DEEPEST_SCHEMA = 6  # a schema may refer to itself
PROBE_ARGUMENTS = {"key": "value"}

_THOUGHT_BETWEEN_CALLS = re.compile(r"(</tool_call>[^<]*+)<think>.*?(?:</think>|\Z)", re.DOTALL)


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
        self._start = _CALL_STARTS.get(name)
        self._is_mistral = name == "mistral"
        self._schemas = schemas

    def text_before_calls(self, text: str) -> str:
        """What a turn with calls says before them. A user's format does not tell, so then it is the whole turn."""
        return re.split(self._start, text, maxsplit=1)[0] if self._start else text

    def __call__(self, text: str, starts_in_thought: bool = False) -> list[ToolCall]:
        calls: list[ToolCall] = []
        try:
            for found in self._find(self._after_thoughts(text, starts_in_thought), self._schemas):
                if len(calls) == _MOST_CALLS:
                    raise ValueError(f"the turn has more than {_MOST_CALLS} calls, and the rest were not read")
                calls.append(_as_call(found))
        except ValueError as error:
            calls.append(_as_call(error))
        return calls

    def _after_thoughts(self, text: str, in_thought: bool) -> str:
        """A call in a thought is only a draft. A mark that follows the start of a real call is part of an argument."""
        opening = {"^": r"\A\s*(<\|python_tag\|>)?\{"}.get(self._start or "", self._start) or "(?!)"
        begin, end = ("[THINK]", "[/THINK]") if self._is_mistral and "[/THINK]" in text else ("<think>", "</think>")
        *parts, last = text.split(end)
        for place, part in enumerate(parts):
            if not (in_thought and place == 0) and re.search(opening, part.partition(begin)[0]):
                return _THOUGHT_BETWEEN_CALLS.sub(r"\1", end.join([*parts[place:], last]))
        return last


def choose_format(name: str, written_call: str) -> str:
    """The format that reads `written_call`, the chat template's own call with PROBE_ARGUMENTS.

    The default gives way to it. A user's function is trusted, and so is any format if the template writes no calls.
    """
    if name not in _FORMATS or not written_call:
        return name
    written_call = written_call.replace(str(PROBE_ARGUMENTS), json.dumps(PROBE_ARGUMENTS))  # if it expects JSON text
    found = {other: Parser(other, [])(written_call) for other in _FORMATS}
    fitting = [other for other, calls in found.items() if any(call.arguments == PROBE_ARGUMENTS for call in calls)]
    if name in fitting:
        return name
    if not fitting:
        raise UsageError(
            f"no built-in format reads the chat template's tool calls, such as {written_call!r}. "
            f"Set {_KEY}=FILE.py:FUNCTION"
        )
    if name != DEFAULTS[_KEY]:
        raise UsageError(f"{_KEY} is {name}, but the model's chat template writes calls as {fitting[0]}")
    return fitting[0]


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
    try:
        json.dumps([found["name"], arguments], ensure_ascii=False, default=str).encode()
    except (UnicodeError, RecursionError):
        return ToolCall("", {}, "the call holds half of a character, or is nested too deeply")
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
    for name, body, closing in _XML_CALL.findall(text):
        call = _typed_call(name, _XML_PARAMETER.findall(body), schemas)
        yield call if closing else ValueError("the call lacks its </function>")


def _glm(text: str, schemas: list[Any]) -> Iterator[Any]:
    for name, body, closing in _GLM_CALL.findall(text):
        pairs = _GLM_ARGUMENT.findall(body)
        if not closing or len(pairs) < body.count("<arg_key>"):
            yield ValueError("the call lacks its </tool_call>, or a key lacks its <arg_value>")
        else:
            yield _typed_call(name.strip(), pairs, schemas)


def _mistral(text: str, schemas: list[Any]) -> Iterator[Any]:
    for call in text.split("[TOOL_CALLS]")[1:]:
        name, has_arguments, arguments = call.partition("[ARGS]")
        value = _json_at(arguments if has_arguments else call, 0)[0]
        if has_arguments and not isinstance(value, ValueError):
            value = {"name": name.partition("[CALL_ID]")[0].strip(), "arguments": value}
        yield from value if isinstance(value, list) else [value]  # older models write one list of calls


def _typed_call(name: str, pairs: list[tuple[str, str]], schemas: list[Any]) -> dict[str, Any]:
    """A call from a format that writes every value as text, so that the schema says what it is."""
    known = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in schemas}
    parameters = known.get(name, {})
    properties = parameters.get("properties") or {}
    arguments = {key: _typed(value, set(_types(properties.get(key), parameters))) for key, value in pairs}
    return {"name": name, "arguments": arguments}


def _types(schema: Any, root: dict[str, Any], depth: int = 0) -> Iterator[str]:
    """The JSON types that a schema allows, through unions, enums and references."""
    if not isinstance(schema, dict) or depth > _DEEPEST_SCHEMA:
        return
    declared = schema.get("type") or []
    yield from [declared] if isinstance(declared, str) else declared
    for value in schema.get("enum") or ([schema["const"]] if "const" in schema else []):
        yield _JSON_TYPES.get(type(value), "string")
    definitions = root.get("$defs") or root.get("definitions") or {}
    referred = definitions.get(schema.get("$ref", "").rpartition("/")[2])
    for inner in (referred, *schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())):
        yield from _types(inner, root, depth + 1)


def _typed(text: str, types: set[str]) -> Any:
    """The value that the text spells. Where text is allowed too, it must be of one of the other types."""
    if types - {"string"}:
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads({"True": "true", "False": "false", "None": "null"}.get(text.strip(), text))
            kind = _JSON_TYPES.get(type(value))
            if "string" not in types or kind in types or (kind == "integer" and "number" in types):
                return value
    return text


_FORMATS: dict[str, Callable[..., Any]] = {
    "hermes": _hermes,
    "qwen3_coder": _qwen3_coder,
    "llama3_json": _llama3_json,
    "glm": _glm,
    "mistral": _mistral,
}
_CALL_STARTS = {
    "hermes": "<tool_call>",
    "qwen3_coder": "<tool_call>|<function=",
    "llama3_json": "^",
    "glm": "<tool_call>",
    "mistral": r"\[TOOL_CALLS\]",
}
