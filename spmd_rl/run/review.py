"""Checks a step's rewards, and sums up its trajectories and its speed over all ranks."""

import time
from collections import Counter
from collections.abc import Callable
from itertools import compress, takewhile

import numpy as np
import torch

from spmd_rl.config.schema import AlgorithmConfig
from spmd_rl.console import warn
from spmd_rl.errors import NothingToLearn
from spmd_rl.metrics import Metrics, Summary
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.run.tally import every_sample_failed
from spmd_rl.types import Group, Rollout, Score, Sequence, Trajectory

_FAILURES = ("timeout", "error", "invalid")
_PHRASE, _LEAST_TAIL, _MOST_TAIL = 8, 24, 1024  # in tokens
_WITH_RANGE = ("critic/score", "response_length", "prompt_length", "rollout/staleness", "num_turns")


class Reviewer:
    def __init__(
        self, config: AlgorithmConfig, weights: Callable[[str], dict[str, float]], batch_size: int, n: int, ranks: Ranks
    ) -> None:
        """`weights` gives the rewards of a data source."""
        self._filter = config.filter_groups
        self._weights = weights
        self._batch_size = batch_size
        self._n = n
        self._ranks = ranks
        self._has_warned = False

    def review(self, rollout: Rollout) -> dict[str, float]:
        metrics = self._check_rewards(rollout.groups + rollout.dropped) | self._summary(rollout) | rollout.metrics
        self._check_filter(len(rollout.draws), metrics)
        lengths = metrics["prompt_length/mean"] + metrics["response_length/mean"]
        return metrics | {"perf/total_num_tokens": round(len(rollout.draws) * self._n * lengths)}

    def _check_filter(self, kept: int, metrics: dict[str, float]) -> None:
        bound = f"{self._filter.max_num_gen_batches} batches of prompts (algorithm.filter_groups.max_num_gen_batches)"
        if not kept:
            raise NothingToLearn(
                f"no group passed the filter in {bound}; their mean score was {metrics['filter/score']:.3g}. "
                "Usually the prompts are all too easy or all too hard"
            )
        if kept < self._batch_size and not self._has_warned:
            self._has_warned = True
            passed = f"only {kept} of {self._batch_size} groups passed the filter in {bound}"
            warn(f"{passed}; such a step trains on those")

    def _check_rewards(self, groups: list[Group]) -> dict[str, float]:
        scores = [_deciding_score(group, each) for group in groups for each in group.trajectories]
        own = Counter(score.failure for score in scores), {score.failure: score.detail for score in scores}
        outcomes = self._ranks.gather(own)
        details = {failure: detail for _, seen in outcomes for failure, detail in seen.items()}
        if None not in details:
            raise NothingToLearn(every_sample_failed(" of the step", details.popitem()[1]))
        counts = sum((counts for counts, _ in outcomes), Counter[str | None]())
        failed = {f"reward/failed_{kind}": counts[kind] for kind in _FAILURES}
        return failed | {"reward/failed_ratio": sum(failed.values()) / counts.total()}

    def _summary(self, rollout: Rollout) -> dict[str, float]:
        own = Metrics()
        for group in rollout.groups:
            _observe(group, rollout.version, own)
            if len(weights := self._weights(group.task.data_source)) > 1:
                _observe_parts(group, weights, own)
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


def _deciding_score(group: Group, trajectory: Trajectory) -> Score:
    """A group whose ReMax baseline failed is left out whole."""
    return group.greedy.score if group.greedy and group.greedy.score.failure else trajectory.score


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
        metrics.add("response/repetition", ends_in_a_loop(trajectory.sequences[-1]))
        metrics.add("rollout/staleness", trajectory.staleness(version))
        if trajectory.score.value is not None:
            metrics.add("critic/score", trajectory.score.value)
        for name, value in trajectory.metrics.items():
            metrics.add(name, value)
        for name, value in trajectory.score.metrics.items():
            metrics.add(f"reward_extra/{name}", value)


def ends_in_a_loop(sequence: Sequence) -> bool:
    """Whether the second half of the last turn says each of its phrases three times, on average."""
    turn = sum(takewhile(bool, reversed(sequence.loss_mask)))
    if (length := min(turn // 2, _MOST_TAIL)) < _LEAST_TAIL:
        return False
    tail = sequence.token_ids[-length:]
    phrases = list(zip(*(tail[start:] for start in range(_PHRASE)), strict=False))
    return 3 * len(set(phrases)) <= len(phrases)


def _observe_parts(group: Group, weights: dict[str, float], metrics: Metrics) -> None:
    """Each reward's share of the variance of the group's scores: its covariance with them. The shares add up to 1."""
    details = [each.score.reward_details for each in group.trajectories if each.score.value is not None]
    if not details:
        return
    parts = np.array(
        [[w * (each.get(name, {}).get("score") or 0.0) for each in details] for name, w in weights.items()]
    )
    total = parts.sum(0)
    for name, part in zip(weights, parts, strict=True):
        metrics.add(f"reward_varies/{name}", bool(np.ptp(part)))
        if np.ptp(total) > 1e-9 * np.abs(parts).max():  # parts that cancel out leave only rounding
            metrics.add(f"reward_share/{name}", float(np.cov(part, total, bias=True)[0, 1] / total.var()))
