"""The sandbox, by each means, for root and for an ordinary user.

A guard is tried only on files, listeners and processes that the test made, by a program that ends if the guard fails.
"""

import asyncio
import itertools
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from spmd_rl import UsageError, sandbox
from spmd_rl.sandbox import seccomp

ROOT = Path(__file__).parents[1]
NOBODY = 65534
SYSTEM_PYTHON = "/usr/bin/python3"  # root's own may lie in a folder that others cannot enter
LACKING = {"namespaces": ["landlock"], "landlock": ["unshare"]}
ATTEMPT = """
import os
def attempt(action):
    try:
        exec(action)
    except (OSError, ValueError):
        return
    print("succeeded:", action)
"""


class Caller:
    def __init__(self, process, home, user):
        self.process = process
        self.home = home
        self.user = user

    def send(self, code, **options):
        print(json.dumps({"code": code, **options}), file=self.process.stdin, flush=True)

    def receive(self):
        return SimpleNamespace(**json.loads(self.process.stdout.readline()))

    def run(self, code, **options):
        self.send(code, **options)
        return self.receive()

    def output(self, code, **options):
        result = self.run(code, **options)
        assert (result.exit_code, result.stderr) == (0, "")
        return result.stdout

    def refuses(self, imports, *actions):
        assert self.output(f"import {imports}\n{ATTEMPT}\nfor each in {actions!r}: attempt(each)") == ""

    def own(self, path):
        if self.user:
            os.chown(path, self.user, self.user)
        return path

    def started(self):
        """The guard and the program, once the program has made the file `ready`."""
        while True:
            found = psutil.Process(self.process.pid).children(recursive=True)
            if len(found) == 2 and Path(f"/proc/{found[1].pid}/cwd/ready").exists():
                return found
            time.sleep(0.02)


@contextmanager
def calling(lacking, user=None):
    python = SYSTEM_PYTHON if user else sys.executable
    is_recent = [python, "-c", "import sys; assert sys.version_info >= (3, 11)"]
    if user and (os.geteuid() or not shutil.which(python) or subprocess.run(is_recent).returncode):
        pytest.skip("needs root, and a Python 3.11 that any user can run")
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        shutil.copytree(ROOT / "spmd_rl/sandbox", home / "spmd_rl/sandbox")
        for file in ("spmd_rl/__init__.py", "spmd_rl/errors.py"):
            shutil.copy(ROOT / file, home / file)
        shutil.copy(ROOT / "tests/support/sandbox_caller.py", home)
        (home / "tmp").mkdir()
        (home / "site-packages").mkdir()
        (home / "site-packages/installed.py").write_text("value = 7\n")
        for path in (home, *home.rglob("*")) if user else ():
            os.chown(path, user, user)
        variables = {"TMPDIR": f"{home}/tmp", "PYTHONPATH": f"{home}/site-packages", "API_KEY": "sesame"}
        command = [python, "sandbox_caller.py", *lacking]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, cwd=home, env=os.environ | variables, user=user, group=user, **pipes) as process:
            try:
                yield Caller(process, home, user)
            finally:
                process.kill()


@pytest.fixture(scope="module", params=[(means, user) for means in LACKING for user in (None, NOBODY)], ids=str)
def caller(request):
    means, user = request.param
    with calling(LACKING[means], user) as caller:
        yield caller


def test_a_program_runs_as_a_script(caller):
    result = caller.run("import sys\nprint(__name__, input()[::-1])\nprint('é', file=sys.stderr)\nexit(3)", stdin="añb")
    assert vars(result) == {"stdout": "__main__ bña\n", "stderr": "é\n", "exit_code": 3, "timed_out": False}
    result = caller.run("def half(n):\n    return n / 0\nhalf(1)")
    assert result.exit_code == 1
    assert re.findall(r'File "(.*)", line (\d)', result.stderr) == [("main.py", "3"), ("main.py", "2")]
    assert "return n / 0" in result.stderr


def test_the_usual_library_works(caller):
    code = """
import asyncio, installed, os, sqlite3, tempfile, threading
with tempfile.TemporaryDirectory() as folder:
    print(sqlite3.connect(folder + "/db").execute("create table t as select 5").connection.execute("select * from t").fetchone())
open(os.devnull, "w").write("nothing")
print(asyncio.run(asyncio.to_thread(lambda: installed.value)), os.read(0, os.fstat(0).st_size))
threading.stack_size(1 << 27)
threading.Timer(0.05, print, ["late"]).start()
"""  # noqa: E501
    assert caller.output(code, stdin="all") == "(5,)\n7 b'all'\nlate\n"
    if not caller.user:
        assert caller.output("import numpy; print(numpy.linalg.det(2 * numpy.eye(3)).round())") == "8.0\n"


