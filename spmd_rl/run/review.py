"""Checks a step's rewards, and sums its samples up over ranks."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain

from spmd_rl.config.schema import Config
from spmd_rl.console import warn
from spmd_rl.errors import NothingToLearn, RunError
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.rollout.collector import Rollout
from spmd_rl.types import Group

_FAILURES = ("timeout", "error", "invalid")
_WITH_RANGE = ("critic/score", "response_length", "prompt_length", "rollout/staleness", "num_turns")


class Reviewer:
    def __init__(self, config: Config, ranks: Ranks) -> None:
        self._config, self._ranks = config, ranks
        self._reported: set[str] = set()

    def review(self, rollout: Rollout) -> dict[str, float]:
        metrics = self._check_rewards(rollout.groups + rollout.dropped) | self._summary(rollout) | rollout.timings
        self._check_filter(len(rollout.draws), metrics)
        compares = self._config.rollout.n > 1 and self._config.algorithm.adv_estimator != "distillation"
        if compares and metrics["critic/uniform_groups"] == 1:
            self._warn_once("uniform", "in each group of this step all samples scored alike (critic/uniform_groups)")
        return metrics

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._reported:
            self._reported.add(topic)
            warn(message)

    def _check_filter(self, kept: int, metrics: dict[str, float]) -> None:
        batch, most = self._config.data.train_batch_size, self._config.algorithm.filter_groups.max_num_gen_batches
        bound = f"{most} batches of prompts (algorithm.filter_groups.max_num_gen_batches)"
        if not kept:
            raise NothingToLearn(
                f"no group passed the filter in {bound}; their mean score was {metrics['filter/score']:.3g}. "
                "Usually the prompts are all too easy or all too hard"
            )
        if kept < batch:
            message = f"only {kept} of {batch} groups passed the filter in {bound}; such a step trains on those"
            self._warn_once("filter", message)

    def _check_rewards(self, groups: list[Group]) -> dict[str, float]:
        scores = [sample.score for group in groups for sample in group.samples]
        own = Counter(score.failure for score in scores), {score.failure: score.detail for score in scores}
        outcomes = self._ranks.gather(own)
        details = {failure: detail for _, seen in outcomes for failure, detail in seen.items()}
        if None not in details:
            raise RunError(f"the reward failed for every sample of the step. One cause:\n{details.popitem()[1]}")
        for failure, detail in details.items():
            if failure:
                message = f"a reward failed; such samples are left out, and counted as reward/failed_{failure}"
                self._warn_once(failure, f"{message}:\n{detail}")
        return {f"reward/failed_{kind}": sum(counts[kind] for counts, _ in outcomes) for kind in _FAILURES}

    def _summary(self, rollout: Rollout) -> dict[str, float]:
        values = defaultdict(list)
        observed = [_observations(group, rollout.version) for group in rollout.groups]
        for name, value in chain(*observed, _filtering(rollout) if self._config.algorithm.filter_groups.enable else ()):
            values[name].append(value)
        own = {name: (len(seen), sum(seen), min(seen), max(seen)) for name, seen in values.items()}
        summaries, metrics = self._ranks.gather(own), {}
        for name in sorted({name for summary in summaries for name in summary}):
            counts, sums, lows, highs = zip(*(summary[name] for summary in summaries if name in summary), strict=True)
            metrics[f"{name}/mean" if name in _WITH_RANGE else name] = sum(sums) / sum(counts)
            if name in _WITH_RANGE:
                metrics |= {f"{name}/min": min(lows), f"{name}/max": max(highs)}
        return metrics


def _filtering(rollout: Rollout) -> Iterator[tuple[str, float]]:
    for is_dropped, groups in enumerate((rollout.groups, rollout.dropped)):
        for group in groups:
            yield "filter/dropped", is_dropped
            yield from (("filter/score", s.score.value) for s in group.samples if s.score.value is not None)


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
