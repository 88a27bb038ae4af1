"""Writes the samples of all ranks into one file, without any rank holding them all."""

import heapq
import json
import math
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from spmd_rl.parallel.ranks import Ranks
from spmd_rl.storage import atomic_file, json_line
from spmd_rl.types import Group

_MOST_OPEN_FILES = 256


def write_samples(path: Path, groups: Iterable[Group], decode: Callable[[list[int]], str], ranks: Ranks) -> None:
    """In the order of the draws, however many ranks there are."""
    parts = path.with_name(f".{path.name}.parts")
    parts.mkdir(parents=True, exist_ok=True)
    lines = [json_line(row) for group in sorted(groups, key=lambda g: g.draw) for row in _rows(group, decode)]
    if lines:
        (parts / str(ranks.rank)).write_bytes(b"".join(lines))
    written = [parts / str(rank) for rank, count in enumerate(ranks.gather(len(lines))) if count]
    if ranks.rank == 0:
        _merge(written, path)
        shutil.rmtree(parts)


def _rows(group: Group, decode: Callable[[list[int]], str]) -> Iterator[dict[str, Any]]:
    prompt, text = group.prompt, decode(group.prompt.token_ids)
    for sample in group.samples:
        is_trained = not any(map(math.isnan, sample.log_probs))  # validation asks for no log-probs
        yield {
            "uid": group.draw,
            "row": prompt.row,
            "data_source": prompt.data_source,
            "input": text,
            "output": sample.text,
            "gts": prompt.ground_truth,
            "score": sample.score.value,
            "extracted_answer": sample.score.answer,
            "reward_failure": sample.score.failure,
            "finish_reason": sample.finish_reason,
            **({"messages": sample.conversation(prompt)} if sample.messages else {}),
            "prompt_ids": prompt.token_ids,
            "response_ids": sample.token_ids,
            "response_mask": sample.mask,
            **({"log_probs": sample.log_probs, "weight_versions": sample.weight_versions} if is_trained else {}),
        }


def _merge(parts: list[Path], path: Path) -> None:
    while len(parts) > _MOST_OPEN_FILES:
        merged = parts[0].with_name(f"merged-{len(parts)}")
        _merge(parts[:_MOST_OPEN_FILES], merged)
        parts = [*parts[_MOST_OPEN_FILES:], merged]
    with ExitStack() as stack, atomic_file(path) as file:
        sources = [stack.enter_context(part.open("rb")) for part in parts]
        file.writelines(heapq.merge(*sources, key=lambda line: json.loads(line[: line.index(b",")] + b"}")["uid"]))
