"""Files without a name, which one rank of a node writes and all of its ranks map. They go with the last of those."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, TypeVar

import cloudpickle
import torch
from torch.utils.serialization import config

from spmd_rl.errors import UsageError
from spmd_rl.runtime.environment import node_name

T = TypeVar("T")
Gather = Callable[[Any], list[Any]]  # `Ranks.gather`


@contextmanager
def once_a_node(write: Callable[[ExitStack], T], gather: Gather) -> Iterator[tuple[T, list[T]]]:
    """Yields what `write` returned on this node, and on all. Its files stay open until all ranks leave the block."""
    # Ranks open the writer's files through /proc, so those in another container need a writer of their own.
    own = (node_name(), Path("/proc/self/ns/pid").stat().st_ino), os.getpid()
    processes = gather(own)
    writer = next(rank for rank, (node, _) in enumerate(processes) if node == own[0])
    with ExitStack() as stack:
        written: Any = None
        if processes[writer] == own:
            try:
                written = write(stack)
            except UsageError as error:
                written = error
        results = gather(written)
        if failure := next((result for result in results if isinstance(result, UsageError)), None):
            raise failure
        yield results[writer], list(filter(None, results))
        gather(None)


def path_for_others(file: IO[bytes]) -> str:
    return f"/proc/{os.getpid()}/fd/{file.fileno()}"


def shared_model(load: Callable[[], Any], gather: Gather) -> Any:
    """The model that one rank of each node loads. What a rank writes to its tensors stays its own."""

    def write(stack: ExitStack) -> str:
        file = stack.enter_context(os.fdopen(os.memfd_create("model"), "wb"))  # /dev/shm may be small
        with config.patch("save.compute_crc32", False):  # type: ignore[attr-defined]
            torch.save(load(), file, pickle_module=cloudpickle)
        file.flush()
        return path_for_others(file)

    with once_a_node(write, gather) as (path, _):
        model = torch.load(path, mmap=True, weights_only=False)
    for buffer in model.buffers():
        buffer.data = buffer.data.clone()  # or it would keep the whole file once the weights have moved on
    return model
