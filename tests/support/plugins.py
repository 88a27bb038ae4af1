"""Tools, interactions and episodes that tests name in configs. EVENTS records what they were asked."""

import asyncio
import time

from spmd_rl import OutOfRoom, ToolResponse

EVENTS = []


class Probe:
    def __init__(self, config, tool_schema):
        self._greeting, self._created = config.get("greeting", ""), 0

    async def create(self, instance_id=None, **kwargs):
        self._created += 1
        EVENTS.append(("create", kwargs))
        return f"id{self._created}", ToolResponse()

    async def execute(self, instance_id, parameters, **kwargs):
        EVENTS.append(("execute", instance_id))
        time.sleep(parameters.get("block", 0))
        if "wait" in parameters:
            await asyncio.sleep(parameters["wait"])
        if parameters.get("lock"):
            async with vars(self).setdefault("_lock", asyncio.Lock()):
                await asyncio.sleep(0.01)
        EVENTS.append(("done", parameters["say"]))
        return ToolResponse(text=self._greeting + parameters["say"]), parameters.get("reward", 0), {"said": 1}

    async def release(self, instance_id):
        EVENTS.append(("release", instance_id))


class Nagging:
    """Asks for more until the model says `stop`."""

    def __init__(self, config):
        self._reply = config.get("reply", "more")

    async def start_interaction(self, instance_id=None, **kwargs):
        EVENTS.append(("start", instance_id))
        return instance_id

    async def generate_response(self, instance_id, messages, **kwargs):
        EVENTS.append(("respond", (instance_id, len(messages))))
        await asyncio.sleep(kwargs.get("wait", 0))
        if messages[-1]["content"].startswith(kwargs.get("breaks_on", "break")):
            raise OSError("the user hung up")
        return messages[-1]["content"] == "stop", self._reply, len(messages), {}

    async def finalize_interaction(self, instance_id):
        EVENTS.append(("finalize", instance_id))


async def searching(episode):
    turn = await episode.generate(stop="</q>")
    episode.add_text(f"[{turn.text.upper()}<|im_end|>]")
    await episode.generate()
    try:
        episode.add_messages({"role": "user", "content": "x" * 10_000})
    except OutOfRoom:
        return {"score": 0.25, "turns": len(episode.messages)}


async def chatting(episode):
    """Three turns, of which the second begins with given text."""
    await episode.generate(max_tokens=4)
    episode.add_messages({"role": "user", "content": "go on"})
    episode.add_text(" = ")
    await episode.generate(max_tokens=3, stop=["7", "k"])
    episode.add_messages({"role": "user", "content": episode.ground_truth})
    return sum((await episode.generate(max_tokens=4)).token_ids) % 7


async def misusing(episode):
    turn = await episode.generate()
    hint = {"role": "user", "content": "a"}
    if turn.text == "text":
        episode.add_text("a")
    episode.add_messages(hint | {"role": "env"} if turn.text == "role" else hint)
    if turn.text == "twice":
        episode.add_messages(hint)
    if turn.text == "together":
        await asyncio.gather(episode.generate(), episode.generate())
    raise {"cancel": asyncio.CancelledError, "exit": SystemExit}[turn.text]


def parse_sums(text, schemas):
    return [{"name": "add", "arguments": {"terms": text[1:]}}] if text.startswith("?") else []


def count_turns(data_source, solution_str, ground_truth, extra_info):
    assert extra_info["num_turns"] == len(extra_info["messages"])
    return len(extra_info["messages"])
