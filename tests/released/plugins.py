"""A user's code of every kind. Each function takes exactly what the manual says, and notes what it was given."""

import json
from pathlib import Path

from spmd_rl import BaseInteraction, BaseTool, OutOfRoom, ToolResponse, function_tool, rollout_trace_op

_KINDS = (bool, int, float, str, list, dict)


def note(function, **values):
    with Path("calls.txt").open("a") as file:
        file.write("".join(f"{line}\n" for name, value in values.items() for line in _lines(function, name, value)))


def _lines(function, name, value):
    kind = next((kind for kind in _KINDS if isinstance(value, kind)), type(value))
    yield f"{function}: {name} is {kind.__name__}"
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _lines(function, f"{name}.{key}", item)


def transform(row, /):
    note("transform", row=row)
    tools = {"probe": {"create_kwargs": {"made": 1}, "execute_kwargs": {"run": 1}}}
    return row | {"extra_info": {"tools_kwargs": tools, "interaction_kwargs": {"name": "user", "mood": 1}}}


def compute_score(*, data_source, solution_str, ground_truth, extra_info, bonus):
    note("compute_score", **locals())
    return len(solution_str) + bonus


def score_group(*, data_source, solution_strs, ground_truth, extra_infos):
    note("score_group", **locals())
    return list(range(len(solution_strs)))


def keep_group(*, scores, responses, extra_info):
    note("keep_group", **locals())
    return True


def compute_advantage(*, rewards, lengths):
    note("compute_advantage", **locals())
    return rewards - rewards.mean()


def compute_loss(*, log_probs, old_log_probs, advantages):
    note("compute_loss", **locals())
    return -advantages * log_probs


def parse_calls(text, schemas, /):
    """A random model writes no calls, so every text of odd length counts as two."""
    note("parse_calls", **locals())
    return [{"name": name, "arguments": {"word": "a"}} for name in ("probe", "repeat")] if len(text) % 2 else []


@function_tool
def repeat(word: str) -> str:
    """Says a word again."""
    note("repeat", **locals())
    return word


class Probe(BaseTool):
    def __init__(self, config, tool_schema, /):
        super().__init__(config, tool_schema)
        note("Probe", config=self.config, name=self.name, schema_name=self.tool_schema.function.name)

    async def create(self, instance_id=None, **kwargs):
        note("create", kwargs=kwargs)
        return await super().create(instance_id)

    @rollout_trace_op
    async def execute(self, instance_id, parameters, /, *, run):
        note("execute", instance_id=instance_id, parameters=parameters, run=run)
        return ToolResponse(text="b"), 0.5, {"used": 1}

    async def release(self, instance_id, /):
        note("release", instance_id=instance_id)


class User(BaseInteraction):
    async def start_interaction(self, instance_id, /, *, name, mood):
        note("start_interaction", instance_id=instance_id, name=name, mood=mood, config=self.config, own=self.name)
        return instance_id

    async def generate_response(self, instance_id, messages, /, *, name, mood):
        note("generate_response", instance_id=instance_id, messages=messages, name=name, mood=mood)
        return False, "more", 0.25, {}

    async def finalize_interaction(self, instance_id, /):
        note("finalize_interaction", instance_id=instance_id)


async def run_episode(episode, /):
    from tests.released.surface import parameters  # not at the top, since reward workers import this file

    methods = {name: parameters(getattr(episode, name)) for name in ("generate", "add_messages", "add_text")}
    Path("episode.json").write_text(json.dumps(methods))
    members = ("messages", "room", "ground_truth", "extra_info", "data_source")
    note("episode", **{name: getattr(episode, name) for name in members})
    episode.add_text("a")
    turn = await episode.generate(max_tokens=2, stop="b")
    note("turn", **{name: getattr(turn, name) for name in ("text", "token_ids", "finish_reason", "ends_turn")})
    try:
        episode.add_messages({"role": "user", "content": "c" * episode.room})
    except OutOfRoom:
        note("episode", out_of_room=True)
    return float(len(turn.text))
