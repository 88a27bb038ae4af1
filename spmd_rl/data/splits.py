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
    return next((SPLITS[word] for word in re.findall("[a-z]+", name.lower()) if word in SPLITS), None)


def choose_split(files: dict[str, File], pattern: str, key: str) -> list[File]:
    """The files that `key` takes from a folder or glob. They are given by their paths inside it."""
    splits = {name: split_of(name) for name in files}
    if len(set(splits.values())) < 2 and not (splits := _by_parts_of_words(list(files))):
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


def _by_parts_of_words(names: list[str]) -> dict[str, str | None]:
    """For training_data/test.jsonl, testset.jsonl or TestData.jsonl. Empty unless every file then has a split."""
    mentions = [re.findall(rf"(?<![a-z])({'|'.join(SPLITS)})(?:set|data)?(?![a-z])", name.lower()) for name in names]
    shared = len(os.path.commonprefix(mentions))  # noqa: RUF071
    found = [SPLITS[own[shared]] for own in mentions if own[shared:]]
    is_clear = len(found) == len(names) and {"train"} < set(found)
    return dict(zip(names, found, strict=True)) if is_clear else {}


def listed(names: list[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
