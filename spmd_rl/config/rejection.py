"""Reads the rules of rejection sampling, which verl writes as text: `token_k1,seq_max_k2` with `0.5_2,0.1`."""

import math
from typing import NamedTuple

from spmd_rl.config.schema import CorrectionConfig
from spmd_rl.errors import UsageError

_KEY = "algorithm.rollout_correction.rollout_rs"
_NAMES = [f"{level}_k{n}" for level in ("token", "seq_sum", "seq_mean") for n in "123"] + ["seq_max_k2", "seq_max_k3"]


class Rule(NamedTuple):
    """A token is kept if that KL estimate, of the token or of its sequence, lies within the bounds."""

    level: str
    kind: str
    low: float
    high: float


def rejection_rules(config: CorrectionConfig) -> list[Rule]:
    names = list(dict.fromkeys(_items(config.rollout_rs)))
    bounds = _items(config.rollout_rs_threshold)
    if unknown := [name for name in names if name not in _NAMES]:
        raise UsageError(f"{_KEY} must name some of {', '.join(_NAMES)}, not {unknown[0]!r}")
    if names and len(bounds) not in (1, len(names)):
        raise UsageError(f"{_KEY}_threshold needs one threshold, or one for each of {', '.join(names)}")
    return [_rule(name, bounds[place % len(bounds)]) for place, name in enumerate(names)]


def _items(text: str | None) -> list[str]:
    return [item.strip() for item in (text or "").split(",") if item.strip()]


def _rule(name: str, text: str) -> Rule:
    level, _, kind = name.rpartition("_")
    try:
        bounds = [float(part) for part in text.split("_")]
    except ValueError:
        bounds = []
    match kind, bounds:
        case "k1", [high] if high >= 1:
            return Rule(level, kind, -math.log(high), math.log(high))
        case "k1", [low, high] if 0 < low <= high:
            return Rule(level, kind, math.log(low), math.log(high))
        case "k2" | "k3", [high] if high > 0:
            return Rule(level, kind, -math.inf, high)
    wanted = "a ratio of at least 1, or two as in 0.5_2" if kind == "k1" else "one number above 0"
    raise UsageError(f"{_KEY}_threshold: {name} takes {wanted}, not {text!r}")
