"""Writes the samples of all ranks into one file, without any rank holding them all."""

import heapq
import json
import math
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from spmd_rl.images import thumbnails
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.storage import atomic_file, json_line
from spmd_rl.types import Group

Decode = Callable[[list[int]], str]
Rows = Callable[[Group], Iterable[dict[str, Any]]]
_MOST_OPEN_FILES = 256
_FIELD_NAMES = {"token_ids": "response_ids", "loss_mask": "response_mask", "weight_version": "weight_versions"}


def write_samples(path: Path, groups: Iterable[Group], rows: Rows, ranks: Ranks) -> None:
    """Writes a line for each trajectory, in the order of the draws. An OSError is raised on all ranks together."""
    parts = path.with_name(f".{path.name}.parts")
    lines = [json_line(row) for group in sorted(groups, key=lambda g: g.draw) for row in rows(group)]
    written = [parts / str(rank) for rank, count in enumerate(ranks.gather(len(lines))) if count]
    with _failing_together(ranks):
        parts.mkdir(parents=True, exist_ok=True)
        if lines:
            (parts / str(ranks.rank)).write_bytes(b"".join(lines))
    with _failing_together(ranks):
        if ranks.rank == 0:
            _merge(written, path)
            shutil.rmtree(parts)


@contextmanager
def _failing_together(ranks: Ranks) -> Iterator[None]:
    """Waits for all ranks to end the block, and raises on each if any had an OSError."""
    own = None
    try:
        yield
    except OSError as error:
        own = error
    if first := next(filter(None, ranks.gather(own)), None):
        raise own or first


def sample_rows(group: Group, decode: Decode, is_trained: bool = True) -> Iterator[dict[str, Any]]:
    has_advantages = is_trained and not (group.greedy and group.greedy.score.failure)
    decode_prompt = cache(lambda ids: decode(list(ids)))
    for trajectory in group.trajectories:
        prompt = group.prompt(trajectory)
        response = group.response(trajectory)
        is_split = len(trajectory.sequences) > 1
        row = {
            "uid": group.draw,
            "row": group.task.id,
            "data_source": group.task.data_source,
            "input": decode_prompt(tuple(prompt)),
            "output": decode(response.token_ids) if is_split else trajectory.text,
            "gts": group.task.ground_truth,
            "score": trajectory.score.value,
            "advantage": trajectory.advantage if has_advantages and trajectory.score.value is not None else None,
            "reward_details": trajectory.score.reward_details,
            "extracted_answer": trajectory.score.answer,
            "reward_failure": trajectory.score.failure,
            "finish_reason": trajectory.finish_reason,
            **({"messages": trajectory.transcript(group.task)} if trajectory.messages else {}),
            "prompt_ids": prompt,
            **{_FIELD_NAMES.get(name, name): values for name, values in vars(response).items()},
        }
        if any(map(math.isnan, response.log_probs)):  # validation asks for none
            del row["log_probs"], row["weight_versions"]
        del row["routed_experts"]
        if not any(response.kept_tokens):
            del row["kept_tokens"]
        if is_split:
            row["sequences"] = [{"token_ids": each.token_ids, "mask": each.loss_mask} for each in trajectory.sequences]
        if images := thumbnails(each.token_ids for each in trajectory.sequences):
            row["images"] = images
        yield row


def _merge(parts: list[Path], path: Path) -> None:
    while len(parts) > _MOST_OPEN_FILES:
        merged = parts[0].with_name(f"merged-{len(parts)}")
        _merge(parts[:_MOST_OPEN_FILES], merged)
        parts = [*parts[_MOST_OPEN_FILES:], merged]
    with ExitStack() as stack, atomic_file(path) as file:
        sources = [stack.enter_context(part.open("rb")) for part in parts]
        file.writelines(heapq.merge(*sources, key=lambda line: json.loads(line[: line.index(b",")] + b"}")["uid"]))
