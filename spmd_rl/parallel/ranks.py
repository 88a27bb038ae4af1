"""A set of ranks that work together, and the collectives on Python objects that stages need."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from itertools import takewhile
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from spmd_rl.errors import Stopped
from spmd_rl.runtime.status import status

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """`compute` carries weights and gradients; `control` is on the host, and waits as long as it takes."""

    device: torch.device
    compute: dist.ProcessGroup
    control: dist.ProcessGroup
    store: dist.Store
    compute_timeout: timedelta

    @property
    def rank(self) -> int:
        return self.control.rank()

    @property
    def size(self) -> int:
        return self.control.size()

    def barrier(self) -> None:
        self.gather(None)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [None] * self.size
        with status.waiting():
            dist.all_gather_object(values, value, group=self.control)
        return values

    def exchange(self, outgoing: Sequence[T]) -> list[T]:
        """All-to-all: `outgoing[r]` goes to rank r."""
        parts = [pickle.dumps(value) for value in outgoing]
        sent_sizes = torch.tensor([len(part) for part in parts])
        sizes = torch.empty_like(sent_sizes)
        with status.waiting():
            dist.all_to_all_single(sizes, sent_sizes, group=self.control)
            sent = torch.frombuffer(bytearray(b"".join(parts)), dtype=torch.uint8)
            received = torch.empty(int(sizes.sum()), dtype=torch.uint8)
            dist.all_to_all_single(received, sent, sizes.tolist(), sent_sizes.tolist(), group=self.control)
        return [pickle.loads(part.numpy().data) for part in received.split(sizes.tolist())]

    def on_first(self, function: Callable[[], T]) -> T:
        """Runs `function` on rank 0, while the others wait for its result."""
        result: Any = function() if self.rank == 0 else None
        return self.gather(result)[0]

    def stop_if_asked(self) -> None:
        """Raises on all ranks or on none."""
        if any(self.gather(status.stop_requested.is_set())):
            raise Stopped

    def counter(self) -> "SharedCounter":
        """All ranks call this together."""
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
