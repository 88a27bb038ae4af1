"""Curriculum: draws a task less often the closer its recent pass rate is to 0 or 1, where a group teaches nothing."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np

from spmd_rl.console import warn
from spmd_rl.data.mixture import Mixture
from spmd_rl.types import TaskResult

_NEAR = 0.05  # a pass rate this close to 0 or 1 counts as unsolved or solved in the metrics


class Curriculum(Mixture):
    """It chooses within an entry of data.train_files, so the shares of data.train_weights hold."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._config = self._reader.config.curriculum
        self._pass_rates: dict[Any, float] = {}  # by row, for those that have been scored

    def weight(self, row: int) -> float:
        """The variance of passing, scaled to 1 at a pass rate of a half. A task that is new has 1 too."""
        rate = self._pass_rates.get(row, 0.5)
        return max(4 * rate * (1 - rate), self._config.min_weight)

    def update(self, results: list[TaskResult]) -> None:
        for result in results:
            if passes := [score >= self._config.pass_score for score in result.scores if score is not None]:
                rate = sum(passes) / len(passes)
                earlier = self._pass_rates.get(result.task_id, rate)
                self._pass_rates[result.task_id] = rate + self._config.decay * (earlier - rate)

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.table.fingerprint(), "pass_rates": self._pass_rates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("rows") == self.table.fingerprint():
            self._pass_rates = dict(state["pass_rates"])
        else:
            warn("data.curriculum starts anew, since the checkpoint's pass rates are of other rows")

    def metrics(self) -> dict[str, float]:
        """Shares of all tasks."""
        rates = np.fromiter(self._pass_rates.values(), float)
        counts: dict[str, Any] = {
            "seen": len(rates),
            "solved": np.sum(rates >= 1 - _NEAR),
            "unsolved": np.sum(rates <= _NEAR),
        }
        return {f"curriculum/{name}": float(count) / self.size for name, count in counts.items()}

    def describe(self, scored_by: Callable[[str], str] | None = None) -> list[str]:
        line = f"  drawn by recent pass rate, where a score of {self._config.pass_score:g} passes"
        return [*super().describe(scored_by), line]

    def _choose(self, entry: range, count: int, draw: int) -> int:
        """Rejection sampling, which needs no array of weights. The task whose turn it is gets the first offer."""
        chance = random.Random(f"{self._seed} {draw}").random  # the one method whose stream Python keeps
        index = self._in_turn(entry, count)
        while chance() >= self.weight(int(self._row_at(index))):
            index = entry[int(chance() * len(entry))]
        return index
