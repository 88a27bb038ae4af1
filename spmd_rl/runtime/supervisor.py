"""Ends the whole job promptly, with one message, when any rank fails, dies or is stuck; relays stop requests.

Each rank runs its own supervisor on background threads, so it works while the main thread is blocked.
They talk through the rendezvous store.
"""

import contextlib
import faulthandler
import json
import signal
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn, Protocol, TypeVar

import torch
import torch.distributed as dist

from spmd_rl.console import say_here
from spmd_rl.errors import RunError, Stopped, UsageError
from spmd_rl.runtime.diagnosis import ENGINE_MEMORY, describe_failure, describe_stall, is_lost_peer, own_stacks
from spmd_rl.runtime.signals import STOP_SIGNALS
from spmd_rl.runtime.status import Status

T = TypeVar("T")
Exit = Callable[[int], NoReturn]
_POLL_SECONDS = 0.25
_ANSWER_SECONDS = 3
_CTRL_C = 128 + signal.SIGINT
_ERRORS: dict[int, type[BaseException]] = {1: RunError, 2: UsageError, _CTRL_C: KeyboardInterrupt}  # by exit status


class World(Protocol):
    """What a supervisor needs of the job's ranks."""

    @property
    def store(self) -> dist.Store: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    def barrier(self) -> None: ...
    def new_host_group(self) -> dist.ProcessGroup: ...
    def abort(self) -> None: ...


class _Interrupted(BaseException):
    """Unwinds a job that has failed elsewhere."""


