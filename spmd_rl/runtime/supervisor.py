"""Ends the whole job promptly, with one message, when any rank fails, dies or is stuck; relays stop requests.

Each rank runs its own supervisor on background threads, so it works while the main thread is blocked.
They talk through the rendezvous store. Process groups are never torn down: that can block on a dead peer.
"""

import contextlib
import faulthandler
import json
import multiprocessing.util
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

import psutil
import torch
import torch.distributed as dist

from spmd_rl.console import say_here
from spmd_rl.errors import Stopped, UsageError
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.parallel.rendezvous import new_host_group
from spmd_rl.runtime.diagnosis import ENGINE_MEMORY, describe_failure, describe_stall, is_lost_peer, own_stacks
from spmd_rl.runtime.status import status

STOP_SIGNALS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT)
_POLL_SECONDS = 0.25
_ANSWER_SECONDS = 3


class Supervisor:
    def __init__(self, ranks: Ranks, stall_timeout: float) -> None:
        self._ranks, self._stall_timeout = ranks, stall_timeout
        self._store = ranks.store
        self._ending = threading.Lock()
        self._finished = False
        self._interrupts = 0
        self._pulse = (-1, time.monotonic())  # the neighbour's last count, and when it was first seen

    def run(self, job: Callable[[], None]) -> NoReturn:
        """Runs `job`, then exits the process."""
        try:
            self._start()
            try:
                job()
                code = 0
            except Stopped:
                code = self._stop_code()
            self._store.set(f"left/{self._ranks.rank}", "")
            self._ranks.barrier()
        except BaseException as error:
            self._fail_with(error)
        self._finished = True
        _exit(code)

    def _start(self) -> None:
        status.on_phase = lambda name: self._store.set(f"phase/{self._ranks.rank}", name)
        status.on_phase(status.phase_name)
        status.progress()
        threading.excepthook = lambda crash: self._fail_with(crash.exc_value or RuntimeError("a thread died"))
        # Python runs handlers on the main thread only, which may be blocked. The wake-up socket is told at once.
        self._signals, self._wakeup = socket.socketpair()
        self._wakeup.setblocking(False)
        signal.set_wakeup_fd(self._wakeup.fileno())
        for number in (*STOP_SIGNALS, signal.SIGQUIT):
            signal.signal(number, lambda *_: None)
        if status.stop_requested.is_set():
            self._store.set("stop", "SIGUSR1")
        threading.Thread(target=self._watch, name="supervisor", daemon=True).start()
        if self._ranks.size > 1:
            threading.Thread(target=self._hold_lifeline, args=[new_host_group()], daemon=True).start()

    def _hold_lifeline(self, group: dist.ProcessGroup) -> None:
        """Waits for a message that never comes. The connection breaks the moment the neighbour dies."""
        neighbour = (self._ranks.rank + 1) % self._ranks.size
        with contextlib.suppress(RuntimeError):
            dist.recv(torch.zeros(1), neighbour, group=group)
        if not self._finished and not self._store.check([f"left/{neighbour}"]):
            phase = self._store.get(f"phase/{neighbour}").decode()
            self._fail(f"rank {neighbour} died in phase {phase}: it was killed (out of host memory?) or crashed")

    def _watch(self) -> None:
        while True:
            # Needs no GIL, so it still fires when native code has frozen every Python thread.
            faulthandler.dump_traceback_later(self._stall_timeout + 60, exit=True, file=2)
            if select.select([self._signals], [], [], _POLL_SECONDS)[0]:
                for number in self._signals.recv(64):
                    self._on_signal(number)
            if self._store.check(["failure"]):
                self._fail("")
            self._check_stop()
            self._check_stall()

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGQUIT:  # how SGLang's processes report their death
            where = f"rank {self._ranks.rank} failed in phase {status.phase_name}"
            self._fail(f"{where}: its SGLang engine died (SIGQUIT). If it ran out of memory, {ENGINE_MEMORY}")
        self._interrupts += number == signal.SIGINT
        if self._interrupts > 1:
            self._fail("interrupted again: leaving without saving", 128 + signal.SIGINT)
        if number in STOP_SIGNALS:
            self._store.set("stop", signal.Signals(number).name)

    def _check_stop(self) -> None:
        if self._ranks.rank == 0 and (file := status.stop_file) and file.exists():
            self._store.set("stop", str(file))
            file.unlink(missing_ok=True)
        if not self._store.check(["stop"]):
            return
        reason = self._store.get("stop").decode()
        if not status.can_stop_cleanly:
            self._fail(f"stopped by {reason}, with nothing to save", self._stop_code(), label="")
        if not status.stop_requested.is_set() and self._ranks.rank == 0:
            say_here(f"stop requested by {reason}")
        status.stop_requested.set()

    def _stop_code(self) -> int:
        """A warning is no failure, so torchrun must not restart the job after one."""
        reason = self._store.get("stop").decode()
        return 128 + signal.Signals[reason] if reason in ("SIGTERM", "SIGINT") else 0

    def _check_stall(self) -> None:
        idle = time.monotonic() - status.last_progress
        if (idle > self._stall_timeout and not status.is_waiting) or self._neighbour_is_silent():
            self._store.set("stall", "")
        if not self._store.check(["stall"]):
            return
        report = (status.phase_name, status.is_waiting, own_stacks())
        self._store.set(f"stall/{self._ranks.rank}", json.dumps(report))
        time.sleep(_ANSWER_SECONDS)
        answered = [rank for rank in range(self._ranks.size) if self._store.check([f"stall/{rank}"])]
        reports = {rank: json.loads(self._store.get(f"stall/{rank}")) for rank in answered}
        self._fail(describe_stall(reports, self._ranks.size, self._stall_timeout))

    def _neighbour_is_silent(self) -> bool:
        """A frozen process or a lost node cannot report itself. Counters spare us comparing clocks."""
        self._store.add(f"pulse/{self._ranks.rank}", 1)
        pulse = self._store.add(f"pulse/{(self._ranks.rank + 1) % self._ranks.size}", 0)
        if pulse != self._pulse[0]:
            self._pulse = (pulse, time.monotonic())
        return time.monotonic() - self._pulse[1] > self._stall_timeout

    def _fail_with(self, error: BaseException) -> NoReturn:
        if is_lost_peer(error) and not isinstance(error, UsageError):
            time.sleep(_ANSWER_SECONDS)  # lets the cause be reported first
        code = 2 if isinstance(error, UsageError) else 1
        self._fail(describe_failure(error, self._ranks.rank, status.phase_name), code)

    def _fail(self, message: str, code: int = 1, label: str = "error: ") -> NoReturn:
        """The first rank to get here prints. The rest wait for that, since any exit makes torchrun end all."""
        self._ending.acquire()
        try:
            if self._store.add("failure", 1) == 1:
                say_here(label + message)
                self._store.set("exit_code", str(code))
            deadline = time.monotonic() + _ANSWER_SECONDS
            while not self._store.check(["exit_code"]) and time.monotonic() < deadline:
                time.sleep(0.02)
            code = int(self._store.get("exit_code")) if self._store.check(["exit_code"]) else code
        except RuntimeError:
            if not self._finished:
                say_here(f"error: rank {self._ranks.rank} lost torchrun's store in phase {status.phase_name}")
        finally:
            _exit(code)


def _exit(code: int) -> NoReturn:
    try:
        children = psutil.Process().children(recursive=True)
        for child in children:
            with contextlib.suppress(psutil.Error):
                # Python's resource tracker ends by itself, after removing what was left in /dev/shm.
                if "resource_tracker" not in " ".join(child.cmdline()):
                    child.kill()
        multiprocessing.util._run_finalizers()  # type: ignore[attr-defined]  # removes temporary files
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code)
