"""Leaves the caller's process as a job found it."""

import contextlib
import gc
import multiprocessing
import os
import sys
import traceback
from collections.abc import Collection, Iterator
from multiprocessing import resource_tracker

import psutil


def kill_children(spared: Collection[psutil.Process] = ()) -> list[psutil.Process]:
    """Kills all processes under this one, but for those under `spared`, and returns them."""
    killed = []
    for child in set(psutil.Process().children()) - set(spared):
        with contextlib.suppress(psutil.Error):
            # Python's resource tracker ends by itself, after removing what was left in /dev/shm.
            if "resource_tracker" not in " ".join(child.cmdline()):
                killed += [child, *child.children(recursive=True)]
    for process in killed:
        with contextlib.suppress(psutil.Error):
            process.kill()
    return killed


@contextlib.contextmanager
def leaving_nothing_behind() -> Iterator[None]:
    """Ends the block's children, frees its GPU memory, and undoes what it and its libraries set for the process."""
    children = psutil.Process().children()
    environment = dict(os.environ)
    excepthook = sys.excepthook
    start_method = multiprocessing.get_start_method(allow_none=True)
    try:
        yield
    except BaseException as error:
        _clear_frames(error)
        raise
    finally:
        _end_children(children)
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        sys.excepthook = excepthook
        multiprocessing.set_start_method(start_method, force=True)
        _free_gpu_memory()


def _clear_frames(error: BaseException | None) -> None:
    """Drops the tracebacks' variables. A notebook keeps the last exception, and those would keep the models."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__


def _end_children(earlier: list[psutil.Process]) -> None:
    if compiler := sys.modules.get("torch._inductor.async_compile"):
        compiler.shutdown_compile_workers()
    killed = kill_children(earlier)
    psutil.wait_procs([process for process in killed if process in psutil.Process().children()], timeout=30)
    if set(psutil.Process().children()) - set(earlier):
        resource_tracker._resource_tracker._stop()  # type: ignore[attr-defined]


def _free_gpu_memory() -> None:
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()
