"""Starts `python -m MODULE` by forking a process that has imported torch and transformers already.

Those imports take longer than most jobs of the tests. torchrun and its ranks are the real ones, in processes of their
own: only the start of the interpreter is skipped. `Job(is_cold=True)` does not skip it.
"""

import functools
import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import time
import traceback

import psutil

MODULES = ["torch.distributed.run", "spmd_rl.cli", *(f"spmd_rl.jobs.{name}" for name in ("check", "offline", "sft"))]
MODULES += ["transformers.models.llama.modeling_llama", "torch.distributed.checkpoint", "pytest", "peft"]
if os.environ.get("SGLANG_USE_CPU_ENGINE"):  # SGLang's own processes still start anew
    MODULES += ["spmd_rl.rollout.backends.sglang.engine"]


class Forked:
    """The part of Popen that the tests and torchrun use. `reap` gives the exit status, or None while it runs."""

    def __init__(self, pid, reap):
        self.pid, self._reap, self.returncode = pid, reap, None

    def poll(self):
        if self.returncode is None:
            self.returncode = self._reap()
        return self.returncode

    def wait(self, timeout=None):
        began = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() - began > timeout:
                raise subprocess.TimeoutExpired(self.pid, timeout)
            time.sleep(0.02)
        return self.returncode

    def send_signal(self, number):
        os.kill(self.pid, number)


def start(arguments, files, cwd, env):
    """`arguments` follow `python -m`, and `files` take its standard output and error."""
    paths = [f"/proc/{os.getpid()}/fd/{file.fileno()}" for file in files]
    pid = _ask(cwd, start=[arguments, paths, env])
    return Forked(pid, lambda: _ask(cwd, reap=pid))


def _ask(cwd, **request):
    server = _server(cwd)
    print(json.dumps(request), file=server.stdin, flush=True)
    return json.loads(server.stdout.readline())


@functools.cache
def _server(cwd):
    """It ends with this process, when its input closes."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    pipes["start_new_session"] = True
    return subprocess.Popen(
        [sys.executable, "-m", __name__], cwd=cwd, env=os.environ | {"OMP_NUM_THREADS": "1"}, **pipes
    )


def _reap(pid):
    ended, status = os.waitpid(pid, os.WNOHANG)
    return os.waitstatus_to_exitcode(status) if ended else None


def _fork(arguments, env, prepare):
    if pid := os.fork():
        return pid
    code = 1
    try:
        prepare()
        os.environ.clear()
        os.environ.update(env)
        sys.argv = list(arguments)
        runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
        code = 0
    except SystemExit as end:
        code = end.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)


def _redirect(paths):
    for number, path in enumerate([os.devnull, *paths]):
        os.dup2(os.open(path, os.O_RDWR | os.O_APPEND), number)


def _fork_rank(handler, command, env):
    """Takes the place of torchrun's Popen, whose command is `python -u -m MODULE ...`."""

    def leave_torchrun():
        os.setsid()
        for connection in psutil.Process().net_connections():
            os.dup2(0, connection.fd)
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT):
            signal.signal(number, signal.SIG_DFL)

    pid = _fork(command[command.index("-m") + 1 :], env, leave_torchrun)
    return Forked(pid, functools.partial(_reap, pid))


def _serve():
    gc.disable()
    for name in MODULES:
        importlib.import_module(name)
    sys.modules["spmd_rl.config.load"]._pickled_defaults()
    gc.freeze()
    gc.enable()
    del sys.modules["torch.distributed.run"]  # it is run as a program
    sys.modules["torch.distributed.elastic.multiprocessing.api"].SubprocessHandler._popen = _fork_rank
    for request in map(json.loads, sys.stdin):
        if "reap" in request:
            reply = _reap(request["reap"])
        else:
            arguments, paths, env = request["start"]
            reply = _fork(arguments, env, functools.partial(_redirect, paths))
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    _serve()
