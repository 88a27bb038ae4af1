"""Lets SGLang's scheduler do its imports while the trainer loads, and keeps it off the GPU until then. For 0.5.17.

It sizes its cache by the memory that is free when it starts, so it must not start beside a trainer that still grows.
"""

import select
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any
from unittest import mock


@contextmanager
def pausing_after_spawn(engine_class: Any, pause: Callable[[], None]) -> Iterator[Connection]:
    """A start in the block calls `pause` once it has spawned the scheduler. Yields what that gives `may_start`."""
    spawn = engine_class._launch_scheduler_processes
    reader, writer = Pipe(duplex=False)

    def spawn_and_pause(*args: Any, **kwargs: Any) -> Any:
        spawned = spawn(*args, **kwargs)
        pause()
        writer.send(None)
        return spawned

    with reader, writer, mock.patch.object(engine_class, "_launch_scheduler_processes", spawn_and_pause):
        yield reader


def may_start(reader: Connection) -> bool:
    """Waits for the end of the pause. It is false if the rank has given up, or died."""
    waiting = select.poll()  # it reads nothing, since with `dp_size` several schedulers wait
    waiting.register(reader)
    return bool(waiting.poll()[0][1] & select.POLLIN)
