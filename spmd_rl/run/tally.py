"""Evaluation figures per data source, from running sums, so that memory does not grow with the rows."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from spmd_rl.types import Score


class Tally:
    """Rows are the units: a figure is a mean over rows, and its standard error is over rows too."""

    def __init__(self) -> None:
        self._sums: dict[tuple[str, str], np.ndarray] = {}  # count, sum, sum of squares
        self.first_failure = ""

    def add(self, source: str, scores: Sequence[Score]) -> None:
        self.first_failure = self.first_failure or next((s.detail for s in scores if s.failure), "")
        for name, value in _row_figures(scores):
            self._accumulate((source, name), np.array([1, value, value * value]))

    def merge(self, other: "Tally") -> None:
        self.first_failure = self.first_failure or other.first_failure
        for key, sums in other._sums.items():
            self._accumulate(key, sums)

    def figures(self) -> dict[str, dict[str, tuple[float, float | None]]]:
        """source -> figure -> (mean, standard error). One row gives no standard error."""
        result: dict[str, dict[str, tuple[float, float | None]]] = defaultdict(dict)
        for (source, name), sums in sorted(self._sums.items(), key=lambda item: _reading_order(*item[0])):
            rows, total, squares = sums.tolist()
            variance = max(0, squares - total * total / rows) / (rows - 1) if rows > 1 else None
            result[source][name] = total / rows, None if variance is None else math.sqrt(variance / rows)
        return result

    def mean_score(self) -> float | None:
        """Over the rows of all sources; None if no sample has a score."""
        sums = [sums for (_, name), sums in self._sums.items() if name == "score"]
        return float(sum(each[1] for each in sums) / sum(each[0] for each in sums)) if sums else None

    def rows(self, source: str) -> int:
        return int(self._sums[source, "failed"][0])

    def _accumulate(self, key: tuple[str, str], sums: np.ndarray) -> None:
        self._sums[key] = self._sums.get(key, 0) + sums


def pass_at_k(samples: int, right: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, include a right one."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def _row_figures(scores: Sequence[Score]) -> Iterator[tuple[str, float]]:
    """A failed reward is no wrong answer: it is left out of every figure but `failed`."""
    scored = [score for score in scores if score.value is not None]
    yield "failed", 1 - len(scored) / len(scores)
    if not scored:
        return
    yield "score", sum(score.value or 0 for score in scored) / len(scored)
    yield "no_answer", sum(score.answer is None for score in scored) / len(scored)
    right = sum(map(_is_right, scored))
    for k in {*(2**power for power in range(len(scores).bit_length())), len(scores)}:
        if k <= len(scored):
            yield f"pass@{k}", pass_at_k(len(scored), right, k)
    if len(scores) > 1:
        yield f"maj@{len(scores)}", _majority(scored)
    for name in {name for score in scored for name in score.metrics}:
        yield f"reward_extra/{name}", float(np.mean([s.metrics[name] for s in scored if name in s.metrics]))


def _is_right(score: Score) -> bool:
    return score.metrics.get("acc", score.value or 0) >= 1


def _majority(scores: Sequence[Score]) -> float:
    """How often the commonest answer is right. A tie counts as a fair draw; no answer is no vote."""
    votes = Counter(score.answer for score in scores if score.answer is not None)
    most = max(votes.values(), default=0)
    winners = [_is_right(score) for score in scores if score.answer is not None and votes[score.answer] == most]
    return sum(winners) / len(winners) if winners else 0.0


def _reading_order(source: str, name: str) -> tuple[str, bool, str, int]:
    kind, _, k = name.partition("@")
    return source, name != "score", kind, int(k) if k.isdigit() else 0
