"""What a step leaves in the run folder: the groups that tell most, and how each task went."""

import math
import statistics
from collections.abc import Iterator
from functools import partial
from itertools import chain, groupby
from os.path import commonprefix
from typing import Any, NamedTuple

from spmd_rl.config.schema import TrainerConfig
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.run.folder import RunFolder, resolved
from spmd_rl.run.metrics import MetricsLog
from spmd_rl.run.samples import Decode, sample_rows, write_samples
from spmd_rl.run.tally import is_graded, is_right
from spmd_rl.types import Group, Rollout, Sequence, Trajectory

_RUN_BYTES = 400_000_000  # of samples/, shared among the run's steps
_MOST_SHARES = 5000  # a longer run, which may be meant to be stopped by hand, gets more bytes
_MOST_REPEATED_CHARACTERS = 10_000  # a larger ground truth is written only with its group's first sample
_BYTES_PER_TOKEN = 40  # its text, id, mask, log-prob and weight version


class _Candidate(NamedTuple):
    draw: int
    size: int  # in bytes, roughly
    merits: dict[str, float]  # by reason to keep it


def keep_step(config: TrainerConfig, rollout: Rollout, total_steps: int, decode: Decode, ranks: Ranks) -> None:
    step = rollout.version + 1
    folder = RunFolder.of(config)
    own = folder.samples / f"{step}.jsonl"
    everything = resolved(config.rollout_data_dir)
    with ranks.status.phase("write_samples"):
        _log_pass_rates(folder, step, rollout.groups + rollout.dropped, ranks)
        candidates = sorted(chain(*ranks.gather(list(map(_candidate, rollout.groups)))))
        reasons = _choose(candidates)
        rows = partial(_kept_rows, decode=decode, reasons=reasons)
        if everything == folder.samples.resolve():
            write_samples(own, rollout.groups, rows, ranks)
            return
        if _is_due(step, total_steps, sum(each.size for each in candidates if each.draw in reasons)):
            write_samples(own, [group for group in rollout.groups if group.draw in reasons], rows, ranks)
        elif ranks.rank == 0:
            own.unlink(missing_ok=True)  # of an attempt that a resume has undone
        if everything:
            write_samples(everything / own.name, rollout.groups, partial(sample_rows, decode=decode), ranks)


def _candidate(group: Group) -> _Candidate:
    trajectories = group.trajectories
    scores = [each.score.value for each in trajectories if each.score.value is not None]
    merits = {
        "widest spread": statistics.pstdev(scores) if scores else 0,
        "longest": max(1, *map(group.response_length, trajectories)),
        "failed": sum(map(_has_failed, trajectories)),
        "cut off": sum(each.finish_reason == "length" for each in trajectories),
    }
    tokens = sum(len(sequence) for each in trajectories for sequence in each.sequences)
    texts = str([group.task.ground_truth, *(each.score.reward_details for each in trajectories)])
    return _Candidate(group.draw, _BYTES_PER_TOKEN * tokens + len(texts), merits)


def _has_failed(trajectory: Trajectory) -> bool:
    counts = trajectory.metrics
    return bool(trajectory.score.failure or counts.get("tools/errors") or counts.get("tools/timeouts"))


def _choose(candidates: list[_Candidate]) -> dict[int, list[str]]:
    """The draws to keep, each with its reasons. A tie goes to the earlier draw, whichever rank has it."""
    reasons: dict[int, list[str]] = {}
    for reason in candidates[0].merits:
        best = max(candidates, key=lambda each: each.merits[reason])
        if best.merits[reason] > 0:
            reasons.setdefault(best.draw, []).append(reason)
    return reasons


def _is_due(step: int, total_steps: int, size: int) -> bool:
    """Groups of up to twice a step's share are kept at every 2nd step, of up to four times at every 4th, and so on."""
    shares = size * min(total_steps, _MOST_SHARES) / _RUN_BYTES
    return step in (1, total_steps) or step % 2 ** math.ceil(math.log2(max(1, shares))) == 0


def _kept_rows(group: Group, decode: Decode, reasons: dict[int, list[str]]) -> Iterator[dict[str, Any]]:
    is_truth_large = len(str(group.task.ground_truth)) > _MOST_REPEATED_CHARACTERS
    for index, (trajectory, row) in enumerate(zip(group.trajectories, sample_rows(group, decode), strict=True)):
        if index and is_truth_large:
            row["gts"] = None
        row["kept"] = reasons.get(group.draw, [])
        if len(trajectory.sequences) > 1:
            row["branches"] = branches(trajectory.sequences, decode)
        yield row


def branches(sequences: list[Sequence], decode: Decode) -> list[dict[str, Any]]:
    """The sequences' prefix tree, parents first. A node ends where they part, or where sampled and given text meet."""
    nodes: list[dict[str, Any]] = []
    todo: list[tuple[int | None, int, list[Sequence]]] = [(None, 0, fork) for fork in _forks(sequences, 0)]
    while todo:
        parent, start, sharing = todo.pop()
        shared = commonprefix([each.token_ids[start:] for each in sharing])  # noqa: RUF071
        masks = zip(*(each.loss_mask[start : start + len(shared)] for each in sharing), strict=True)
        for is_sampled, run in groupby(map(any, masks)):
            end = start + len(list(run))
            nodes.append({"parent": parent, "text": decode(sharing[0].token_ids[start:end]), "sampled": is_sampled})
            parent = len(nodes) - 1
            start = end
        todo += [(parent, start, fork) for fork in _forks(sharing, start)]
    return nodes


def _forks(sequences: list[Sequence], place: int) -> list[list[Sequence]]:
    """The sequences that reach the place, by their token there. The earliest come last, for a stack."""
    by_token: dict[int, list[Sequence]] = {}
    for sequence in sequences:
        if place < len(sequence):
            by_token.setdefault(sequence.token_ids[place], []).append(sequence)
    return list(reversed(by_token.values()))


def _log_pass_rates(folder: RunFolder, step: int, groups: list[Group], ranks: Ranks) -> None:
    own = [(group.draw, str(group.task.data_source), _visit(group)) for group in groups if group.task.id is not None]
    tasks: dict[str, list[Any]] = {}
    for _, source, visit in sorted(chain(*ranks.gather(own))):
        tasks.setdefault(source, []).append(visit)
    if ranks.rank == 0:
        MetricsLog(folder.pass_rates).append(step, {"tasks": tasks})


def _visit(group: Group) -> list[Any]:
    """The task's id, how many of its samples were right, how many have a score, and their mean."""
    scores = [each.score for each in group.trajectories if is_graded(each.score)]
    mean = float(f"{statistics.fmean(score.value or 0 for score in scores):.4g}") if scores else None
    task_id = group.task.id if isinstance(group.task.id, int) else str(group.task.id)
    return [task_id, sum(map(is_right, scores)), len(scores), mean]
