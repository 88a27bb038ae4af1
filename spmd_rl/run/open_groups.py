"""Groups that were sampled, or begun, but not yet trained on, as a checkpoint holds them."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from spmd_rl.storage import atomic_file, read_json
from spmd_rl.types import Group, Score, Sequence, Task, Trajectory

_FOLDER = "rollouts"
_FORMAT_1_ARRAYS = {"token_ids": "token_ids", "log_probs": "log_probs"}
_FORMAT_1_ARRAYS |= {"mask": "loss_mask", "weight_versions": "weight_version"}


def write_open_groups(checkpoint: Path, groups: list[Group]) -> list[Path]:
    """Writes one rank's groups as a pickle of plain dicts and lists, and returns the files."""
    if not groups:
        return []
    with atomic_file(path := checkpoint / _FOLDER / f"{groups[0].draw}.pkl") as file:
        pickle.dump(list(map(_as_dict, groups)), file)
    return [path]


def read_open_groups(checkpoint: Path, share: slice, get_task: Callable[[int], Task], redraws: bool) -> list[Group]:
    """The groups in a share of the files. `get_task` gives a draw its task with `redraws`, or if none was stored."""
    groups = []
    for part in sorted((checkpoint / _FOLDER).glob("*"))[share]:
        held = map(_from_format_1, read_json(part)) if part.suffix == ".json" else pickle.loads(part.read_bytes())
        for stored in held:
            task = (not redraws and _loaded(stored.get("task"))) or get_task(stored["draw"])
            trajectories = list(map(_trajectory, stored["trajectories"]))
            groups.append(Group(stored["draw"], task, stored["prompt_ids"], trajectories))
    return groups


def _as_dict(group: Group) -> dict[str, Any]:
    """Like `dataclasses.asdict`, without its slow copy of each token."""
    trajectories = [
        vars(each) | {"sequences": list(map(vars, each.sequences)), "score": vars(each.score)}
        for each in group.trajectories
    ]
    return {
        "draw": group.draw,
        "task": _pickled(group.task),
        "prompt_ids": group.prompt_ids,
        "trajectories": trajectories,
    }


def _pickled(task: Task) -> bytes | None:
    with suppress(Exception):  # data.transform may put anything in a row
        return pickle.dumps(vars(task))
    return None


def _loaded(task: bytes | None) -> Task | None:
    with suppress(Exception):  # it may hold a class from a file that has moved
        return Task(**pickle.loads(task)) if task else None
    return None


def _trajectory(stored: dict[str, Any]) -> Trajectory:
    """An array that was declared after the checkpoint was written gets its fill value."""
    sequences = [Sequence(**arrays) for arrays in stored["sequences"]]
    return replace(Trajectory(**stored), sequences=sequences, score=Score(**stored["score"]))


def _from_format_1(group: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has no tasks, and its samples hold only the response's tokens."""
    for sample in group["samples"]:
        sequence = Sequence(list(group["prompt_ids"]))
        sequence.extend(Sequence(**{name: sample.pop(old) for old, name in _FORMAT_1_ARRAYS.items()}))
        sample["sequences"] = [vars(sequence)]
    return group | {"trajectories": group["samples"]}
