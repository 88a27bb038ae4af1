"""Says when torch compiles, which can take minutes and would look like a hang."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from torch._dynamo.callback import CallbackArgs, callback_handler

from spmd_rl.console import say


@contextmanager
def reporting_compilation() -> Iterator[None]:
    starts: list[float] = []
    ends: list[float] = []

    def on_start(_: CallbackArgs) -> None:
        if not starts:
            say("compiling the trainer's kernels, which later runs find in the cache")
        starts.append(time.perf_counter())

    def on_end(_: CallbackArgs) -> None:
        ends.append(time.perf_counter())

    callback_handler.register_start_callback(on_start)
    callback_handler.register_end_callback(on_end)
    try:
        yield
    finally:
        callback_handler.remove_start_callback(on_start)
        callback_handler.remove_end_callback(on_end)
    if starts:
        say(f"compiling took {sum(end - start for start, end in zip(starts, ends, strict=False)):.0f} s")
