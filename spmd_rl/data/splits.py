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
_HELD_OUT = re.compile(r"(?<![a-z])(test|valid|eval|dev(test|set)?\b|val(set)?\b|held ?out|hold ?out)")
_WANTED = {"data.train_files": ("train",), "data.val_files": ("validation", "test")}


def split_of(name: str) -> str | None:
    """The split that a file is named as, or else the first that a name such as train/eval_like.parquet mentions."""
    own = _stem(name)
    if SPLITS.get(own) == "train":  # the hub calls a folder's only split so, also in test/
        own = next((folder for folder in name.lower().split("/")[:-1] if folder in SPLITS), own)
    endings = [word.lower() for word in re.findall("(?<=[a-z0-9])(Train|Test|Val)(?![a-zA-Z])", name)]  # not HumanEval
    return next((SPLITS[word] for word in (own, *_words(name), *endings) if word in SPLITS), None)


def choose_split(files: dict[str, File], pattern: str, key: str) -> list[File]:
    """The files that `key` takes from a folder or glob. They are given by their paths inside it."""
    names = _choose(list(files), pattern, key)
    doubtful = [name for name in names if _HELD_OUT.search(" ".join(_words(name)))]
    if key == "data.train_files" and 0 < len(doubtful) < len(names):
        warn(f"{key}: {pattern} also trains on {listed(doubtful)}. If that is held-out data, list the other files")
    return [files[name] for name in names]


def _choose(files: list[str], pattern: str, key: str) -> list[str]:
    splits = {name: split_of(name) for name in files}
    if len(set(splits.values())) < 2 and not (splits := _by_parts_of_words(files)):
        return files
    wanted = next((split for split in _WANTED.get(key, ()) if split in splits.values()), None)
    if wanted is None or (wanted != "train" and "train" not in splits.values()):  # a folder of benchmarks
        examples = {split: name for name, split in reversed(splits.items())}
        mixed = listed(sorted(examples.values()))
        warn(f"{key}: {pattern} mixes splits ({mixed}), and all are read. To take one, name its files")
        return files
    # A file whose name has no split counts as training data.
    left_out = dict.fromkeys(name for name, split in splits.items() if (split or "train") != wanted)
    if left_out:
        warn(f"{key} takes the {wanted} split of {pattern}, without {listed(list(left_out))}. To add files, list them")
    return [name for name in files if name not in left_out]


def _words(name: str) -> list[str]:
    return re.findall("[a-z]+", name.lower())


def _stem(name: str) -> str:
    """The words of a file's own name, without the `-00000-of-00001` of a shard."""
    return " ".join(_words(name.rpartition("/")[2].partition(".")[0])).removesuffix(" of")


def _by_parts_of_words(names: list[str]) -> dict[str, str | None]:
    """For training_data/my_test.jsonl, testset.jsonl or TestData.jsonl. Empty unless every file then has a split."""
    mentions = [re.findall(rf"(?<![a-z])({'|'.join(SPLITS)})(?:set|data)?(?![a-z])", name.lower()) for name in names]
    shared = len(os.path.commonprefix(mentions))  # noqa: RUF071
    found = [SPLITS[own[shared]] for own in mentions if own[shared:]]
    is_clear = len(found) == len(names) and {"train"} < set(found)
    return dict(zip(names, found, strict=True)) if is_clear else {}


def listed(names: list[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
