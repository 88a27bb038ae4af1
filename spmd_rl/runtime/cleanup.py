"""Leaves the caller's process as a job found it."""

import contextlib
import gc
import multiprocessing
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection, Iterator
from multiprocessing import resource_sharer, resource_tracker, synchronize, util
from types import FunctionType, TracebackType

import psutil

_CLOSING_SECONDS = 60
_POLITE_SECONDS = 10
_OWN_THREADS = ("rollout", "lifeline", "user-", "endpoint")


def kill_children(spared: Collection[psutil.Process] = ()) -> list[psutil.Process]:
    """Kills all processes under this one, but for those under `spared`, and returns them."""
    killed = []
    for child in set(psutil.Process().children()) - set(spared):
        with contextlib.suppress(psutil.Error):
            # Python's resource tracker ends by itself, after removing what was left in /dev/shm.
            if child.status() == psutil.STATUS_ZOMBIE or "resource_tracker" not in " ".join(child.cmdline()):
                killed += [child, *child.children(recursive=True)]
    for process in killed:
        with contextlib.suppress(psutil.Error):
            process.kill()
    return killed


@contextlib.contextmanager
def leaving_nothing_behind() -> Iterator[None]:
    """Ends the block's children, frees its GPU memory, and undoes what it and its libraries set for the process."""
    with contextlib.ExitStack() as undo:  # in reverse order, and all of it even after another Ctrl-C
        undo.callback(_free_gpu_memory)
        undo.callback(multiprocessing.set_start_method, multiprocessing.get_start_method(allow_none=True), force=True)
        undo.callback(setattr, sys, "excepthook", sys.excepthook)
        undo.callback(_restore_environment, dict(os.environ))
        undo.callback(_end_children_and_threads, psutil.Process().children(), threading.enumerate())
        try:
            yield
        except BaseException as error:
            _clear_frames(error)
            raise


def _restore_environment(before: dict[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before)


def _clear_frames(error: BaseException | None) -> None:
    """Drops the tracebacks' variables. A notebook keeps the last exception, and those would keep the models."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error.__traceback__ = _without_closures(error.__traceback__)
        error = error.__cause__ or error.__context__


def _without_closures(entry: TracebackType | None) -> TracebackType | None:
    """The same places, in empty frames. A cleared frame still holds its function, and so all that this encloses."""
    entries = []
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    for old in reversed(entries):
        old.tb_next = entry  # `with` raises its own entry again
        real = old.tb_frame.f_code
        place = {"co_filename": real.co_filename, "co_name": real.co_name, "co_firstlineno": old.tb_lineno}
        empty = FunctionType((lambda: (yield)).__code__.replace(**place), {})()  # type: ignore[arg-type]
        entry = TracebackType(entry, empty.gi_frame, 0, old.tb_lineno)
    return entry


def _end_children_and_threads(children: list[psutil.Process], threads: list[threading.Thread]) -> None:
    """Ends all but those given. An engine that is still starting holds its thread until its processes are killed."""
    if compiler := sys.modules.get("torch._inductor.async_compile"):
        _try_for_a_while(compiler.shutdown_compile_workers)
    deadline = time.monotonic() + _CLOSING_SECONDS
    for thread in set(threading.enumerate()) - set(threads):
        while thread.name.startswith(_OWN_THREADS) and thread.is_alive() and time.monotonic() < deadline:
            kill_children(children)
            thread.join(0.1)
    killed = {process.pid: process for process in kill_children(children)}
    for child in multiprocessing.active_children():
        if child.pid in killed:
            child.join(_CLOSING_SECONDS)  # multiprocessing would list for ever one that another has waited for
    psutil.wait_procs(set(killed.values()) & set(psutil.Process().children()), _CLOSING_SECONDS)
    if set(psutil.Process().children()) - set(children):
        _unlink_semaphores()
        _try_for_a_while(resource_tracker._resource_tracker._stop)  # type: ignore[attr-defined]
    if not children:
        _try_for_a_while(resource_sharer.stop)  # the thread that hands tensors to other processes


def _unlink_semaphores() -> None:
    """Such as tqdm's lock, which stays usable. The tracker would remove them, and Python then fail to at its exit."""
    for finalizer in list(util._finalizer_registry.values()):  # type: ignore[attr-defined]
        if finalizer._callback is synchronize.SemLock._cleanup:  # type: ignore[attr-defined]
            finalizer()


def _try_for_a_while(stop: Callable[[], None]) -> None:
    """These libraries wait for minutes, or for ever, on a process that does not end when asked."""
    thread = threading.Thread(target=stop, daemon=True)
    thread.start()
    thread.join(_POLITE_SECONDS)


def _free_gpu_memory() -> None:
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()
        if budget := sys.modules.get("spmd_rl.engine.memory.budget"):
            budget.lift_memory_limit()
