"""Checks a step's rewards, and sums its samples up over ranks."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from spmd_rl.console import warn
from spmd_rl.errors import RunError
from spmd_rl.jobs.collector import Rollout
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.records import Group

_FAILURES = ("timeout", "error", "invalid")
_WITH_RANGE = ("critic/score", "response_length", "prompt_length", "rollout/staleness", "num_turns")


class Reviewer:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._reported_failures: set[str] = set()

    def review(self, rollout: Rollout) -> dict[str, float]:
        return self._check_rewards(rollout.groups) | self._summary(rollout) | rollout.timings

    def _check_rewards(self, groups: list[Group]) -> dict[str, float]:
        scores = [sample.score for group in groups for sample in group.samples]
        own = Counter(score.failure for score in scores), {score.failure: score.detail for score in scores}
        outcomes = self._ranks.gather(own)
        details = {failure: detail for _, seen in outcomes for failure, detail in seen.items()}
        if None not in details:
            raise RunError(f"the reward failed for every sample of the step. One cause:\n{details.popitem()[1]}")
        for failure, detail in details.items():
            if failure and failure not in self._reported_failures:
                self._reported_failures.add(failure)
                warn(f"a reward failed; such samples are left out, and counted as reward/failed_{failure}:\n{detail}")
        return {f"reward/failed_{kind}": sum(counts[kind] for counts, _ in outcomes) for kind in _FAILURES}

    def _summary(self, rollout: Rollout) -> dict[str, float]:
        values = defaultdict(list)
        for group in rollout.groups:
            for name, value in _observations(group, rollout.version):
                values[name].append(value)
        own = {name: (len(seen), sum(seen), min(seen), max(seen)) for name, seen in values.items()}
        summaries, metrics = self._ranks.gather(own), {}
        for name in sorted({name for summary in summaries for name in summary}):
            counts, sums, lows, highs = zip(*(summary[name] for summary in summaries if name in summary), strict=True)
            metrics[f"{name}/mean" if name in _WITH_RANGE else name] = sum(sums) / sum(counts)
            if name in _WITH_RANGE:
                metrics |= {f"{name}/min": min(lows), f"{name}/max": max(highs)}
        return metrics


def _observations(group: Group, version: int) -> Iterator[tuple[str, float]]:
    yield "prompt_length", len(group.prompt.token_ids)
    yield "critic/uniform_groups", len({sample.score.value for sample in group.samples} - {None}) < 2
    for sample in group.samples:
        yield "response_length", len(sample.token_ids)
        yield "response_length/clip_ratio", sample.finish_reason == "length"
        yield "rollout/staleness", version - min(sample.weight_versions, default=version)
        yield from sample.metrics.items()
        if sample.score.value is not None:
            yield "critic/score", sample.score.value
        yield from ((f"reward_extra/{name}", value) for name, value in sample.score.metrics.items())
