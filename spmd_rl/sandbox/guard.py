"""The process that runs one program: it forks, the child confines itself, and the parent stays outside as its guard.

Every program pays for this module's imports. So it runs without `site`, and uses `os` in place of pathlib and shutil.
"""

# ruff: noqa: PTH101, PTH106, PTH108, PTH109, PTH112, PTH123, PTH208
import _signal  # type: ignore[import-not-found]
import errno
import gc
import marshal
import os
import resource
import select
import site
import sys
import time

import kernel  # type: ignore[import-not-found]
import seccomp  # type: ignore[import-not-found]

_THREADS = 128
_FILE_MB = 16  # also of standard output, and of standard error
_DISK_MB = 64  # with namespaces
_NEW_FILES = 64  # with Landlock, which has no quota
_TICK = 0.05
_SLOWEST = 30  # times the timeout, for a program that never gets a core or waits on a dead file system
_NUMBERS = seccomp.numbers()


def main() -> None:
    # A scheduler may signal every process of a job. That must not look like the program's failure.
    _signal.pthread_sigmask(_signal.SIG_SETMASK, (_signal.SIGUSR1, _signal.SIGTERM, _signal.SIGINT))
    _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
    line = int(sys.argv[1])
    with open(int(sys.argv[2]), "rb") as file:
        request = marshal.load(file)
    guard = os.getpid()
    gc.freeze()  # or the child would copy every page by collecting it
    try:
        kernel.forbid_new_privileges()
        counting = seccomp.counting_filter(counts_files=request["means"] == "landlock")
        listener = kernel.add_filter(counting, _NUMBERS["seccomp"], listens=True)
        if child := os.fork():
            _guard(child, listener, line, request)
        _confine(request, guard)
    except OSError as error:
        os.write(line, marshal.dumps(str(error)))
        os._exit(1)
    _close_descriptors(request["channels"])
    _run(request["code"], request["packages"], request["memory_mb"])


def _guard(child: int, listener: int, line: int, request: dict) -> None:
    """Ends the program when it must, removes its files, reports on `line` and exits."""
    timed_out = _watch(child, listener, line, request)
    os.kill(child, _signal.SIGKILL)
    exit_code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    _remove(request["folder"])
    os.write(line, marshal.dumps((exit_code, timed_out)))
    os._exit(0)


class _Clock:
    """Counts what programs compute and what they sleep. Waiting for a core is the machine's doing, and is free."""

    def __init__(self, pids: list[int], is_running: bool = True) -> None:
        self._pids = pids
        self._is_running = is_running
        self._cpu_before = sum(map(_cpu_seconds, pids))
        self._asleep = 0.0
        self._elapsed = 0.0

    def tick(self) -> float:
        """The seconds used so far. Ticks, unlike the time of day, stand still while a scheduler suspends the job."""
        self._elapsed += _TICK
        self._asleep += _TICK * (self._is_running and all(map(_is_asleep, self._pids)))
        computed = sum(map(_cpu_seconds, self._pids)) - self._cpu_before
        return max(computed + self._asleep, self._elapsed / _SLOWEST)


def _watch(child: int, listener: int, line: int, request: dict) -> bool:
    """Returns when the program ends, the caller hangs up or dies, or time is up, and says if it was the last."""
    ended = kernel.call("pidfd_open", child, 0)
    events = select.poll()
    for descriptor in {ended, line, listener, request["clock"]} - {None}:
        events.register(descriptor, select.POLLIN)
    left = {"threads": _THREADS, "files": _NEW_FILES}
    clock = _Clock([child], is_running=request["clock"] is None)
    next_tick = time.monotonic() + _TICK
    while os.getppid() == request["caller"]:
        ready = dict(events.poll(max(0.0, next_tick - time.monotonic()) * 1000))
        if ended in ready or line in ready:
            break
        if listener in ready:
            _ration(listener, left)
        if request["clock"] in ready:
            clock = _Clock([child, int.from_bytes(os.read(request["clock"], 4096)[-4:])])
        if time.monotonic() >= next_tick:
            next_tick = time.monotonic() + _TICK
            if clock.tick() >= request["timeout"]:
                return True
    return False


