"""Lets a user's code start, end and wait for children as in any Python program, and ends those that it leaves."""

import contextlib
import ctypes
import os
import signal
import threading
from typing import Any, NoReturn

import psutil

from spmd_rl.runtime.signals import STOP_SIGNALS

_CAUGHT = (*STOP_SIGNALS, signal.SIGQUIT)
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_job_handlers: dict[int, Any] = {}
_forking = threading.local()


def give_children_default_signals() -> None:
    """Unblocks this thread's signals, and keeps the handlers that are set now from forked children."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    if not _job_handlers:
        os.register_at_fork(before=_hold_signals, after_in_parent=_release_signals, after_in_child=_reset_handlers)
    _job_handlers.update({number: signal.getsignal(number) for number in _CAUGHT})


def _hold_signals() -> None:
    """A child may be told to end at once. That signal must wait until the child has its default handlers."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _CAUGHT)


def _release_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _reset_handlers() -> None:
    for number, handler in _job_handlers.items():
        if callable(handler) and signal.getsignal(number) is handler:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
            signal.set_wakeup_fd(-1)  # or the job would take the child's signals for its own
    _release_signals()


def fork_under_guard(own_descriptor: int) -> None:
    """Returns in a child, which alone keeps the descriptor. This process stays behind as its guard.

    The guard adopts orphans, so it finds even those in a session of their own. It kills them all when the child ends,
    and ends the child when standard input gets a byte or closes.
    """
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if child := os.fork():
        os.close(own_descriptor)
        _guard(child)
    os.setpgid(0, 0)
    prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)


def _guard(child: int) -> NoReturn:
    def end_when_told() -> None:
        os.read(0, 1)
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL)

    threading.Thread(target=end_when_told, daemon=True).start()
    while (ended := os.wait())[0] != child:
        pass
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child, signal.SIGKILL)  # at one stroke, which outruns even children that keep forking
    with contextlib.suppress(ChildProcessError):  # none is left
        while True:
            for orphan in psutil.Process().children():
                orphan.kill()
            os.wait()
    code = os.waitstatus_to_exitcode(ended[1])
    os._exit(code if code >= 0 else 128 - code)
