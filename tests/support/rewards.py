"""Reward functions and row transforms that tests name in configs."""

import asyncio
import os
import subprocess
import time
import zlib
from pathlib import Path


def checksum(data_source, solution_str, ground_truth, extra_info):
    return zlib.crc32(solution_str.encode()) % 100 / 100


def counts_on(data_source, solution_str, ground_truth, extra_info):
    """The share of four characters that count on from the prompt's digit."""
    wanted = [str((int(ground_truth) + 1 + place) % 10) for place in range(4)]
    return sum(a == b for a, b in zip(solution_str, wanted, strict=False)) / 4


def is_the_answer(data_source, solution_str, ground_truth, extra_info):
    return float(solution_str == ground_truth)


def fails_on_odd_checksums(data_source, solution_str, ground_truth, extra_info):
    if zlib.crc32(solution_str.encode()) % 2:
        raise ValueError("odd one out")
    return {
        "score": checksum(data_source, solution_str, ground_truth, extra_info),
        "characters": len(solution_str),
    }


def reads_a_file(data_source, solution_str, ground_truth, extra_info):
    return float(Path(ground_truth).read_text()) * (extra_info["finish_reason"] == "stop")


def always_fails(data_source, solution_str, ground_truth, extra_info):
    raise KeyError("no such rubric")


def slow(data_source, solution_str, ground_truth, extra_info):
    time.sleep(extra_info.get("seconds", 0))
    print("a reward function may print")
    return checksum(data_source, solution_str, ground_truth, extra_info)


def echo(*, data_source, solution_str, ground_truth, extra_info, bonus=0):
    return {
        "score": 1 + bonus,
        "pred": repr((data_source, ground_truth, extra_info)),
        "note": "text",
        "ok": True,
    }


def misbehaves(data_source, solution_str, ground_truth, extra_info):
    if solution_str == "spawn":
        Path(ground_truth).write_text(str(subprocess.Popen(["sleep", "600"]).pid))
    while solution_str in ("loop", "spawn"):
        pass
    if solution_str == "raise":
        raise ValueError("bad sample")
    if solution_str == "crash":
        os._exit(7)
    return {"nan": float("nan"), "none": None, "text": "1", "dict": {"value": 1}}.get(solution_str, 0.5)


async def misbehaves_async(data_source, solution_str, ground_truth, extra_info):
    await asyncio.sleep(600 if solution_str == "wait" else 0.05)
    return misbehaves(data_source, solution_str, ground_truth, extra_info)


_arrived = []


async def waits_for_company(data_source, solution_str, ground_truth, extra_info):
    """Ends only when ten calls are in flight together."""
    _arrived.append(solution_str)
    while len(_arrived) < 10:
        await asyncio.sleep(0.01)
    return 1


def wrong_signature(response, answer):
    return 1


def transform(row):
    return None if row["q"] == "drop" else {"prompt": row["q"] + "?", "answer": row["a"]}
