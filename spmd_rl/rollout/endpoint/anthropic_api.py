"""Anthropic's messages: its request, response, stream and errors."""

import json
import uuid
from collections.abc import Iterator
from typing import Any

from spmd_rl.rollout.agent.calls import Answer, ChatRequest
from spmd_rl.rollout.agent.conversation import expect, read_text
from spmd_rl.types import Message

Json = dict[str, Any]
SAMPLING_FIELDS: Json = {"output_config": {}}  # besides temperature, top_p and top_k
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERRORS = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 500: "api_error"}


def read_request(body: Json) -> ChatRequest:
    messages = [{"role": "system", "content": read_text(body["system"], "system")}] if body.get("system") else []
    for number, message in enumerate(expect(body.get("messages"), list, "messages")):
        messages += _messages(message, f"messages[{number}]")
    if not messages or messages[-1]["role"] in ("assistant", "system"):
        raise ValueError("the last message must be the user's: the start of an answer cannot be given")
    return ChatRequest.read(
        messages,
        [_tool(tool, f"tools[{number}]") for number, tool in enumerate(expect(body.get("tools") or [], list, "tools"))],
        expect(body.get("max_tokens"), int, "max_tokens"),
        body.get("stop_sequences"),
        reads_calls=_type_of(body, "tool_choice") != "none",
        shows_reasoning=_type_of(body, "thinking") not in (None, "disabled"),
    )


def forces_call(body: Json) -> bool:
    return _type_of(body, "tool_choice") not in (None, "auto", "none")


def response(answer: Answer, model: str) -> Json:
    message = answer.message
    blocks: list[Json] = []
    if thought := message.get("reasoning_content"):
        blocks.append({"type": "thinking", "thinking": thought, "signature": "spmd_rl"})
    if message["content"] is not None:
        blocks.append({"type": "text", "text": message["content"]})
    for call in message.get("tool_calls", ()):
        arguments = json.loads(call["function"]["arguments"])
        blocks.append({"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": arguments})
    return {
        "id": f"msg_{uuid.uuid4().hex}",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": blocks,
        "stop_reason": "stop_sequence" if answer.stop else _STOP_REASONS[answer.finish_reason],
        "stop_sequence": answer.stop,
        "usage": {"input_tokens": answer.prompt_tokens, "output_tokens": answer.completion_tokens},
    }


def stream(whole: Json, body: Json) -> Iterator[str]:
    """The response as server-sent events."""
    ending = {name: whole[name] for name in ("stop_reason", "stop_sequence")}
    opening = {"content": [], "usage": whole["usage"] | {"output_tokens": 0}} | dict.fromkeys(ending)
    yield _event("message_start", message=whole | opening)
    for index, block in enumerate(whole["content"]):
        if block["type"] == "tool_use":
            empty: Json = {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
        else:
            empty = {name: "" for name in block if name != "type"}
            deltas = [{"type": f"{name}_delta", name: block[name]} for name in empty]
        yield _event("content_block_start", index=index, content_block=block | empty)
        yield from (_event("content_block_delta", index=index, delta=delta) for delta in deltas)
        yield _event("content_block_stop", index=index)
    yield _event("message_delta", delta=ending, usage=whole["usage"])
    yield _event("message_stop")


def error(status: int, message: str, is_too_long: bool) -> Json:
    return {"type": "error", "error": {"type": _ERRORS.get(status, "invalid_request_error"), "message": message}}


def models(model: str) -> Json:
    entry = {"id": model, "type": "model", "display_name": model, "created_at": "1970-01-01T00:00:00Z"}
    return {"data": [entry], "has_more": False, "first_id": model, "last_id": model}


def _messages(message: Any, name: str) -> list[Message]:
    """One message in OpenAI's form, where each result of a tool is a message of its own."""
    role = expect(message, dict, name).get("role")
    if isinstance(content := message.get("content"), str):
        return [{"role": role, "content": content}]
    blocks: dict[str, list[Json]] = {"text": [], "thinking": [], "tool_use": [], "tool_result": []}
    for block in expect(content, list, f"{name}.content"):
        if (kind := str(expect(block, dict, f"a block of {name}").get("type"))) not in (known := [*blocks, "image"]):
            raise ValueError(f"{name} has a block of type {kind!r:.60}; those supported are {', '.join(known)}")
        blocks["text" if kind == "image" else kind].append(block)
    results = [
        {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": block.get("content")}
        for block in blocks["tool_result"]
    ]
    calls = [
        {"id": block.get("id"), "function": {"name": block.get("name"), "arguments": block.get("input")}}
        for block in blocks["tool_use"]
    ]
    thought = "".join(expect(block.get("thinking"), str, f"the thinking of {name}") for block in blocks["thinking"])
    own = {"role": role, "content": blocks["text"], "reasoning_content": thought, "tool_calls": calls}
    return [*results, own] if blocks["text"] or not results else results


def _tool(tool: Any, name: str) -> Json:
    if expect(tool, dict, name).get("type") not in (None, "custom"):
        raise ValueError(f"{name} is one of Anthropic's own tools; only those with an input_schema are supported")
    function = {"name": tool.get("name"), "description": tool.get("description", "")}
    return {"function": function | {"parameters": expect(tool.get("input_schema"), dict, f"{name}.input_schema")}}


def _type_of(body: Json, name: str) -> Any:
    return expect(body.get(name) or {}, dict, name).get("type")


def _event(kind: str, **fields: Any) -> str:
    return f"event: {kind}\ndata: {json.dumps({'type': kind} | fields)}\n\n"
