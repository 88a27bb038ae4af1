"""Agents that tests name in configs. They use the real clients, at the episode's loopback URL."""

import asyncio
import zlib

import openai

from tests.support.rewards import counts_on


def connect(episode):
    http = openai.DefaultAsyncHttpxClient(verify=False)  # loading certificates would take longer than the episode
    return openai.AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key, http_client=http)


def user(text):
    return {"role": "user", "content": text}


async def ask(client, *messages, max_tokens=4):
    reply = await client.chat.completions.create(model="m", messages=messages, max_tokens=max_tokens)
    return reply.choices[0].message


async def rewriting(episode):
    """Five calls in four sequences: a turn, two branches of it, an edited history, and a summary."""
    await (await asyncio.create_subprocess_exec("true")).wait()  # importing SGLang must not break this
    async with connect(episode) as client:
        question = user(f"count from {episode.row['digit']}")
        first = await ask(client, question)
        await asyncio.sleep(episode.row.get("wait", 0))
        left, right = await asyncio.gather(*(ask(client, question, first, user(side)) for side in ("left", "right")))
        await ask(client, question, {"role": "assistant", "content": f"no {first.content}"}, user("again"))
        last = await ask(client, user(f"{left.content}+{right.content}"))
    return zlib.crc32(last.content.encode()) % 100 / 100


async def relaying(episode):
    """Counts on by a digit, and then by another in a new context that holds only what it said."""
    async with connect(episode) as client:
        first = (await ask(client, user(str(episode.row["digit"])), max_tokens=1)).content
        second = (await ask(client, user(first[-1:] or "?"), max_tokens=1)).content
    return 2 * counts_on(None, first[-1:].ljust(1) + second[-1:], episode.row["digit"], None)
