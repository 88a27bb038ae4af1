"""Evaluation figures per data source, from running sums, so that memory does not grow with the rows."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from spmd_rl.console import warn
from spmd_rl.metrics import Metrics, Summary
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.types import Score


class Tally:
    """Sums up scores. A figure is a mean over rows, and its standard error is over rows too."""

    def __init__(self) -> None:
        self._metrics = Metrics()  # by (source, figure)
        self._by_file = Metrics()  # apart, so that no row counts twice in the mean
        self.first_failure = ""

    def add(self, source: str, scores: Sequence[Score], file: str | None = None) -> None:
        """Adds a row. One without a source of its own also counts under default/{file}."""
        self.first_failure = self.first_failure or next((s.detail for s in scores if s.failure), "")
        for name, value in _row_figures(scores):
            self._metrics.add((source, name), value)
            if file and source == "default":
                self._by_file.add((f"{source}/{file}", name), value)

    def reduce(self, ranks: Ranks) -> None:
        """Makes this the tally of all ranks."""
        self._metrics = self._metrics.reduce(ranks.gather)
        self._by_file = self._by_file.reduce(ranks.gather)
        self.first_failure = next(filter(None, ranks.gather(self.first_failure)), "")
        if self.first_failure and self.mean_score() is not None:
            warn("some samples failed, and count only in `failed`")

    def is_whole(self) -> bool:
        """Whether every sample has a score."""
        return not any(summary.total for (_, name), summary in self._metrics.items() if name == "failed")

    def figures(self) -> Iterator[tuple[str, str, Summary]]:
        """Each source's figures, in the order in which they are shown."""
        for metrics in (self._metrics, self._by_file):
            for source, name in sorted(metrics, key=lambda key: _reading_order(*key)):
                yield source, name, metrics[source, name]

    def scores(self) -> Summary:
        """The mean scores of the rows of all sources."""
        total = Summary()
        for (_, name), summary in self._metrics.items():
            if name == "score":
                total.merge(summary)
        return total

    def mean_score(self) -> float | None:
        """None if no sample has a score."""
        return scores.value if (scores := self.scores()).count else None


def every_sample_failed(scope: str, detail: str) -> str:
    """The message that ends a job, with the `detail` of one of its failed scores."""
    part = "reward" if detail.startswith("reward") else "episode"
    return f"the {part} failed for every sample{scope}. One cause:\n{detail}"


def pass_at_k(samples: int, right: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, include a right one."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def _row_figures(scores: Sequence[Score]) -> Iterator[tuple[str, float]]:
    """One row's figures. A failed reward is no wrong answer: it is left out of every figure but `failed`."""
    scored = [score for score in scores if score.value is not None]
    yield "failed", 1 - len(scored) / len(scores)
    if not scored:
        return
    yield "score", sum(score.value or 0 for score in scored) / len(scored)
    yield "no_answer", sum(score.answer is None for score in scored) / len(scored)
    graded = list(filter(is_graded, scores))
    right = sum(map(is_right, graded))
    for k in {*(2**power for power in range(len(scores).bit_length())), len(scores)}:
        if k <= len(graded):
            yield f"pass@{k}", pass_at_k(len(graded), right, k)
    if graded and len(scores) > 1:
        yield f"maj@{len(scores)}", _majority(graded)
    for name in {name for score in scored for name in score.metrics}:
        yield f"reward_extra/{name}", float(np.mean([s.metrics[name] for s in scored if name in s.metrics]))


def is_graded(score: Score) -> bool:
    """False if a reward failed, or the main one did not apply: the others cannot say what is right."""
    return score.value is not None and not score.lacks("acc")


def is_right(score: Score) -> bool:
    return score.metrics.get("acc", score.value or 0) >= 1


def _majority(scores: Sequence[Score]) -> float:
    """How often the commonest answer is right. A tie counts as a fair draw; no answer is no vote."""
    votes = Counter(score.answer for score in scores if score.answer is not None)
    most = max(votes.values(), default=0)
    winners = [is_right(score) for score in scores if score.answer is not None and votes[score.answer] == most]
    return sum(winners) / len(winners) if winners else 0.0


def _reading_order(source: str, name: str) -> tuple[str, bool, str, int]:
    kind, _, k = name.partition("@")
    return source, name != "score", kind, int(k) if k.isdigit() else 0
