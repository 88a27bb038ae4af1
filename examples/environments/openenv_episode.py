"""A custom episode that plays an OpenEnv environment over its WebSocket. It needs nothing of OpenEnv's."""

import asyncio
import os
from typing import Any

import aiohttp

URL = os.environ.get("OPENENV_URL", "http://127.0.0.1:8102")


async def run_episode(episode: Any) -> float:
    async with aiohttp.ClientSession() as session, session.ws_connect(f"{URL}/ws") as socket:
        await socket.send_json({"type": "reset", "data": {"seed": int(episode.row["task"])}})
        result = _result(await socket.receive_json())
        messages = []
        total = 0.0
        while not result["done"]:
            messages.append({"role": "user", "content": result["observation"]["prompt"]})
            # Only a waiting reader answers the server's pings, and sampling may wait through an update.
            reply = asyncio.create_task(socket.receive_json())
            try:
                messages.append(await episode.chat(messages, max_tokens=12))
                await socket.send_json({"type": "step", "data": {"message": messages[-1]["content"] or ""}})
                result = _result(await reply)
            finally:
                reply.cancel()
            total += result["reward"] or 0.0
        return total


def _result(reply: dict[str, Any]) -> dict[str, Any]:
    if reply["type"] == "error":
        raise RuntimeError(f"OpenEnv: {reply['data']}")
    return reply["data"]
