"""An agent that asks two questions after one answer, and then starts over."""


async def run_episode(episode):
    start = [{"role": "user", "content": "1"}]
    start.append(await episode.chat(start, max_tokens=4))
    for question in ("2", "3"):
        await episode.chat([*start, {"role": "user", "content": question}], max_tokens=4)
    last = await episode.chat([{"role": "user", "content": "4"}], max_tokens=4)
    return sum(map(ord, last["content"] or "")) % 2
