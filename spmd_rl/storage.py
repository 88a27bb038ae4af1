"""Files that appear whole or not at all, folder locks, content fingerprints and the cache folder."""

import base64
import errno
import fcntl
import hashlib
import json
import os
import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from spmd_rl.errors import UsageError

_SAMPLED_BLOCKS = 1024
_BLOCK_BYTES = 1 << 14


def cache_dir() -> Path:
    """The cache folder. It is under the home folder, which a requeued job finds again on any node."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "spmd_rl"
    return Path(os.environ.get("SPMD_RL_CACHE") or default).expanduser()


def is_url(path: str) -> bool:
    return "://" in path and not path.startswith(("file://", "local://"))


def local_path(path: str) -> Path:
    path = path.removeprefix("file://").removeprefix("local://")
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's raises for an unknown user)


@contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.tmp")
    try:
        with draft.open("wb") as file:
            yield file
        publish(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with atomic_file(path) as file:
        file.write(json.dumps(value, indent=1).encode())


def read_json(path: Path) -> Any:
    """The file's content, or None if it is missing."""
    try:
        return json.loads(path.read_bytes()) if path.exists() else None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is damaged: it is not JSON ({error})") from None


def json_line(row: dict[str, Any]) -> bytes:
    text = json.dumps(row, ensure_ascii=False, default=_as_text)
    for separator in "\u2028\u2029\x85":  # some readers break lines at these
        text = text.replace(separator, f"\\u{ord(separator):04x}")
    return text.encode(errors="backslashreplace") + b"\n"


def whole_json_lines(path: Path) -> Iterator[dict[str, Any]]:
    """The file's rows, without any that a kill cut short. NaN and infinity become None."""
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError, RecursionError):
            if isinstance(row := json.loads(line, parse_constant=lambda _: None), dict):
                yield row


def _as_text(value: Any) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def publish(draft: Path, path: Path) -> None:
    """Renames a finished file or folder into place, durably. A folder that is there already is replaced."""
    for written in (draft, *draft.rglob("*")):
        _flush(written)
    replaced = path.with_name(f".{path.name}.old")
    if path.is_dir():
        remove_quietly(replaced)
        path.rename(replaced)
    draft.replace(path)
    _flush(path.parent)
    remove_quietly(replaced)


def remove_folder(path: Path) -> None:
    """Hides the folder first, so that a kill leaves no half-deleted one under its name."""
    hidden = path.with_name(f".{path.name}.old")
    remove_quietly(hidden)
    remove_quietly(path.rename(hidden))


def remove_quietly(path: Path) -> None:
    """Removes a folder as far as it can. Of a link to one, only the link goes: the user has moved that folder."""
    if path.is_symlink():
        path.unlink()
    shutil.rmtree(path, ignore_errors=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot
            raise
    finally:
        os.close(descriptor)


def require_writable(folder: Path, key: str) -> None:
    """Raises UsageError unless the folder can be written, or made."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UsageError(f"{key}: cannot write in {folder}: {nearest} is not a writable folder")


def lock_folder(folder: Path, advice: str) -> IO[str] | None:
    """Locks until the returned file closes or the process dies. Returns None if the file system has no locks."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / ".lock").open("a+")
    except OSError as error:
        raise UsageError(f"cannot write in {folder}: {error.strerror}. {advice}") from error
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.seek(0)
        raise UsageError(f"{folder} is in use by a live job ({file.read()}). {advice}") from None
    except OSError:
        file.close()
        return None
    file.truncate(0)
    file.write(f"process {os.getpid()} on {socket.gethostname()}")
    file.flush()
    return file


def fingerprint(*files: Path) -> str:
    """A hash of the files' content. Large ones are sampled evenly, as weights are too big to read twice."""
    digest = hashlib.sha256()
    for path in files:
        size = path.stat().st_size
        digest.update(str(size).encode())
        with path.open("rb") as file:
            for offset in range(0, size, max(_BLOCK_BYTES, size // _SAMPLED_BLOCKS)):
                file.seek(offset)
                digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()[:16]
