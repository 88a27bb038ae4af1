"""A custom episode that hands its endpoint to verifiers_server.py, which plays the row's task against it."""

import os
from typing import Any

import aiohttp

URL = os.environ.get("VERIFIERS_URL", "http://127.0.0.1:8101")


async def run_episode(episode: Any) -> float:
    order = {"task": int(episode.row["task"]), "base_url": episode.base_url, "api_key": episode.api_key}
    no_limit = aiohttp.ClientTimeout(total=None)  # an open episode waits through updates
    async with aiohttp.request("POST", f"{URL}/run", json=order, timeout=no_limit, raise_for_status=True) as response:
        result = await response.json()
    if "error" in result:
        raise RuntimeError(f"verifiers: {result['error']}")
    return result["reward"]
