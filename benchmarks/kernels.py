"""Where the trainer's GPU time goes, from a profiler trace."""

import gzip
import json
import re
from collections import Counter
from pathlib import Path

KINDS = {  # the first match counts
    "attention": r"flash|fmha|cudnn",
    "matrix products": r"gemm|nvjet|cutlass|xmma",
    "fused elementwise": r"^triton",
    "optimizer": r"adam|LpNorm",
    "copies, casts and gradient sums": r"",
}


def kernel_seconds(trace: Path) -> dict[str, float]:
    seconds: Counter[str] = Counter()
    for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]:
        if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset"):
            kind = next(kind for kind, pattern in KINDS.items() if re.search(pattern, event["name"], re.IGNORECASE))
            seconds[kind] += event["dur"] / 1e6
    return dict(seconds.most_common())
