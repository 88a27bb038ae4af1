"""Mixture: training rows, of which each entry of data.train_files gets its share of the draws."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from itertools import pairwise
from typing import Any

from spmd_rl.data.tasks import TableSource
from spmd_rl.errors import UsageError
from spmd_rl.types import Task


class Mixture(TableSource):
    """Each entry runs through its own epochs. Without data.train_weights all rows are one entry."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        config = self._reader.config
        self._weights = [Fraction(str(weight)) for weight in config.train_weights or [1]]
        bounds = self._entry_bounds if config.train_weights else [0, self.size]
        self._entries = [range(start, end) for start, end in pairwise(bounds)]
        for name, weight, entry in zip(config.train_files, config.train_weights, self._entries, strict=False):
            if weight and not entry:
                raise UsageError(f"data.train_weights gives {name} a share, but none of its rows is left")
        if config.train_weights:  # the same rows, split otherwise between the entries, give other draws
            self.fingerprint += f", entries of {[len(entry) for entry in self._entries]}"

    def get(self, draw: int) -> Task:
        entry, count = deal(draw, self._weights)
        return self[self._choose(self._entries[entry], count, draw)]

    def describe(self, scored_by: Callable[[str], str] | None = None) -> list[str]:
        config = self._reader.config
        return super().describe(scored_by) + [
            f"  {weight / sum(config.train_weights):.1%} of the draws go to the {len(entry)} rows of {name}"
            for name, weight, entry in zip(config.train_files, config.train_weights, self._entries, strict=False)
        ]

    def _choose(self, entry: range, count: int, draw: int) -> int:
        """The index of a draw's task, given its entry and how many draws went to that before."""
        return self._in_turn(entry, count)


def deal(draw: int, weights: Sequence[Fraction]) -> tuple[int, int]:
    """The entry that a draw goes to, and how many earlier draws went to it.

    Each entry takes evenly spaced draws from those that the earlier entries left, so every batch has the shares.
    """
    for entry, weight in enumerate(weights):
        share = weight / sum(weights[entry:])
        before = math.floor(draw * share)
        if math.floor((draw + 1) * share) > before:
            break
        draw -= before
    return entry, before