def _ration(listener: int, left: dict[str, int]) -> None:
    """Answers one request for a thread or a file. RLIMIT_NPROC would not bind root, and counts a user's other jobs."""
    try:
        call_id, number = kernel.receive_call(listener)
        kind, error = ("threads", errno.EAGAIN) if number == _NUMBERS["clone"] else ("files", errno.EDQUOT)
        left[kind] -= 1
        kernel.answer_call(listener, call_id, error if left[kind] < 0 else 0)
    except FileNotFoundError:  # a signal interrupted the call
        pass


def _status(path: str) -> list[bytes]:
    """The fields of a `stat` file in /proc, from the state on."""
    with open(f"/proc/{path}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()


def _cpu_seconds(pid: int) -> float:
    try:
        return sum(map(int, _status(str(pid))[11:13])) / os.sysconf("SC_CLK_TCK")
    except (FileNotFoundError, ProcessLookupError):  # a partner that has finished
        return 0.0


def _is_asleep(pid: int) -> bool:
    try:
        return not any(_status(f"{pid}/task/{task}")[0] in b"RD" for task in os.listdir(f"/proc/{pid}/task"))
    except (FileNotFoundError, ProcessLookupError):  # a thread has just ended
        return False


def _remove(folder: str) -> None:
    """Removes a tree, however long its paths and whatever modes the program gave to its folders."""
    os.chmod(folder, 0o700)
    os.chdir(folder)
    for name in os.listdir():
        if os.path.isdir(name):  # the program cannot make links
            _remove(name)
        else:
            os.unlink(name)
    os.chdir("..")
    os.rmdir(folder)


def _confine(request: dict, guard: int) -> None:
    if request["means"] == "namespaces":
        kernel.enter_namespaces(request["folder"], request["readable"], _DISK_MB)
    else:
        kernel.enter_landlock(request["folder"], request["readable"])
    kernel.drop_capabilities()
    kernel.die_with(guard)
    kernel.add_filter(seccomp.allowing_filter(), _NUMBERS["seccomp"])


def _close_descriptors(kept: list[int]) -> None:
    for below, above in zip([2, *kept], [*kept, 2**31], strict=True):
        if above - below > 1:
            kernel.call("close_range", below + 1, above - 1, 0)


def _limit(kind: int, value: int) -> None:
    hard = resource.getrlimit(kind)[1]
    value = value if hard == resource.RLIM_INFINITY else min(value, hard)
    resource.setrlimit(kind, (value, value))


def _run(code: bytes, packages: list[str], memory_mb: int) -> None:
    """Runs the code in this interpreter, as `python main.py` would."""
    with open("main.py", "wb") as file:  # for the lines of a traceback
        file.write(code)
    _limit(resource.RLIMIT_AS, memory_mb << 20)
    _limit(resource.RLIMIT_FSIZE, _FILE_MB << 20)
    _limit(resource.RLIMIT_NOFILE, 64)
    _limit(resource.RLIMIT_CORE, 1)  # unlike 0, this also stops a dump into a pipe
    os.environ.pop("LD_LIBRARY_PATH", None)
    os.environ["HOME"] = os.environ["TMPDIR"] = os.getcwd()
    sys.argv = ["main.py"]
    sys.path = [os.getcwd(), *sys.path[1:], *packages]
    sys.dont_write_bytecode = True
    site.setquit()
    site.sethelper()
    program = sys.modules["__main__"] = type(sys)("__main__")
    program.__file__ = "main.py"
    try:
        exec(compile(code, "main.py", "exec"), vars(program))
    except Exception as error:
        frames = error.__traceback__ and error.__traceback__.tb_next  # without this one
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)
