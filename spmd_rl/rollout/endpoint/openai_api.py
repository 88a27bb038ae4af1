"""OpenAI's chat completions: its request, response, stream and errors."""

import json
import time
import uuid
from collections.abc import Iterator
from typing import Any

from spmd_rl.rollout.agent.calls import Answer, ChatRequest
from spmd_rl.rollout.agent.conversation import expect

Json = dict[str, Any]
# What would change how tokens are drawn, each with the value that asks for nothing.
SAMPLING_FIELDS: Json = {"presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1, "logprobs": False}
SAMPLING_FIELDS |= {"logit_bias": {}, "response_format": {"type": "text"}, "parallel_tool_calls": True}
SAMPLING_FIELDS |= dict.fromkeys(
    (
        "seed",
        "min_p",
        "reasoning_effort",
        "chat_template_kwargs",
        "guided_choice",
        "guided_json",
        "guided_regex",
        "structured_outputs",
    )
)
SAMPLING_FIELDS |= {"min_tokens": 0, "ignore_eos": False}
_CODES = {401: "invalid_api_key", 404: "unknown_url", 413: "request_too_large"}


def read_request(body: Json) -> ChatRequest:
    if body.get("n") not in (None, 1):
        raise ValueError("n must be 1: make several calls, which may run at once")
    if body.get("continue_final_message"):
        raise ValueError("continue_final_message is not supported: each answer is a new turn")
    if body.get("functions"):
        raise ValueError("functions is not supported: use tools")
    expect(body.get("stream_options") or {}, dict, "stream_options")
    most = body.get("max_tokens") if body.get("max_completion_tokens") is None else body["max_completion_tokens"]
    reads_calls = body.get("tool_choice") != "none"
    return ChatRequest.read(body.get("messages"), body.get("tools"), most, body.get("stop"), reads_calls=reads_calls)


def forces_call(body: Json) -> bool:
    return body.get("tool_choice") not in (None, "auto", "none")


def response(answer: Answer, model: str) -> Json:
    choice = {"index": 0, "message": answer.message | {"refusal": None}, "logprobs": None}
    usage = {"prompt_tokens": answer.prompt_tokens, "completion_tokens": answer.completion_tokens}
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [choice | {"finish_reason": answer.finish_reason}],
        "usage": usage | {"total_tokens": sum(usage.values())},
    }


def stream(whole: Json, body: Json) -> Iterator[str]:
    """The response as server-sent events."""
    [choice] = whole["choices"]
    message = choice["message"]
    deltas = [
        {name: message[name]} for name in ("role", "reasoning_content", "content") if message.get(name) is not None
    ]
    deltas += [{"tool_calls": [call | {"index": index}]} for index, call in enumerate(message.get("tool_calls", ()))]
    chunk = whole | {"object": "chat.completion.chunk", "usage": None}
    for delta in (*deltas, {}):
        reason = None if delta else choice["finish_reason"]
        yield _event(chunk | {"choices": [{"index": 0, "delta": delta, "logprobs": None, "finish_reason": reason}]})
    if (body.get("stream_options") or {}).get("include_usage"):
        yield _event(chunk | {"choices": [], "usage": whole["usage"]})
    yield "data: [DONE]\n\n"


def error(status: int, message: str, is_too_long: bool) -> Json:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    code = "context_length_exceeded" if is_too_long else _CODES.get(status)
    return {"error": {"message": message, "type": kind, "param": "messages" if is_too_long else None, "code": code}}


def models(model: str) -> Json:
    return {"object": "list", "data": [{"id": model, "object": "model", "created": 0, "owned_by": "spmd_rl"}]}


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"
