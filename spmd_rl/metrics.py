"""Metrics as running sums, which add up over trajectories, micro-batches and ranks."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any


@dataclass
class Summary:
    """One metric's observations. `count` and `total` may be tensors, which stay on their device until `reduce`."""

    count: Any = 0
    total: Any = 0.0
    squares: float = 0.0
    low: float = math.inf
    high: float = -math.inf
    is_sum: bool = False

    @property
    def value(self) -> float:
        return self.total if self.is_sum else self.total / self.count

    @property
    def standard_error(self) -> float | None:
        if self.count < 2:
            return None
        return math.sqrt(max(0, self.squares - self.total**2 / self.count) / (self.count - 1) / self.count)

    def merge(self, other: "Summary") -> None:
        self.count = self.count + other.count
        self.total = self.total + other.total
        self.squares += other.squares
        self.low = min(self.low, other.low)
        self.high = max(self.high, other.high)
        self.is_sum = other.is_sum


class Metrics(dict[Any, Summary]):
    """Summaries by name."""

    def __missing__(self, name: Any) -> Summary:
        return self.setdefault(name, Summary())

    def add(self, name: Any, value: float) -> None:
        self[name].merge(Summary(1, value, value * value, value, value))

    def add_tokens(self, name: str, values: Any, where: Any = None) -> None:
        """Adds each value of a tensor, or those that the mask `where` picks."""
        count = len(values) if where is None else where.sum()
        self[name].merge(Summary(count, (values if where is None else values * where).detach().double().sum()))

    def add_loss(self, name: str, part: Any) -> None:
        """Adds a micro-batch's part of a loss. The parts are summed, since each is divided by the step's count."""
        self[name].merge(Summary(1, part.detach().double(), is_sum=True))

    def reduce(self, gather: Callable[[Any], list[Any]]) -> "Metrics":
        """The metrics of all ranks, on all ranks. One without observations is left out."""
        own = {name: replace(each, count=int(each.count), total=float(each.total)) for name, each in self.items()}
        merged = Metrics()
        for summaries in gather({name: summary for name, summary in own.items() if summary.count}):
            for name, summary in summaries.items():
                merged[name].merge(summary)
        return merged

    def to_dict(self) -> dict[str, float]:
        return {name: summary.value for name, summary in self.items()}


def average(results: Iterable[dict[str, float]]) -> dict[str, float]:
    """Each metric's mean over the results that have it."""
    metrics = Metrics()
    for result in results:
        for name, value in result.items():
            metrics.add(name, value)
    return metrics.to_dict()
