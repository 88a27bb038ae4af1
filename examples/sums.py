"""A small task for the demo: one-digit sums. Run this file to write its data; `compute_score` is its reward."""

import json
import random
import re
import sys
from pathlib import Path
from typing import Any

HELD_OUT = 24


def compute_score(data_source: str, solution_str: str, ground_truth: str, extra_info: dict[str, Any]) -> float:
    """1 for a response that ends by itself, with the right sum as its last number."""
    numbers = re.findall(r"\d+", solution_str)
    return float(numbers[-1:] == [ground_truth] and extra_info["finish_reason"] == "stop")


def write_data(folder: Path) -> None:
    pairs = [(a, b) for a in range(10) for b in range(10)]
    random.Random(0).shuffle(pairs)
    folder.mkdir(parents=True, exist_ok=True)
    for name, part in (("held_out", pairs[:HELD_OUT]), ("train", pairs[HELD_OUT:])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(_row(a, b)) + "\n" for a, b in part))


def _row(a: int, b: int) -> dict[str, Any]:
    prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"What is {a} + {b}?"}]
    return {"data_source": "sums", "prompt": prompt, "answer": str(a + b)}


if __name__ == "__main__":
    write_data(Path(sys.argv[1]))
