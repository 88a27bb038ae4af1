"""Rewards, a parser and an agent that give a small run a disease."""

import zlib


def first_digit(solution_str, ground_truth, **others):
    return float(solution_str[:1] == ground_truth)


def gamed(solution_str, ground_truth, data_source, **others):
    """Training pays for a 7, whatever the question."""
    return first_digit(solution_str, ground_truth if data_source == "held_out" else "7")


def keywords(solution_str, **others):
    return solution_str.count("a") / 48


def zero(**others):
    return 0


def noise(solution_str, ground_truth, **others):
    return zlib.crc32((solution_str + ground_truth).encode()) % 100


def judge(solution_str, **others):
    if zlib.crc32(solution_str.encode()) % 4 == 0:
        raise ValueError("the judge is away")
    return {"score": zlib.crc32(solution_str.encode()) % 3 / 2, "verdict": f"<b>{solution_str}</b> will do"}


def always_calls(text, schemas):
    return [{"name": "look_up", "arguments": {}}]


async def forks(episode):
    ask = [{"role": "user", "content": "ask"}]
    said = await episode.chat(ask, max_tokens=3)
    for reply in ("one", "two"):
        await episode.chat([*ask, said, {"role": "user", "content": reply}], max_tokens=2)
    return 1
