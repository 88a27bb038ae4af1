"""Tells a data set's splits apart by their names, so that a folder's test rows are not trained on."""

import os
import re
from typing import TypeVar

from spmd_rl.console import warn

File = TypeVar("File")
SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_WANTED = {"data.train_files": ("train",), "data.val_files": ("validation", "test")}


def split_of(name: str) -> str | None:
    """The first split that a name such as data/train-00000.parquet mentions."""
    return next(iter(_mentioned(name)), None)


def _mentioned(name: str) -> list[str]:
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return [SPLITS[stem] for word in words if (stem := re.sub("(?:set|data)$", "", word)) in SPLITS]


def choose_split(files: dict[str, File], pattern: str, key: str) -> list[File]:
    """The files that `key` takes from a folder or glob. They are given by their paths inside it."""
    mentions = {name: _mentioned(name) for name in files}
    shared = len(os.path.commonprefix(list(mentions.values())))  # noqa: RUF071 (as in training_data/test.jsonl)
    splits = {name: next(iter(own[shared:] or own), None) for name, own in mentions.items()}
    if len(set(splits.values())) < 2:
        return list(files.values())
    wanted = next((split for split in _WANTED.get(key, ()) if split in splits.values()), None)
    if wanted is None:
        examples = {split: name for name, split in reversed(splits.items())}
        mixed = listed(sorted(examples.values()))
        warn(f"{key}: {pattern} mixes splits ({mixed}), and all are read. To take one, name its files")
        return list(files.values())
    # A file whose name has no split counts as training data.
    left_out = dict.fromkeys(name for name, split in splits.items() if (split or "train") != wanted)
    if left_out:
        warn(f"{key} takes the {wanted} split of {pattern}, without {listed(list(left_out))}. To add files, list them")
    return [file for name, file in files.items() if name not in left_out]


def listed(names: list[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