def test_the_users_files_and_variables_are_out_of_reach(caller):
    secret = caller.home / "secret"
    secret.write_text("sesame")
    package = caller.home / "site-packages/installed.py"
    before = [(path.read_text(), path.stat().st_ctime_ns) for path in (caller.own(secret), package)]
    changes = (
        "open({!r}, 'a')",
        "open({!r} + '.new', 'w')",
        "os.open({!r}, os.O_RDONLY | os.O_TRUNC)",
        "os.truncate({!r}, 0)",
        "os.chmod({!r}, 0o777)",
        "os.utime({!r})",
        "os.setxattr({!r}, 'user.mark', b'1')",
        "os.link({!r}, 'link')",
        "os.rename({!r}, 'moved')",
        "os.remove({!r})",
    )
    caller.refuses(
        "os",
        f"open({str(secret)!r})",
        f"os.listdir({str(caller.home / 'spmd_rl')!r})",
        f"open('/proc/{caller.process.pid}/environ')",
        f"open('/proc/{caller.process.pid}/fd/0')",
        *(change.format(str(path)) for path in (secret, package) for change in changes),
        *(f"os.fstat({descriptor})" for descriptor in range(3, 20)),
    )
    assert [(path.read_text(), path.stat().st_ctime_ns) for path in (secret, package)] == before
    names = caller.output("import os; print(*sorted(os.environ))").split()
    assert names == ["HOME", "LANG", "MALLOC_ARENA_MAX", "OMP_NUM_THREADS", "PYTHONHASHSEED", "TMPDIR"]


def test_no_socket_is_reached(caller):
    unix = str(caller.home / "site-packages/socket")  # in a folder that the program can see
    addresses = [("AF_INET", ("127.0.0.1", 0)), ("AF_UNIX", unix), ("AF_UNIX", f"\0{unix}")]
    actions = []
    with ExitStack() as stack:
        for (family, place), kind in itertools.product(addresses, ("SOCK_STREAM", "SOCK_DGRAM")):
            address = place if family == "AF_INET" else place + kind
            listener = stack.enter_context(socket.socket(getattr(socket, family), getattr(socket, kind)))
            listener.bind(address)
            if kind == "SOCK_STREAM":
                listener.listen()
            if address == unix + kind:
                caller.own(address)
            name = listener.getsockname()
            actions.append(f"socket.socket(socket.{family}, socket.{kind}).connect({name!r})")
            actions.append(f"socket.socketpair(socket.{family}, socket.{kind})[0].sendto(b'x', {name!r})")
        caller.refuses("socket", *actions)


def test_no_other_process_is_started_or_touched(caller):
    with subprocess.Popen(["sleep", "60"], user=caller.user, group=caller.user) as other:
        try:
            seize = f"ctypes.CDLL(None).ptrace(0x4206, {other.pid}, 0, 0)"
            caller.refuses(
                "ctypes, fcntl, resource, sys",
                "os.fork() or os._exit(0)",
                "os.posix_spawn(sys.executable, ['python', '-V'], {})",
                "os.execv(sys.executable, ['python', '-V'])",
                f"os.kill({other.pid}, 15)",
                f"os.setpriority(os.PRIO_PROCESS, {other.pid}, 5)",
                f"os.sched_setaffinity({other.pid}, os.sched_getaffinity(0))",
                f"resource.prlimit({other.pid}, resource.RLIMIT_NOFILE, (9, 9))",
                f"fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, {other.pid})",
                f"open('/proc/{other.pid}/mem', 'rb')",
                f"if {seize}: raise OSError",
            )
            assert other.poll() is None
        finally:
            other.kill()


def test_memory_threads_disk_and_output_are_bounded(caller):
    assert caller.output("print(len(bytes(100 << 20)) >> 20)", memory_mb=200) == "100\n"
    assert "MemoryError" in caller.run("bytes(300 << 20)", memory_mb=200).stderr
    caller.refuses("mmap, resource", "resource.setrlimit(resource.RLIMIT_AS, (-1, -1))", "mmap.mmap(-1, 4096)")
    counting = "import threading\nn = 0\ntry:\n  while n < 200: {}; n += 1\nexcept Exception: pass\nprint(n)"
    assert caller.output(counting.format("threading.stack_size(1 << 16); threading.Thread().start()")) == "128\n"
    # main.py takes one file, and a page.
    assert caller.output(counting.format("open(str(n), 'wb', 0).write(bytes(1 << 20)) >> 20 or 1 / 0")) == "63\n"
    assert caller.output("print(open('big', 'wb', 0).write(bytes(20 << 20)) >> 20)") == "16\n"
    result = caller.run("for _ in range(20): print('x' * (1 << 20))")
    assert (len(result.stdout), result.exit_code != 0) == (16 << 20, True)


