"""Expands paths, globs, folders and URLs into files of a known format."""

import bz2
import glob
import gzip
import io
import lzma
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import fsspec
import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from spmd_rl.console import warn
from spmd_rl.data.gym import SCHEME
from spmd_rl.data.splits import choose_split, listed
from spmd_rl.errors import UsageError
from spmd_rl.in_memory import InMemory, was_in_memory
from spmd_rl.storage import is_url

_SUFFIXES = (".parquet", ".pq", ".arrow", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_SYNONYMS = {".pq": "parquet", ".ndjson": "jsonl"}
_DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    **dict.fromkeys((".zst", ".zstd"), lambda file: io.BytesIO(pa.CompressedInputStream(file, "zstd").read())),
}
_ENDINGS = f"end in one of {', '.join(_SUFFIXES)}, with or without one of {', '.join(_DECOMPRESSORS)}"
Skip = Callable[[Any, str], bool]  # takes a file system and a path
# What data sets keep beside their rows. The caches of `datasets` hold changed copies of them.
_NOTES = re.compile(
    r"dataset_(infos?|dict)\.json|state\.json|cache-\w+\.arrow|_SUCCESS|_(common_)?metadata"
    r"|(?i:(readme|licen[cs]e)(\.txt)?|.*\.(md|py|ya?ml))"
)


@dataclass(frozen=True)
class DataFile:
    system: Any
    path: str
    name: str  # as shown in messages

    @property
    def unpacked(self) -> PurePosixPath:
        """The path without the suffix of its compression."""
        path = PurePosixPath(self.path)
        return path.with_suffix("") if path.suffix.lower() in _DECOMPRESSORS else path

    @property
    def format(self) -> str | None:
        suffix = self.unpacked.suffix.lower()
        return _SYNONYMS.get(suffix, suffix[1:]) if suffix in _SUFFIXES else None

    @contextmanager
    def open(self) -> Iterator[Any]:
        """Opens the file's bytes, decompressed. pandas' `a.parquet.gz` is compressed only inside, despite its name."""
        suffix = PurePosixPath(self.path).suffix.lower()
        with self.system.open(self.path, "rb") as file:
            if suffix in _DECOMPRESSORS and suffix != ".gz" and self.format != "parquet":
                yield _DECOMPRESSORS[suffix](file)
                return
            is_zipped = file.read(2) == b"\x1f\x8b"
            file.seek(0)
            yield gzip.GzipFile(fileobj=file) if is_zipped else file


def find_files(patterns: Sequence[str], key: str, skip: Skip | None = None) -> list[DataFile]:
    """Returns files in the order of `patterns`. Within a folder or glob they are sorted, and `skip` leaves some out."""
    files = []
    for pattern in patterns:
        if isinstance(pattern, InMemory) or pattern.startswith(SCHEME):  # rows without a file
            files.append(DataFile(None, "", pattern))
            continue
        try:
            found = _expand(pattern)
        except (OSError, ValueError, ImportError) as error:
            raise UsageError(f"{key}: cannot read {pattern}: {error}") from error
        found = {name: file for name, file in found.items() if not (name and skip and skip(file.system, file.path))}
        files += choose_split(_readable(found, pattern, key), pattern, key)
    return files


def _readable(found: dict[str, DataFile], pattern: str, key: str) -> dict[str, DataFile]:
    """The files that hold rows. Any other is named."""
    if not found and was_in_memory(pattern):
        raise UsageError(f"{key}: {pattern} was given to a run in Python, and is not stored. Name a file in its place")
    if not found:
        hint = " Give several files as a list: [a,b]." if "," in pattern else ""
        raise UsageError(f"{key}: no data file at {pattern}.{hint}")
    readable = {name: file for name, file in found.items() if file.format and "/_" not in f"/{name}"}
    others = listed([file.name for name, file in found.items() if name not in readable])
    rule = f"must {_ENDINGS}" if "" in found else f"must {_ENDINGS}, and not begin with _"
    if not readable:
        raise UsageError(f"{key}: no data file at {pattern}: {others} {rule}")
    if others:
        warn(f"{key}: not read: {others}. A data file {rule}")
    return readable


def _expand(pattern: str) -> dict[str, DataFile]:
    """The files, by their paths below the part of the pattern that is spelled out. That is "" for a single file."""
    system, path = fsspec.core.url_to_fs(pattern)
    if system.isfile(path):
        return {"": DataFile(system, path, pattern)}
    if is_url(pattern) and not glob.has_magic(path):
        system.info(path)  # raises with the cause, where `isfile` says only no
    is_folder = system.isdir(path)
    if not (is_folder or glob.has_magic(path)):
        return {}
    if isinstance(system, LocalFileSystem):  # fsspec does not follow links to folders
        paths = _local_files([path] if is_folder else sorted(glob.glob(path, recursive=True)))  # noqa: PTH207
    else:
        paths = [inner for match in ([path] if is_folder else system.glob(path)) for inner in system.find(match)]
    # A hidden folder counts only where the user spelled it out, before any wildcard.
    spelled = path if is_folder else re.split(r"[*?\[]", path)[0].rpartition("/")[0]
    inside = {inner[len(spelled) :].lstrip("/"): inner for inner in sorted(paths)}
    return {
        name: DataFile(system, inner, system.unstrip_protocol(inner) if is_url(pattern) else inner)
        for name, inner in inside.items()
        if "/." not in f"/{name}" and not _NOTES.fullmatch(name.rpartition("/")[2])
    }


def _local_files(matches: list[str]) -> list[str]:
    """The files at and under the matches. A folder that several links lead to is read once."""
    files: dict[Path, str] = {}
    visited = set()
    waiting = [Path(match) for match in reversed(matches)]
    while waiting:
        path = waiting.pop()
        if not path.is_dir():
            files.setdefault(path.parent.resolve() / path.name, os.fspath(path))
        elif path.resolve() not in visited:
            visited.add(path.resolve())
            waiting += sorted((inner for inner in path.iterdir() if not inner.name.startswith(".")), reverse=True)
    return list(files.values())
