"""Starts a program under its guard, and reads how it ended."""

import asyncio
import contextlib
import functools
import marshal
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from spmd_rl.errors import RunError, UsageError
from spmd_rl.sandbox.seccomp import MACHINES

_MEANS = ("namespaces", "landlock")
_PROBE = "import threading; threading.Thread(target=print, args=['confined']).start()"
# Imported, since a script would be compiled anew each time; and not as part of this package, whose imports are slow.
_GUARD = f"import sys; sys.path[0] = {str(Path(__file__).parent)!a}; import guard; guard.main()"
_SYSTEM = "/lib /lib64 /usr/lib /usr/lib64 /usr/local/lib /usr/share/zoneinfo /etc/ld.so.cache /dev/null /dev/urandom"
# Each thread of a maths library, and each arena of malloc, would take from the program's address space.
_ENVIRONMENT = {"LANG": "C.UTF-8", "PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}


@dataclass(frozen=True)
class Result:
    """`exit_code` is negative if a signal ended the program, as it does when time is up."""

    stdout: str
    stderr: str
    exit_code: int
    timed_out: bool


@dataclass
class Program:
    """A running program. Its guard reports on `line`, and ends the program when that closes."""

    line: socket.socket
    stdout: BinaryIO
    stderr: BinaryIO

    def end(self) -> None:
        self.line.shutdown(socket.SHUT_WR)

    def wait(self) -> Result:
        return self._result(self.line.recv(4096))

    async def result(self) -> Result:
        self.line.setblocking(False)
        return self._result(await asyncio.get_running_loop().sock_recv(self.line, 4096))

    def _result(self, message: bytes) -> Result:
        """Raises RunError if the sandbox itself failed, which says nothing about the program."""
        report = marshal.loads(message) if message else f"its guard died. {_text(self.stderr)[-500:]}".strip()
        if isinstance(report, str):
            raise RunError(f"the sandbox failed: {report}")
        return Result(_text(self.stdout), _text(self.stderr), *report)


@functools.cache
def find_means() -> str:
    """The first means that works here. Only a trial can tell: a container or a security module may forbid any step."""
    if (machine := os.uname().machine) not in MACHINES:
        raise UsageError(f"code cannot be confined on {machine}: the sandbox knows {' and '.join(MACHINES)}")
    reasons = []
    for means in _MEANS:
        try:
            with start(_PROBE, b"", timeout=10, memory_mb=1024, means=means) as program:
                result = program.wait()
            if result.stdout == "confined\n":
                return means
            reasons.append(f"With {means}, a trial ended with status {result.exit_code}: {result.stderr[-300:]}")
        except (RunError, OSError) as error:
            reasons.append(f"With {means}, {error}")
    raise UsageError(
        f"code cannot be confined on this machine, so none is run. {'. '.join(reasons)}. "
        "The sandbox needs Linux 5.12 or later, seccomp, and either unprivileged user namespaces or Landlock"
    )


@contextlib.contextmanager
def start(
    code: str,
    stdin: bytes,
    timeout: float,
    memory_mb: int,
    channels: Sequence[int] = (),
    clock: int | None = None,
    means: str | None = None,
) -> Iterator[Program]:
    """Nothing of the program is left after the block.

    It keeps the descriptors in `channels`. A partner that it works with may write its process id to the pipe
    `clock`: `timeout` then starts anew, and counts the time of both.
    """
    packages = [path for path in sys.path if Path(path).name in ("site-packages", "dist-packages")]
    libraries = _library_folders()
    with contextlib.ExitStack() as stack:
        request = {
            "means": means or find_means(),
            "code": code.encode(errors="replace"),
            "timeout": float(timeout),
            "memory_mb": int(memory_mb),
            "packages": packages,
            "readable": _readable([*packages, *libraries]),
            "folder": stack.enter_context(tempfile.TemporaryDirectory(prefix="spmd_rl-sandbox-")),
            "caller": os.getpid(),
            "channels": sorted(channels),
            "clock": clock,
        }
        contents = (marshal.dumps(request), stdin, b"", b"")
        orders, given, stdout, stderr = (stack.enter_context(_memory_file(each)) for each in contents)
        ours, theirs = map(stack.enter_context, socket.socketpair(type=socket.SOCK_SEQPACKET))
        guard = subprocess.Popen(
            [sys.executable, "-S", "-Xutf8", "-c", _GUARD, str(theirs.fileno()), str(orders.fileno())],
            stdin=given,
            stdout=stdout,
            stderr=stderr,
            pass_fds=[theirs.fileno(), orders.fileno(), *channels, *([] if clock is None else [clock])],
            env=_ENVIRONMENT | ({"LD_LIBRARY_PATH": ":".join(libraries)} if libraries else {}),
            start_new_session=True,
        )
        theirs.close()
        program = Program(ours, stdout, stderr)
        stack.callback(guard.wait)
        stack.callback(program.end)
        yield program


def _library_folders() -> list[str]:
    """What a Python from a cluster's modules needs of LD_LIBRARY_PATH. Other entries may be a user's own folders."""
    folders = map(Path, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    return [str(folder) for folder in folders if folder.is_absolute() and folder.name in ("lib", "lib64")]


def _readable(folders: list[str]) -> list[str]:
    """The system's libraries, Python's and `folders`, each also by its real path. Outer folders come first."""
    python = [f"{prefix}/{name}" for prefix in (sys.base_prefix, sys.prefix) for name in ("lib", "lib64")]
    paths = [Path(path) for path in (*_SYSTEM.split(), *python, *folders) if Path(path).exists()]
    return sorted({name for path in paths for name in (os.path.normpath(path.absolute()), str(path.resolve()))})


def _memory_file(content: bytes) -> BinaryIO:
    """A file in place of a pipe: nobody has to drain it, and the limit on a file's size bounds the output."""
    file = os.fdopen(os.memfd_create("sandbox"), "r+b")
    file.write(content)
    file.flush()
    file.seek(0)
    return file


def _text(file: BinaryIO) -> str:
    return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0).decode(errors="replace")
