"""The ways in which a run fails without an error, each as a check of its metrics. docs/warnings.md has the rules."""

import math
from collections.abc import Callable
from statistics import fmean
from typing import Any, NamedTuple

from spmd_rl.config.derived import source_weights
from spmd_rl.config.schema import Config

Row = dict[str, float]
_SCORE = "critic/score/mean"
_ENTROPY = "rollout/entropy"
_LENGTH = "response_length/mean"
_CUT = "response_length/clip_ratio"
_UNIFORM = "critic/uniform_groups"
_GAP = "rollout/logprob_gap"
_VALIDATION = "val-aux/reward/mean"
_SOLVED = 0.75  # of the way from the run's lowest score to its highest
_NO_GAIN = 0.02  # of that distance


class Symptom(NamedTuple):
    title: str
    evidence: str
    advice: str
    metrics: list[str]  # whose charts show it


def mean_score(metrics: Row) -> float:
    """Of all groups, also those that the filter dropped."""
    return metrics.get("filter/score", metrics.get(_SCORE, math.nan))


def idle_groups(metrics: Row) -> float:
    """The share of all groups that teach nothing: those that are uniform, or that the filter dropped."""
    dropped = metrics.get("filter/dropped", 0)
    return dropped + (1 - dropped) * metrics[_UNIFORM]


