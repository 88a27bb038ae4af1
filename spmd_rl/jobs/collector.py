"""Samples and scores one training step's prompts, checks the outcome, and sums it up over ranks."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from spmd_rl.console import warn
from spmd_rl.data.order import index_of_draw
from spmd_rl.errors import RunError
from spmd_rl.jobs.sampler import new_group
from spmd_rl.jobs.train_plan import TrainPlan
from spmd_rl.parallel.status import status
from spmd_rl.records import Group

_FAILURES = ("timeout", "error", "invalid")
_WITH_RANGE = ("critic/score", "response_length", "prompt_length")


class Collector:
    def __init__(self, plan: TrainPlan) -> None:
        self._plan, self._ranks, self._pool = plan, plan.ranks, plan.sampler.pool
        self._reported_failures: set[str] = set()

    def collect(self, first_draw: int, weight_version: int) -> tuple[list[Group], dict[str, float]]:
        """This rank's groups, and metrics over all ranks. Raises Stopped, on all ranks, if asked to stop."""
        batch_size = self._plan.config.data.train_batch_size
        draws = range(first_draw, first_draw + batch_size)[self._ranks.rank :: self._ranks.size]
        with status.phase("gen"):
            start = time.perf_counter()
            groups = list(self._pool.stream(map(self._draw, draws), self._plan.recipe, len(draws)))
            seconds = max(0, self._pool.last_token_time - start), time.perf_counter() - start
            self._ranks.stop_if_asked()
            _check_versions(groups, weight_version)
            self._check_rewards(groups)
        sampling, total = np.max(self._ranks.gather(seconds), axis=0).tolist()
        # Rewards overlap sampling, so their time is what they add after the last token.
        return groups, self._summary(groups) | {"timing_s/gen": sampling, "timing_s/reward": total - sampling}

    def _draw(self, draw: int) -> Group:
        config, prompts = self._plan.config, self._plan.prompts
        index = index_of_draw(draw, len(prompts), config.trainer.seed, config.data.shuffle)
        return new_group(draw, prompts[index], self._plan.recipe)

    def _check_rewards(self, groups: list[Group]) -> None:
        scores = [sample.score for group in groups for sample in group.samples]
        outcomes = self._ranks.gather({score.failure: score.detail for score in scores})
        details = {failure: detail for outcome in outcomes for failure, detail in outcome.items()}
        if None not in details:
            raise RunError(f"the reward failed for every sample of the step. One cause:\n{details.popitem()[1]}")
        for failure, detail in details.items():
            if failure and failure not in self._reported_failures:
                self._reported_failures.add(failure)
                warn(f"a reward failed; such samples are left out, and counted as reward/failed_{failure}:\n{detail}")

    def _summary(self, groups: list[Group]) -> dict[str, float]:
        values = defaultdict(list)
        for group in groups:
            for name, value in _observations(group):
                values[name].append(value)
        own = {name: (len(seen), sum(seen), min(seen), max(seen)) for name, seen in values.items()}
        failures = Counter(sample.score.failure for group in groups for sample in group.samples)
        gathered = self._ranks.gather((own, failures))
        metrics = {f"reward/failed_{kind}": sum(counts[kind] for _, counts in gathered) * 1.0 for kind in _FAILURES}
        for name in sorted({name for summary, _ in gathered for name in summary}):
            counts, sums, lows, highs = zip(*(summary[name] for summary, _ in gathered if name in summary), strict=True)
            metrics[f"{name}/mean" if name in _WITH_RANGE else name] = sum(sums) / sum(counts)
            if name in _WITH_RANGE:
                metrics |= {f"{name}/min": min(lows), f"{name}/max": max(highs)}
        return metrics


def _observations(group: Group) -> Iterator[tuple[str, float]]:
    yield "prompt_length", len(group.prompt.token_ids)
    yield "critic/uniform_groups", len({sample.score.value for sample in group.samples} - {None}) < 2
    for sample in group.samples:
        yield "response_length", len(sample.token_ids)
        yield "response_length/clip_ratio", sample.finish_reason == "length"
        if sample.score.value is not None:
            yield "critic/score", sample.score.value
        yield from ((f"reward_extra/{name}", value) for name, value in sample.score.metrics.items())


def _check_versions(groups: list[Group], expected: int) -> None:
    """Weights a step old move log-probs less than rounding does, so the gap check cannot see them."""
    for sample in (sample for group in groups for sample in group.samples):
        if stale := set(sample.weight_versions) - {expected}:
            raise RunError(
                f"the engine sampled with the weights of step {min(stale)}, not step {expected}: it was not synced"
            )
        if sample.finish_reason == "abort":
            raise RunError("the engine aborted a request, though no stop was asked for")
