"""Counts one step's groups over all ranks: says when there are enough, and when to draw in place of dropped ones."""

from collections.abc import Callable, Iterator

from spmd_rl.parallel.ranks import Ranks


class Quota:
    def __init__(self, batch_size: int, ranks: Ranks, due: set[int]) -> None:
        """`due` has this rank's draws that the step must wait for. All ranks must call this together."""
        self._batch_size = batch_size
        self._due = due
        self._all_due = sum(ranks.gather(len(due)))
        self._kept, self._dropped, self._due_done, self._refills = (ranks.counter() for _ in range(4))
        self._owed = 0  # groups that this rank dropped, less those that it drew for them

    def note(self, draw: int, is_kept: bool) -> None:
        (self._kept if is_kept else self._dropped).add(1)
        self._owed += not is_kept
        if draw in self._due:
            self._due_done.add(1)

    def is_met(self) -> bool:
        return self._has_batch() and self._due_done.add(0) >= self._all_due

    def refills(self, first: int, most_batches: int, in_flight: Callable[[], int]) -> Iterator[int | None]:
        """Numbers from `first` on, for further draws; None while no more is wanted.

        It also draws for the share of the groups `in_flight` that will be dropped, which keeps the engine busy.
        """
        while True:
            if self._has_batch() or self._owed + in_flight() * self._share_dropped() <= 0:
                yield None
            elif (number := first + self._refills.add(1) - 1) < most_batches * self._batch_size:
                self._owed -= 1
                yield number
            else:
                return

    def _has_batch(self) -> bool:
        return self._kept.add(0) >= self._batch_size

    def _share_dropped(self) -> float:
        dropped = self._dropped.add(0)
        return dropped / (dropped + self._kept.add(0) + 1)
