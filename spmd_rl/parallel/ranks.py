"""A set of ranks that work together, and the collectives on Python objects that stages need."""

import contextlib
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import takewhile
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from spmd_rl.errors import Stopped
from spmd_rl.runtime.status import Status

T = TypeVar("T")
# Waits for a slow rank have no limit of their own: the supervisor ends the job when one is dead or stuck.
NO_TIMEOUT = timedelta(days=20)


@dataclass(frozen=True)
class Ranks:
    """Some ranks, as one of them sees them. `compute` carries weights and gradients; `control` is on the host."""

    device: torch.device
    compute: dist.ProcessGroup
    control: dist.ProcessGroup
    store: dist.Store
    compute_timeout: timedelta
    status: Status  # this rank's
    all_groups: list[dist.ProcessGroup]  # that the job has made, and that this rank is in

    @property
    def rank(self) -> int:
        return self.control.rank()

    @property
    def size(self) -> int:
        return self.control.size()

    def split(self, rows: list[list[int]]) -> "Ranks | None":
        """Makes a group of each row of ranks, and returns this rank's. All ranks call this together."""
        compute, _ = dist.new_subgroups_by_enumeration(rows, self.compute_timeout, dist.get_backend(self.compute))
        control, _ = dist.new_subgroups_by_enumeration(rows, NO_TIMEOUT, "gloo")
        if not any(self.rank in row for row in rows):
            return None
        self.all_groups.extend([compute, control])
        return replace(self, compute=compute, control=control)

    def new_host_group(self) -> dist.ProcessGroup:
        """A gloo group over all ranks. A thread that runs collectives needs one of its own."""
        self.all_groups.append(group := dist.new_group(backend="gloo", timeout=NO_TIMEOUT))
        return group

    def abort(self) -> None:
        """Makes the job's collectives raise, also those that are waiting on another thread."""
        for group in list(self.all_groups):
            if dist.get_backend(group) == "nccl":
                group.abort()
                continue
            for peer in set(range(group.size())) - {group.rank()}:
                with contextlib.suppress(RuntimeError):  # gloo has no abort, but a timeout closes its connections
                    group.recv([torch.zeros(1)], peer, 1).wait(timedelta(milliseconds=1))

    def barrier(self) -> None:
        self.gather(None)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [None] * self.size
        with self.status.waiting():
            dist.all_gather_object(values, value, group=self.control)
        return values

    def exchange(self, outgoing: Sequence[T]) -> list[T]:
        """All-to-all: `outgoing[r]` goes to rank r. This rank's own is not copied."""
        parts = [pickle.dumps(None if rank == self.rank else value) for rank, value in enumerate(outgoing)]
        sent_sizes = torch.tensor([len(part) for part in parts])
        sizes = torch.empty_like(sent_sizes)
        with self.status.waiting():
            dist.all_to_all_single(sizes, sent_sizes, group=self.control)
            sent = torch.frombuffer(bytearray(b"".join(parts)), dtype=torch.uint8)
            received = torch.empty(int(sizes.sum()), dtype=torch.uint8)
            dist.all_to_all_single(received, sent, sizes.tolist(), sent_sizes.tolist(), group=self.control)
        arrived = [pickle.loads(part.numpy().data) for part in received.split(sizes.tolist())]
        arrived[self.rank] = outgoing[self.rank]
        return arrived

    def on_first(self, function: Callable[[], T]) -> T:
        """Runs `function` on rank 0, while the others wait for its result."""
        result: Any = function() if self.rank == 0 else None
        return self.gather(result)[0]

    def stop_if_asked(self) -> None:
        """Raises Stopped on all ranks if any was asked to stop."""
        if any(self.gather(self.status.stop_requested.is_set())):
            raise Stopped

    def counter(self) -> "SharedCounter":
        """A new counter. All ranks call this together."""
        return SharedCounter(self.store, f"counter/{self.on_first(lambda: self.store.add('counters', 1))}")

    def share_out(self, total: int) -> Iterator[int]:
        """Deals range(total) to whichever rank asks next. All ranks call this together."""
        counter = self.counter()
        return takewhile(lambda number: number < total, iter(lambda: counter.add(1) - 1, None))


@dataclass(frozen=True)
class SharedCounter:
    """An atomic count in the rendezvous store, from 0. Using it makes no rank wait for another."""

    store: dist.Store
    key: str

    def add(self, amount: int) -> int:
        """Returns the new count."""
        return self.store.add(self.key, int(amount))
