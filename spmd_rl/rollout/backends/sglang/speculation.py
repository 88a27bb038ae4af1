"""What SGLang needs to speculate in a run, when rollout.engine_kwargs turn that on. It does not import SGLang."""

from collections.abc import Iterator
from typing import Any

from spmd_rl.config.schema import RolloutConfig

_KEY = "rollout.engine_kwargs.speculative_"
_DRAFT_POSITIONS = 32  # more than the drafts that SGLang chooses by itself


def speculates(config: RolloutConfig) -> bool:
    return bool(config.engine_kwargs.get("speculative_algorithm"))


def draft_positions(config: RolloutConfig) -> int:
    """The places in its context that SGLang keeps for a draft."""
    steps, width, tokens = (_given(config, name) for name in ("num_steps", "eagle_topk", "num_draft_tokens"))
    return max(_DRAFT_POSITIONS, steps * width, tokens) if speculates(config) else 0


def draft_arguments(config: RolloutConfig) -> dict[str, Any]:
    """No sync reaches a draft, so it must be read from disk, and wait on the host while the engine sleeps."""
    return {"load_format": config.load_format or "auto", "enable_draft_weights_cpu_backup": True}


def training_problems(config: RolloutConfig, version: str) -> Iterator[str]:
    """Why a run could not train on what is sampled with a draft."""
    if not speculates(config):
        return
    if version != "0.5.17":
        yield f"{_KEY}algorithm needs SGLang 0.5.17 in `train`"
    for name in ("accept_threshold_single", "accept_threshold_acc"):
        if _given(config, name) != 1:
            yield f"{_KEY}{name} accepts tokens that the policy would not draw: leave it out"
    for name in ("renormalize", "enable_rollout_routing_replay"):
        if getattr(config, name):
            yield f"rollout.{name} does not work with {_KEY}algorithm: leave one out"


def _given(config: RolloutConfig, name: str) -> Any:
    value = config.engine_kwargs.get(f"speculative_{name}")
    return 1 if value is None else value