class Supervisor:
    """With `exit` it prints a failure and exits, wherever the main thread is. Without, the job is made to raise."""

    def __init__(self, ranks: World, status: Status, stall_timeout: float, exit: Exit | None) -> None:
        self._ranks = ranks
        self._store = ranks.store
        self._status = status
        self._stall_timeout = stall_timeout
        self._exit = exit
        self._failing = threading.Lock()
        self._failure: tuple[str, int] | None = None  # a message and an exit status
        self._own_error: BaseException | None = None  # the cause, if that was an exception on this rank
        self._is_in_job = False
        self._finished = False
        self._interrupts = 0
        self._pulse = (-1, time.monotonic())  # the neighbour's last count, and when it was first seen

    def run(self, job: Callable[[], T], next_signals: Callable[[float], bytes]) -> T:
        watcher = threading.Thread(target=self._watch, args=[next_signals], name="supervisor", daemon=True)
        result: Any = None
        try:
            self._is_in_job = True
            self._start(watcher)
            try:
                result = job()
            except Stopped:
                self._own_error = Stopped()  # without the traceback, whose frames would keep the models
            # A caller must hear of a stop that came too late for this job, or it would start the next one.
            if not self._exit:
                self._ranks.barrier()
            is_stopped = self._own_error or (not self._exit and self._store.check(["stop"]))
            code = self._stop_code() if is_stopped else 0
            self._store.set(f"left/{self._ranks.rank}", "")
            self._ranks.barrier()
            self._is_in_job = False
        except BaseException as error:
            self._is_in_job = False
            self._fail_with(error)
        self._finished = True
        if self._exit:
            self._exit(code)
        signal.raise_signal(signal.SIGQUIT)  # wakes the watcher
        watcher.join()
        if self._failure:
            raise self._own_error or _ERRORS.get(self._failure[1], Stopped)(self._failure[0])
        if is_stopped:
            raise _ERRORS.get(code, Stopped)("the job was stopped, and goes on when it is started again")
        return result

    def interrupt_if_failed(self) -> None:
        """Runs on the main thread after each signal."""
        if self._failure and self._is_in_job:
            self._is_in_job = False
            raise _Interrupted

    def _start(self, watcher: threading.Thread) -> None:
        self._status.on_phase = lambda name: self._store.set(f"phase/{self._ranks.rank}", name)
        self._status.fail = self._fail_with
        self._status.enter(self._status.phase_name)
        watcher.start()
        if self._ranks.size > 1:
            group = self._ranks.new_host_group()
            threading.Thread(target=self._hold_lifeline, args=[group], name="lifeline", daemon=True).start()

    def _hold_lifeline(self, group: dist.ProcessGroup) -> None:
        """Waits for a message that never comes. The connection breaks the moment the neighbour dies."""
        neighbour = (self._ranks.rank + 1) % self._ranks.size
        with contextlib.suppress(RuntimeError):
            dist.recv(torch.zeros(1), neighbour, group=group)
        if not self._finished and not self._store.check([f"left/{neighbour}"]):
            phase = self._store.get(f"phase/{neighbour}").decode()
            self._fail(f"rank {neighbour} died in phase {phase}: it was killed (out of host memory?) or crashed")

    def _watch(self, next_signals: Callable[[float], bytes]) -> None:
        try:
            while not self._finished and not self._failure:
                if self._exit:  # needs no GIL, so it still fires when native code has frozen every Python thread
                    faulthandler.dump_traceback_later(self._stall_timeout + 60, exit=True, file=2)
                for number in next_signals(_POLL_SECONDS):
                    self._on_signal(number)
                if self._store.check(["failure"]):
                    self._fail("another rank failed")
                self._check_stop()
                self._check_stall()
        except Exception as error:
            self._fail_with(error)
        while self._is_in_job:  # repeated, since a signal that comes just before a wait does not end it
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGQUIT)
            time.sleep(_POLL_SECONDS)

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGQUIT:  # how SGLang's processes report their death
            where = f"rank {self._ranks.rank} failed in phase {self._status.phase_name}"
            self._fail(f"{where}: its SGLang engine died (SIGQUIT). If it ran out of memory, {ENGINE_MEMORY}")
        self._interrupts += number == signal.SIGINT
        if self._interrupts > 1:
            self._fail("interrupted again: leaving without saving", _CTRL_C)
        if number in STOP_SIGNALS:
            self._store.set("stop", signal.Signals(number).name)

    def _check_stop(self) -> None:
        status = self._status
        if self._ranks.rank == 0 and (file := status.stop_file) and file.exists():
            self._store.set("stop", str(file))
            file.unlink(missing_ok=True)
        if not self._store.check(["stop"]):
            return
        reason = self._store.get("stop").decode()
        if not status.can_stop_cleanly:
            self._fail(f"stopped by {reason}, with nothing to save", self._stop_code(), label="")
        elif not status.stop_requested.is_set() and self._ranks.rank == 0:
            say_here(f"stop requested by {reason}")
        status.stop_requested.set()

    def _stop_code(self) -> int:
        """The exit status after a stop. It is 0 after a warning, or torchrun would restart the job."""
        reason = self._store.get("stop").decode() if self._store.check(["stop"]) else ""
        return 128 + signal.Signals[reason] if reason in ("SIGTERM", "SIGINT") else 0

    def _check_stall(self) -> None:
        status = self._status
        idle = time.monotonic() - status.last_progress
        if (idle > self._stall_timeout and not status.is_waiting) or self._neighbour_is_silent():
            self._store.set("stall", "")
        if not self._store.check(["stall"]):
            return
        self._store.set(f"stall/{self._ranks.rank}", json.dumps((status.phase_name, status.is_waiting, own_stacks())))
        time.sleep(_ANSWER_SECONDS)
        answered = [rank for rank in range(self._ranks.size) if self._store.check([f"stall/{rank}"])]
        reports = {rank: json.loads(self._store.get(f"stall/{rank}")) for rank in answered}
        self._fail(describe_stall(reports, self._ranks.size, self._stall_timeout))

    def _neighbour_is_silent(self) -> bool:
        """Whether its count has stood still. A frozen process or a lost node cannot report itself."""
        self._store.add(f"pulse/{self._ranks.rank}", 1)
        pulse = self._store.add(f"pulse/{(self._ranks.rank + 1) % self._ranks.size}", 0)
        if pulse != self._pulse[0]:
            self._pulse = (pulse, time.monotonic())
        return time.monotonic() - self._pulse[1] > self._stall_timeout

    def _fail_with(self, error: BaseException) -> None:
        if is_lost_peer(error) and not isinstance(error, UsageError) and not self._failure:
            time.sleep(_ANSWER_SECONDS)  # lets the cause be reported first
        code = 2 if isinstance(error, UsageError) else 1
        self._fail(describe_failure(error, self._ranks.rank, self._status.phase_name), code, error=error)

    def _fail(self, message: str, code: int = 1, label: str = "error: ", error: BaseException | None = None) -> None:
        """Ends the job with the first failure of any rank."""
        with self._failing:
            if self._failure or self._finished:
                return
            self._own_error = None
            try:
                if self._store.add("failure", 1) == 1:
                    self._own_error = error
                    self._show(label + message)
                    self._store.set("report", json.dumps([message, code]))
                failure = self._await_report() or (message, code)
            except RuntimeError:
                failure = f"rank {self._ranks.rank} lost torchrun's store in phase {self._status.phase_name}", code
                self._show(f"error: {failure[0]}")
            if self._exit:
                self._exit(failure[1])
            self._failure = failure
            self._ranks.abort()

    def _await_report(self) -> Any:
        """Waits until the first rank to fail has shown why, since any exit makes torchrun end all."""
        deadline = time.monotonic() + _ANSWER_SECONDS
        while not self._store.check(["report"]) and time.monotonic() < deadline:
            time.sleep(0.02)
        return json.loads(self._store.get("report")) if self._store.check(["report"]) else None

    def _show(self, message: str) -> None:
        if self._exit:
            say_here(message)
