"""The benchmarks' reward."""

import zlib
from typing import Any


def compute_score(data_source: str, solution_str: str, ground_truth: Any, extra_info: Any) -> float:
    """Arbitrary, so that every group has advantages."""
    return zlib.crc32(solution_str.encode()) / 2**32
