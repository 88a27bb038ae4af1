"""Checks a step's rewards, and sums up its trajectories and its speed over all ranks."""

import time
from collections import Counter
from itertools import compress

import torch

from spmd_rl.config.schema import AlgorithmConfig
from spmd_rl.console import warn
from spmd_rl.errors import NothingToLearn, RunError
from spmd_rl.metrics import Metrics, Summary
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.run.tally import every_sample_failed
from spmd_rl.types import Group, Rollout

_FAILURES = ("timeout", "error", "invalid")
_WITH_RANGE = ("critic/score", "response_length", "prompt_length", "rollout/staleness", "num_turns")


class Reviewer:
    def __init__(self, config: AlgorithmConfig, batch_size: int, n: int, ranks: Ranks) -> None:
        self._filter = config.filter_groups
        self._compares = n > 1 and config.adv_estimator != "distillation"
        self._batch_size = batch_size
        self._n = n
        self._ranks = ranks
        self._reported: set[str] = set()

    def review(self, rollout: Rollout) -> dict[str, float]:
        metrics = self._check_rewards(rollout.groups + rollout.dropped) | self._summary(rollout) | rollout.timings
        self._check_filter(len(rollout.draws), metrics)
        if self._compares and metrics["critic/uniform_groups"] == 1:
            self._warn_once("uniform", "in each group of this step all samples scored alike (critic/uniform_groups)")
        lengths = metrics["prompt_length/mean"] + metrics["response_length/mean"]
        return metrics | {"perf/total_num_tokens": round(len(rollout.draws) * self._n * lengths)}

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._reported:
            self._reported.add(topic)
            warn(message)

    def _check_filter(self, kept: int, metrics: dict[str, float]) -> None:
        bound = f"{self._filter.max_num_gen_batches} batches of prompts (algorithm.filter_groups.max_num_gen_batches)"
        if not kept:
            raise NothingToLearn(
                f"no group passed the filter in {bound}; their mean score was {metrics['filter/score']:.3g}. "
                "Usually the prompts are all too easy or all too hard"
            )
        if kept < self._batch_size:
            passed = f"only {kept} of {self._batch_size} groups passed the filter in {bound}"
            self._warn_once("filter", f"{passed}; such a step trains on those")

    def _check_rewards(self, groups: list[Group]) -> dict[str, float]:
        scores = [trajectory.score for group in groups for trajectory in group.trajectories]
        own = Counter(score.failure for score in scores), {score.failure: score.detail for score in scores}
        outcomes = self._ranks.gather(own)
        details = {failure: detail for _, seen in outcomes for failure, detail in seen.items()}
        if None not in details:
            raise RunError(every_sample_failed(" of the step", details.popitem()[1]))
        return {f"reward/failed_{kind}": sum(counts[kind] for counts, _ in outcomes) for kind in _FAILURES}

    def _summary(self, rollout: Rollout) -> dict[str, float]:
        own = Metrics()
        for group in rollout.groups:
            _observe(group, rollout.version, own)
        for group in rollout.groups + rollout.dropped:
            own["rollout/entropy"].merge(_surprise(group))
        for group in rollout.groups + rollout.dropped if self._filter.enable else ():
            own.add("filter/dropped", group.draw not in rollout.draws)
            for score in (each.score.value for each in group.trajectories if each.score.value is not None):
                own.add("filter/score", score)
        metrics: dict[str, float] = {}
        for name, summary in sorted(own.reduce(self._ranks.gather).items()):
            ranged = {f"{name}/mean": summary.value, f"{name}/min": summary.low, f"{name}/max": summary.high}
            metrics |= ranged if name in _WITH_RANGE else {name: summary.value}
        return metrics


def speed_metrics(tokens: float, began: float, ranks: Ranks) -> dict[str, float]:
    """The time, throughput and memory of a step that began at that `time.perf_counter()`."""
    seconds = time.perf_counter() - began
    throughput = tokens / seconds / ranks.size
    metrics = {"timing_s/step": seconds, "perf/total_num_tokens": tokens, "perf/throughput": throughput}
    if ranks.device.type == "cuda":
        metrics["perf/max_memory_allocated_gb"] = max(ranks.gather(torch.cuda.max_memory_allocated())) / 2**30
        torch.cuda.reset_peak_memory_stats()
    return metrics


def _surprise(group: Group) -> Summary:
    """The negative log-probs of the sampled tokens, whose mean estimates the entropy of the policy that drew them."""
    sequences = [sequence for trajectory in group.trajectories for sequence in trajectory.sequences]
    count = sum(sum(sequence.loss_mask) for sequence in sequences)
    return Summary(count, -sum(sum(compress(sequence.log_probs, sequence.loss_mask)) for sequence in sequences))


def _observe(group: Group, version: int, metrics: Metrics) -> None:
    metrics.add("prompt_length", len(group.prompt_ids))
    metrics.add("critic/uniform_groups", len({each.score.value for each in group.trajectories} - {None}) < 2)
    for trajectory in group.trajectories:
        metrics.add("response_length", group.response_length(trajectory))
        metrics.add("response_length/clip_ratio", trajectory.finish_reason == "length")
        metrics.add("rollout/staleness", trajectory.staleness(version))
        if trajectory.score.value is not None:
            metrics.add("critic/score", trajectory.score.value)
        for name, value in trajectory.metrics.items():
            metrics.add(name, value)
        for name, value in trajectory.score.metrics.items():
            metrics.add(f"reward_extra/{name}", value)
