"""A checkpoint's manifest: its state, and the size and checksum of each of its files. Format 1 has no checksums."""

import json
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from spmd_rl.errors import UsageError
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.runtime.status import Progress

FORMAT_VERSION = 2
MANIFEST = "checkpoint.json"
_CHUNK_BYTES = 64 << 20

T = TypeVar("T")
Checksums = dict[str, int]  # by the file's name within the checkpoint
Verify = Callable[[Path, Checksums], None]  # raises DamagedCheckpoint


class DamagedCheckpoint(Exception):
    pass


def checksum(path: Path, progress: Progress) -> int:
    """The file's CRC-32. Reading and zlib both release the GIL, so training goes on meanwhile."""
    value = 0
    chunk = memoryview(bytearray(min(_CHUNK_BYTES, path.stat().st_size + 1)))  # fresh pages would cost a third more
    with path.open("rb") as file:
        while size := file.readinto(chunk):
            value = zlib.crc32(chunk[:size], value)
            progress()
    return value


def write_manifest(folder: Path, state: dict[str, Any], known: Checksums, progress: Progress) -> None:
    """Lists all files in the folder, and reads those whose checksums are not `known`."""
    files = {str(path.relative_to(folder)): path.stat().st_size for path in folder.rglob("*") if path.is_file()}
    checksums = known | {name: checksum(folder / name, progress) for name in files if name not in known}
    manifest = {"format_version": FORMAT_VERSION, "state": state, "files": files, "checksums": checksums}
    (folder / MANIFEST).write_text(json.dumps(manifest | {"own_checksum": _own_checksum(manifest)}, indent=1))


def read_manifest(folder: Path) -> dict[str, Any]:
    """The manifest, if it is intact and its files have their sizes. Else raises DamagedCheckpoint."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except OSError as error:
        raise DamagedCheckpoint(_unreadable(MANIFEST, error)) from None
    except (ValueError, RecursionError):
        raise DamagedCheckpoint(f"{MANIFEST} is cut short, or is not JSON") from None
    if not _is_intact(manifest, folder):
        raise DamagedCheckpoint(f"{MANIFEST} has changed since it was written")
    for name, size in manifest["files"].items():
        try:
            found = (folder / name).stat().st_size
        except (OSError, ValueError) as error:
            raise DamagedCheckpoint(_unreadable(name, error)) from None
        if found != size:
            raise DamagedCheckpoint(f"{name} has {found} bytes, not {size}")
    return manifest


def verify_alone(folder: Path, checksums: Checksums) -> None:
    if damage := _first_damage(folder, checksums, lambda: None):
        raise DamagedCheckpoint(damage)


def on_first_with_verify(ranks: Ranks, function: Callable[[Verify], T]) -> T:
    """Like `ranks.on_first`, but whenever `function` verifies a checkpoint, each rank reads a share of its files."""

    def verify(folder: Path, checksums: Checksums) -> None:
        ranks.gather((folder, checksums))
        if damage := _shared_damage(folder, checksums, ranks):
            raise DamagedCheckpoint(damage)

    result: Any = function(verify) if ranks.rank == 0 else None
    while request := ranks.gather(None)[0]:  # rank 0 gets here once it has no more
        _shared_damage(request[0], request[1], ranks)
    return ranks.gather(result)[0]


def _shared_damage(folder: Path, checksums: Checksums, ranks: Ranks) -> str:
    names = sorted(checksums)[ranks.rank :: ranks.size]  # the shards sort together, so they are spread evenly
    own = _first_damage(folder, {name: checksums[name] for name in names}, ranks.status.progress)
    return next(filter(None, ranks.gather(own)), "")


def _first_damage(folder: Path, checksums: Checksums, progress: Progress) -> str:
    for name, expected in checksums.items():
        try:
            if checksum(folder / name, progress) != expected:
                return f"{name} does not match its checksum"
        except OSError as error:
            return _unreadable(name, error)
    return ""


def _is_intact(manifest: Any, folder: Path) -> bool:
    match manifest:
        case {"format_version": int(version)} if version > FORMAT_VERSION:
            raise UsageError(f"{folder / MANIFEST} has format {version}, which needs a newer spmd_rl")
        case {"own_checksum": expected, **rest}:
            return _own_checksum(rest) == expected
        case {"format_version": 1, "files": dict(), "state": {"step": int(), "draws": int(), "identity": dict()}}:
            return "checksums" not in manifest
    return False


def _own_checksum(manifest: dict[Any, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())


def _unreadable(name: str, error: Exception) -> str:
    return f"{name} is missing" if isinstance(error, FileNotFoundError) else f"{name} cannot be read: {error}"
