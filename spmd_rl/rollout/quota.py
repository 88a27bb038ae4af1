"""Counts one step's groups over all ranks: says when there are enough, and when to draw in place of dropped ones."""

from collections.abc import Callable, Iterator

from spmd_rl.config.schema import Config
from spmd_rl.parallel.ranks import Ranks


class Quota:
    def __init__(self, config: Config, ranks: Ranks, due: set[int]) -> None:
        """`due` has this rank's draws that the step must wait for. All ranks make one together."""
        self._config, self._due, self._all_due = config, due, sum(ranks.gather(len(due)))
        self._kept, self._dropped, self._due_done, self._refills = (ranks.counter() for _ in range(4))
        self._owed = 0  # groups that this rank dropped, less those that it drew for them

    def note(self, draw: int, is_kept: bool) -> None:
        (self._kept if is_kept else self._dropped).add(1)
        self._owed += not is_kept
        if draw in self._due:
            self._due_done.add(1)

    def is_met(self) -> bool:
        return self._has_batch() and self._due_done.add(0) >= self._all_due

    def refills(self, first: int, in_flight: Callable[[], int]) -> Iterator[int | None]:
        """Numbers from `first` on, for further draws; None while no more is wanted."""
        groups = self._config.algorithm.filter_groups
        while groups.enable:
            if self._has_batch() or self._owed + in_flight() * self._expected_loss() <= 0:
                yield None
            elif (number := first + self._refills.add(1) - 1) < groups.max_num_gen_batches * self._batch_size:
                self._owed -= 1
                yield number
            else:
                return

    @property
    def _batch_size(self) -> int:
        return self._config.data.train_batch_size

    def _has_batch(self) -> bool:
        return self._kept.add(0) >= self._batch_size

    def _expected_loss(self) -> float:
        """The share of groups in flight that will be dropped. Drawing for them now keeps the engine busy."""
        if self._config.rollout.max_staleness:
            return 0  # a second batch is under way already, and a third could outlast the bound
        dropped = self._dropped.add(0)
        return dropped / (dropped + self._kept.add(0) + 1)
