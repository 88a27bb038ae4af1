"""Hands the process's signals to a thread, for as long as a job runs."""

import select
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

STOP_SIGNALS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT)


@contextmanager
def caught_signals(on_main_thread: Callable[[], None]) -> Iterator[Callable[[float], bytes]]:
    """Gives a function that waits so many seconds for signals, and returns their numbers.

    Python runs handlers only on the main thread, which may be blocked. Its wake-up socket is told at once.
    """
    reader, writer = socket.socketpair()
    with reader, writer, ExitStack() as restore:
        writer.setblocking(False)
        restore.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
        for number in (*STOP_SIGNALS, signal.SIGQUIT):
            before = signal.signal(number, lambda *_: on_main_thread())
            restore.callback(signal.signal, number, before or signal.SIG_DFL)
        restore.callback(
            signal.pthread_sigmask, signal.SIG_SETMASK, signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        )
        yield lambda seconds: reader.recv(64) if select.select([reader], [], [], seconds)[0] else b""
