"""Expands paths, globs, folders and URLs into files of a known format."""

import glob
import gzip
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import fsspec

from spmd_rl.errors import UsageError
from spmd_rl.storage import is_url

_SUFFIXES = (".parquet", ".pq", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_SYNONYMS = {".pq": "parquet", ".ndjson": "jsonl"}
Skip = Callable[[Any, str], bool]  # takes a file system and a path
_DATASET_NOTES = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


@dataclass(frozen=True)
class DataFile:
    system: Any
    path: str
    name: str  # as shown in messages

    @property
    def format(self) -> str | None:
        suffix = PurePosixPath(self.path.lower().removesuffix(".gz")).suffix
        return _SYNONYMS.get(suffix, suffix[1:]) if suffix in _SUFFIXES else None

    @contextmanager
    def open(self) -> Iterator[Any]:
        """Opens the file's bytes, unzipped if they are gzipped: pandas' `a.parquet.gz` is not, despite its name."""
        with self.system.open(self.path, "rb") as file:
            is_zipped = file.read(2) == b"\x1f\x8b"
            file.seek(0)
            yield gzip.GzipFile(fileobj=file) if is_zipped else file


def find_files(patterns: Sequence[str], key: str, skip: Skip | None = None) -> list[DataFile]:
    """Returns files in the order of `patterns`. Within a folder or glob they are sorted, and `skip` leaves some out."""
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
            raise UsageError(f"{key}: {pattern} must end in one of {', '.join(_SUFFIXES)}, with or without .gz")
        files += found
    return files


def _expand(pattern: str, skip: Skip | None) -> list[DataFile]:
    system, path = fsspec.core.url_to_fs(pattern)
    if system.isfile(path):
        return [DataFile(system, path, pattern)]
    if is_url(pattern) and not glob.has_magic(path):
        system.info(path)  # raises with the cause, where `isfile` says only no
    matches = [path] if system.isdir(path) else system.glob(path) if glob.has_magic(path) else []
    # A hidden folder counts only where the user spelled it out, before any wildcard.
    spelled = path if matches == [path] else re.split(r"[*?\[]", path)[0].rpartition("/")[0]
    paths = {inner for match in matches for inner in system.find(match) if not _is_hidden(inner[len(spelled) :])}
    files = [DataFile(system, p, system.unstrip_protocol(p) if is_url(pattern) else p) for p in sorted(paths)]
    return [file for file in files if file.format and not (skip and skip(system, file.path))]


def _is_hidden(relative: str) -> bool:
    return any(part.startswith((".", "_")) or part in _DATASET_NOTES for part in relative.split("/"))
