"""Expands paths, globs, folders and URLs into files of a known format."""

import glob
import gzip
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import fsspec

from spmd_rl.errors import UsageError
from spmd_rl.storage import is_url

FORMATS = {
    ".parquet": "parquet",
    ".pq": "parquet",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
}
Skip = Callable[[Any, str], bool]  # takes a file system and a path
_DATASET_NOTES = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


@dataclass(frozen=True)
class DataFile:
    system: Any
    path: str
    name: str  # as shown in messages

    @property
    def format(self) -> str | None:
        return FORMATS.get(PurePosixPath(self.path.lower().removesuffix(".gz")).suffix)

    @contextmanager
    def open(self) -> Iterator[Any]:
        """Bytes, unzipped if they are gzipped, whatever the name says."""
        with self.system.open(self.path, "rb") as file:
            is_zipped = file.read(2) == b"\x1f\x8b"
            file.seek(0)
            yield gzip.GzipFile(fileobj=file) if is_zipped else file


def find_files(patterns: Sequence[str], key: str, skip: Skip | None = None) -> list[DataFile]:
    """In the order given, and by name within a folder or glob. Only there does `skip` leave files out."""
    files = []
    for pattern in patterns:
        try:
            found = _expand(pattern, skip)
        except (OSError, ValueError, ImportError) as error:
            raise UsageError(f"{key}: cannot read {pattern}: {error}") from error
        if not found:
            hint = " Give several files as a list: [a,b]." if "," in pattern else ""
            raise UsageError(f"{key}: no data file at {pattern}.{hint}")
        if found[0].format is None:
            raise UsageError(f"{key}: {pattern} must end in one of {', '.join(FORMATS)}, with or without .gz")
        files += found
    return files


def _expand(pattern: str, skip: Skip | None) -> list[DataFile]:
    system, path = fsspec.core.url_to_fs(pattern)
    if system.isfile(path):
        return [DataFile(system, path, pattern)]
    if is_url(pattern) and not glob.has_magic(path):
        system.info(path)  # raises with the cause, where `isfile` says only no
    matches = [path] if system.isdir(path) else system.glob(path) if glob.has_magic(path) else []
    paths = {
        inner
        for match in matches
        for inner in (system.find(match) if system.isdir(match) else [match])
        if not _is_hidden(inner[len(_fixed_part(path, is_folder=matches == [path])) :])
    }
    files = [DataFile(system, p, system.unstrip_protocol(p) if is_url(pattern) else p) for p in sorted(paths)]
    return [file for file in files if file.format and not (skip and skip(system, file.path))]


def _fixed_part(path: str, is_folder: bool) -> str:
    """The part that the user spelled out, in which a hidden name is meant."""
    while not is_folder and glob.has_magic(path):
        path = path.rpartition("/")[0]
    return path


def _is_hidden(relative: str) -> bool:
    parts = PurePosixPath(relative).parts
    return any(part.startswith((".", "_")) or part in _DATASET_NOTES for part in parts)