def test_time_is_bounded_and_no_file_is_left(caller):
    awkward = (
        "import os, time\nfor _ in range(20): os.mkdir('d' * 250, 0o300); os.chdir('d' * 250)\nprint(1, flush=True)\n"
    )
    for wait in ("time.sleep(30)", "while time.process_time() < 30: pass"):
        result = caller.run(awkward + wait, timeout=0.3)
        assert (result.stdout, result.timed_out, result.exit_code) == ("1\n", True, -signal.SIGKILL)
    assert not list((caller.home / "tmp").iterdir())
    assert not psutil.Process(caller.process.pid).children()


def test_a_stop_signal_to_every_process_of_the_job_changes_no_result(caller):
    caller.send("import time; open('ready', 'w'); time.sleep(0.5); print('done')")
    for process in caller.started():
        for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT):
            process.send_signal(number)
    assert caller.receive().stdout == "done\n"


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("means", LACKING)
@pytest.mark.parametrize("victim", ["caller", "guard"])
def test_nothing_outlives_a_kill(means, victim):
    with calling(LACKING[means]) as caller:
        caller.send("import time; open('ready', 'w'); time.sleep(100)", timeout=100)
        guard, program = caller.started()
        (guard if victim == "guard" else caller.process).kill()
        caller.process.wait(30)
        deadline = time.monotonic() + 30
        while not (is_gone(guard) and is_gone(program)):
            assert time.monotonic() < deadline
            time.sleep(0.02)
        assert not list((caller.home / "tmp").iterdir())


def test_without_either_means_nothing_runs():
    with calling(["unshare", "landlock"]) as caller:
        refusal = caller.run(f"open({str(caller.home / 'ran')!r}, 'w')").refusal
        assert re.search("cannot be confined.*namespaces.*unshare: .*landlock_create_ruleset: ", refusal)
        assert not (caller.home / "ran").exists()


def test_cancelled_calls_leave_no_process_and_give_up_their_turns(monkeypatch):
    monkeypatch.setattr(sandbox, "_AT_ONCE", 2)
    before = set(psutil.Process().children(recursive=True))

    async def cancel():
        calls = [asyncio.create_task(sandbox.run("import time; time.sleep(60)", timeout=60)) for _ in range(5)]
        while len(started := set(psutil.Process().children(recursive=True)) - before) < 4:
            await asyncio.sleep(0.02)
        assert len(started) == 4  # two programs and their guards
        for call in calls:
            call.cancel()
        await asyncio.gather(*calls, return_exceptions=True)
        assert not any(process.is_running() for process in started)
        return await sandbox.run("print(1)")

    assert asyncio.run(cancel()).stdout == "1\n"


def test_several_threads_with_their_own_loops_take_turns(monkeypatch):
    monkeypatch.setattr(sandbox, "_AT_ONCE", 2)

    async def squares(first):
        sandbox.check()
        results = await asyncio.gather(*(sandbox.run("print(int(input()) ** 2)", str(first + n)) for n in range(3)))
        return [int(result.stdout) for result in results]

    with ThreadPoolExecutor(3) as threads:
        found = threads.map(lambda first: asyncio.run(squares(first)), (0, 3, 6))
    assert [square for each in found for square in each] == [n**2 for n in range(9)]


def test_waiting_for_a_core_is_not_the_programs_time(monkeypatch):
    monkeypatch.setattr(sandbox, "_AT_ONCE", 6)
    cores = os.sched_getaffinity(0)

    async def crowd():
        code = "import time\nwhile time.process_time() < 0.2: pass"
        return await asyncio.gather(*(sandbox.run(code, timeout=0.6) for _ in range(6)))

    os.sched_setaffinity(0, [min(cores)])
    try:
        assert [result.exit_code for result in asyncio.run(crowd())] == [0] * 6
    finally:
        os.sched_setaffinity(0, cores)


@pytest.mark.parametrize("bad", [{"code": None}, {"stdin": b""}, {"timeout": 0}, {"timeout": "1"}, {"memory_mb": 1}])
def test_a_bad_argument_is_named(bad):
    with pytest.raises(UsageError, match=next(iter(bad))):
        asyncio.run(sandbox.run(**{"code": "", **bad}))


@pytest.mark.parametrize(
    ("machine", "header"), [("x86_64", "x86_64-linux-gnu/asm/unistd_64.h"), ("aarch64", "asm-generic/unistd.h")]
)
def test_the_numbers_of_system_calls_are_the_kernels(machine, header):
    if not (path := Path("/usr/include", header)).exists():
        pytest.skip("needs the kernel's headers")
    known = {name: int(number) for name, number in re.findall(r"#define __NR(?:3264)?_(\w+) (\d+)", path.read_text())}
    known.setdefault("newfstatat", known.get("fstatat"))
    ours = seccomp.numbers(machine)
    assert ours == {name: known.get(name) for name in ours}
