"""What a call of the Python API must leave as it found it."""

import multiprocessing
import os
import signal
import sys
import threading
from contextlib import contextmanager

import psutil
import torch
import torch.distributed as dist

# tqdm keeps one for the process. The timer of torch's compile workers has been told to end, and does when it wakes.
LIBRARY_THREADS = ("tqdm_monitor", "subproc_worker_timer")


def process_state():
    wakeup_fd = signal.set_wakeup_fd(-1)
    signal.set_wakeup_fd(wakeup_fd)
    return {
        "children": set(psutil.Process().children(recursive=True)),
        "multiprocessing": set(multiprocessing.active_children()),
        "threads": {t for t in threading.enumerate() if t.name not in LIBRARY_THREADS},
        "handlers": {(number, signal.getsignal(number)) for number in signal.valid_signals()},
        "blocked signals": signal.pthread_sigmask(signal.SIG_BLOCK, []),
        "wake-up fd": {wakeup_fd},
        "environment": set(os.environ.items()),
        "process groups": set(dist.distributed_c10d._world.pg_map),
        "hooks": {sys.excepthook, sys.stdout, sys.stderr, sys.modules["__main__"]},
        "start method": {multiprocessing.get_start_method(allow_none=True)},
        "GPU memory": {torch.cuda.memory_allocated()},
    }


@contextmanager
def nothing_left():
    before = process_state()
    yield
    changes = {name: found ^ before[name] for name, found in process_state().items() if found != before[name]}
    assert not changes, changes
