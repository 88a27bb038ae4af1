"""A reward with two entries, for GDPO in learning.py."""

from typing import Any


def compute_score(solution_str: str, ground_truth: str, **others: Any) -> dict[str, float]:
    return {"score": float(solution_str == ground_truth), "short": float(len(solution_str) == 1)}