class Course:
    """A run's metrics so far. Checks compare means over windows of steps, since one step alone is noisy."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.learns_from_reward = config.algorithm.adv_estimator != "distillation"
        self.compares = self.learns_from_reward and config.rollout.n > 1
        self.steps: list[Row] = []
        self.validations: list[Row] = []
        self.lowest = math.inf
        self.highest = -math.inf

    def add(self, step: int, metrics: dict[str, Any]) -> None:
        row = {name: value for name, value in metrics.items() if value is not None and math.isfinite(value)}
        row["step"] = step
        if _VALIDATION in row:
            self.validations.append(row)
        if _UNIFORM in row:
            self.steps.append(row | {_SCORE: mean_score(row), _UNIFORM: idle_groups(row)})
            self.lowest = min(self.lowest, row.get("critic/score/min", math.inf))
            self.highest = max(self.highest, row.get("critic/score/max", -math.inf))

    @property
    def window(self) -> int:
        return min(50, max(5, len(self.steps) // 10))

    @property
    def first(self) -> list[Row]:
        return self.steps[: self.window]

    @property
    def last(self) -> list[Row]:
        """Empty until there is an earlier window to compare with."""
        return self.steps[-self.window :] if len(self.steps) >= 2 * self.window else []

    @property
    def latest(self) -> list[Row]:
        """For a level that is bad whatever came before."""
        return self.steps[-5:] if len(self.steps) >= 3 else []

    def gain(self, earlier: list[Row], later: list[Row]) -> float:
        """The rise of the mean score, as a share of the range of all scores."""
        return (_mean(later, _SCORE) - _mean(earlier, _SCORE)) / (self.highest - self.lowest or 1)

    def is_solved(self, rows: list[Row]) -> bool:
        """A run that has solved its task is sure of its answers, and its groups are uniform. That is no disease."""
        return self.highest > self.lowest and self.gain([{_SCORE: self.lowest}], rows) >= _SOLVED


def _mean(rows: list[Row], name: str) -> float:
    """NaN if no row has the metric. Every comparison with that is false, so a check then finds nothing."""
    return fmean([row[name] for row in rows if name in row] or [math.nan])


def _span(rows: list[Row]) -> str:
    return f"steps {rows[0]['step']}-{rows[-1]['step']}"


def _change(name: str, earlier: list[Row], later: list[Row], form: str = ".3g") -> str:
    return f"from {_mean(earlier, name):{form}} ({_span(earlier)}) to {_mean(later, name):{form}} ({_span(later)})"


def _entropy(run: Course) -> Symptom | None:
    start = max(row.get(_ENTROPY, 0) for row in run.first)
    entropy = _mean(run.last, _ENTROPY)
    is_stalled = run.gain(run.steps[-2 * run.window : -run.window], run.last) < _NO_GAIN
    if not (run.learns_from_reward and entropy < min(0.1, start / 5) and is_stalled) or run.is_solved(run.last):
        return None
    return Symptom(
        "entropy is collapsing",
        f"Entropy fell from {start:.3g} to {entropy:.3g} ({_span(run.last)}), and the mean reward has stalled at "
        f"{_mean(run.last, _SCORE):.3g}, though samples have scored up to {run.highest:.3g}.",
        "start again with a lower actor.optim.lr, actor.entropy_coeff=0.001 or actor.use_kl_loss=true.",
        [_ENTROPY, _SCORE],
    )


def _truncation(run: Course) -> Symptom | None:
    before = _mean(run.first, _CUT)
    now = _mean(run.last, _CUT)
    is_rising = now > before + 0.2
    stays_high = now > max(0.5, before - 0.1) and not run.is_solved(run.last)
    if run.config.rollout.ignore_eos or not (is_rising or stays_high):
        return None
    share = f"went {_change(_CUT, run.first, run.last, '.0%')}" if is_rising else f"is {now:.0%} ({_span(run.last)})"
    return Symptom(
        "more and more responses are cut off" if is_rising else "most responses are cut off",
        f"The share that reach the length limit {share}.",
        f"read the groups kept as 'cut off'. If they need the room, raise data.max_response_length (now "
        f"{run.config.data.max_response_length}); if they ramble, penalise that with reward.overlong_buffer.len.",
        [_CUT, _LENGTH],
    )


def _uniform(run: Course) -> Symptom | None:
    share = _mean(run.latest, _UNIFORM)
    score = _mean(run.latest, _SCORE)
    has_learned = run.is_solved(run.latest) and _mean(run.first, _UNIFORM) < 0.9
    if not (run.compares and share >= 0.9) or has_learned:
        return None
    advice = "read reward_details in a few samples, to see that the reward tells right from wrong. If it does, use "
    if score >= 1 or run.is_solved(run.latest):
        advice += "harder tasks."
    elif _mean(run.latest, _CUT) > 0.5:
        advice += f"a larger data.max_response_length: {_mean(run.latest, _CUT):.0%} of the responses are cut off."
    else:
        advice += "easier tasks, a larger rollout.n or rollout.temperature, or `spmd_rl sft` first."
    return Symptom(
        "nearly all groups teach nothing",
        f"In {share:.0%} of the groups of {_span(run.latest)} all samples scored alike. The mean was {score:.3g}.",
        advice,
        ["filter/dropped" if run.config.algorithm.filter_groups.enable else _UNIFORM, _SCORE],
    )


def _validation(run: Course) -> Symptom | None:
    if not run.validations or (now := run.validations[-1])["step"] != run.steps[-1]["step"]:
        return None
    best = max(run.validations, key=lambda row: row[_VALIDATION])
    then = [row for row in run.steps if row["step"] <= best["step"]][-run.window :] or run.steps[:3]
    since = [row for row in run.steps[-run.window :] if row["step"] > then[-1]["step"]]
    noise = math.hypot(*(row.get(f"{_VALIDATION}/stderr", math.nan) for row in (best, now)))
    if not (best[_VALIDATION] - now[_VALIDATION] > 2 * noise and run.gain(then, since) > 0.05):
        return None
    return Symptom(
        "training reward rises while validation falls",
        f"Training reward rose {_change(_SCORE, then, since)}. Validation fell from {best[_VALIDATION]:.3g} "
        f"(step {best['step']}) to {now[_VALIDATION]:.3g}, which is more than twice its standard error.",
        "read high-scoring samples, to see if the reward is gamed. If not, train on more varied tasks, or set "
        "actor.use_kl_loss=true. trainer.save_best=true keeps the best model.",
        [_SCORE, _VALIDATION],
    )


def _length(run: Course) -> Symptom | None:
    if not run.learns_from_reward or "curriculum/seen" in run.steps[-1]:  # a curriculum holds the reward down
        return None
    for earlier in (run.first, run.steps[: len(run.steps) // 2][-run.window :]):
        if _mean(run.last, _LENGTH) > 1.5 * _mean(earlier, _LENGTH) and run.gain(earlier, run.last) < _NO_GAIN:
            return Symptom(
                "responses grow longer, but no better",
                f"Their mean length went {_change(_LENGTH, earlier, run.last, '.0f')}, and the mean reward from "
                f"{_mean(earlier, _SCORE):.3g} to {_mean(run.last, _SCORE):.3g}.",
                "read the groups kept as 'longest'. Penalise length with reward.overlong_buffer.len, and see that "
                "no part of the reward or the advantage pays for it.",
                [_LENGTH, _SCORE],
            )
    return None


def _repetition(run: Course) -> Symptom | None:
    if not (share := _mean(run.latest, "response/repetition")) >= 0.2:
        return None
    return Symptom(
        "responses repeat themselves",
        f"{share:.0%} of the responses of {_span(run.latest)} end in a loop.",
        "read the groups kept as 'longest', and see that a loop scores less than a clean answer. Then lower "
        "actor.optim.lr, or raise rollout.temperature if it is below 1.",
        ["response/repetition", _ENTROPY],
    )


def _gap(run: Course) -> Symptom | None:
    limit = run.config.rollout.max_logprob_gap
    gap = _mean(run.last, _GAP)
    if not (gap > 2 * _mean(run.first, _GAP) and gap > min(0.05, limit / 4)):
        return None
    return Symptom(
        "the trainer and the sampler are drifting apart",
        f"The gap between their log-probs grew {_change(_GAP, run.first, run.last)}. "
        f"At {limit:g} (rollout.max_logprob_gap) the run stops.",
        "take any quantisation out of rollout.engine_kwargs, lower actor.optim.lr, or correct for the gap with "
        "algorithm.rollout_correction.rollout_is=token.",
        [_GAP],
    )


def _reward_part(run: Course) -> Symptom | None:
    """Compares only rewards that score the same source."""
    reward = run.config.reward
    for source in (None, *reward.sources) if run.learns_from_reward else ():
        key = "reward.weights" if source is None else f"reward.sources.{source}"
        if symptom := _drowned(run, source_weights(reward, run.config.rollout, source), key):
            return symptom
    return None


def _drowned(run: Course, weights: dict[str, float], key: str) -> Symptom | None:
    """A part may be outweighed on purpose, by a smaller weight; or have nothing left to say, once it is learned."""
    rows = run.last or run.latest  # it can ruin a model in fewer steps than two windows take
    top = next((name for name in weights if _mean(rows, f"reward_share/{name}") >= 0.95), None)
    if top is None:
        return None
    main = next(iter(weights))
    for name in weights:
        varies = _mean(rows, f"reward_varies/{name}")
        should_count = weights[name] and (name == main or abs(weights[name]) >= abs(weights[top]))
        never_pays = name == main and _mean(run.last, f"reward_extra/{name}") == 0
        counts_elsewhere = _mean(rows, f"reward_share/{name}") > 0.25  # in another source's groups
        if name != top and should_count and (varies >= 0.25 or never_pays) and not counts_elsewhere:
            other = "was 0 throughout" if never_pays else f"differed in {varies:.0%} of the groups, but hardly counted"
            return Symptom(
                "one reward decides everything",
                f"In {_span(rows)}, '{top}' made {min(1, _mean(rows, f'reward_share/{top}')):.0%} of the differences "
                f"within groups. '{name}' {other}.",
                f"see in reward_details why '{name}' never pays."
                if never_pays
                else f"compare their scales in reward_details, and lower {key}.{top} (now {weights[top]:g}).",
                [f"reward_share/{top}", f"reward_share/{name}"],
            )
    return None


def _failures(run: Course) -> Symptom | None:
    rows = run.latest
    if (share := _mean(rows, "reward/failed_ratio")) >= 0.1:
        counts = {kind: f"reward/failed_{kind}" for kind in ("error", "timeout", "invalid")}
        kinds = ", ".join(f"{kind}: {sum(row.get(name, 0) for row in rows):.0f}" for kind, name in counts.items())
        return Symptom(
            "many rewards fail",
            f"{share:.0%} of the samples of {_span(rows)} got no score ({kinds}), and were left out of training.",
            "read reward_details in the groups kept as 'failed'. Give a bad response a low score instead of raising; "
            "for timeouts, raise reward.timeout.",
            ["reward/failed_ratio", *counts.values()],
        )
    calls, errors, timeouts = (_mean(rows, f"tools/{name}") for name in ("calls", "errors", "timeouts"))
    if calls >= 0.1 and (errors >= calls / 2 or timeouts >= calls / 5):  # errors include the model's own mistakes
        return Symptom(
            "many tool calls fail",
            f"Of the calls of {_span(rows)}, {errors / calls:.0%} ended in an error and {timeouts / calls:.0%} "
            "timed out. The model may learn to avoid its tools.",
            "read the tools' replies in the groups kept as 'failed'. For timeouts, raise "
            "rollout.multi_turn.tool_timeout, or lower rollout.multi_turn.max_concurrent_calls.",
            ["tools/calls", "tools/errors", "tools/timeouts"],
        )
    return None


CHECKS: dict[str, Callable[[Course], Symptom | None]] = {
    "entropy": _entropy,
    "truncation": _truncation,
    "uniform": _uniform,
    "validation": _validation,
    "length": _length,
    "repetition": _repetition,
    "logprob_gap": _gap,
    "reward_part": _reward_part,
    "failures": _failures,
}
