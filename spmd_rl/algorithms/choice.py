"""The functions that a config picks: built-in ones, or the user's, wrapped to look the same."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from spmd_rl.algorithms.advantages import GroupEstimator, centred, grpo, opo, rloo
from spmd_rl.algorithms.losses import POLICY_LOSSES, Clipped
from spmd_rl.config.derived import reward_weights
from spmd_rl.config.schema import ActorConfig, Config, PluginConfig
from spmd_rl.errors import RunError
from spmd_rl.types import Group, Score
from spmd_rl.usercode import load_function


class Algorithm:
    """Making one imports and checks the user's files."""

    def __init__(self, config: Config) -> None:
        settings, actor, name = config.algorithm, config.actor, config.algorithm.adv_estimator
        built_in: dict[str, GroupEstimator] = {"rloo": rloo, "opo": opo, "reinforce_plus_plus_baseline": centred}
        self.of_group = (built_in | {"grpo": grpo if settings.norm_adv_by_std_in_grpo else centred}).get(name)
        self.loss = POLICY_LOSSES[actor.policy_loss.loss_mode]
        metric = settings.filter_groups.metric
        is_graders_acc = metric == "acc" and list(reward_weights(config)) == ["grader"]
        self.keeps: Callable[[Group], bool] = partial(_is_mixed, "score" if is_graders_acc else metric)
        if own := _load(settings.custom_advantage, "algorithm.custom_advantage", "rewards", "lengths"):
            self.of_group = partial(_own_advantages, own)
        if own := _load(actor.custom_loss, "actor.custom_loss", "log_probs", "old_log_probs", "advantages"):
            self.loss = partial(_own_losses, own)
        if own := _load(settings.custom_filter, "algorithm.custom_filter", "scores", "responses", "extra_info"):
            self.keeps = partial(_own_filter, own)
        self.whitens = name in ("gae", "reinforce_plus_plus", "reinforce_plus_plus_baseline")
        self.looks_at_tokens = self.whitens or settings.use_kl_in_reward  # so advantages wait for the balancer
        has_other_terms = actor.entropy_coeff or actor.use_kl_loss or actor.custom_loss.path or name == "distillation"
        self.can_skip = not (self.looks_at_tokens or has_other_terms)  # samples without an advantage


def _load(plugin: PluginConfig, key: str, *keywords: str) -> Callable[..., Any] | None:
    return load_function(plugin.path, plugin.name, key, keywords) if plugin.path else None


def _is_mixed(metric: str, group: Group) -> bool:
    return len({_entry(sample.score, metric) for sample in group.samples if sample.score.value is not None}) > 1


def _entry(score: Score, metric: str) -> float | None:
    if metric not in ("score", *score.metrics):
        entries = ", ".join(["score", *score.metrics])
        raise RunError(f"algorithm.filter_groups.metric: a reward has no entry {metric!r}, only {entries}")
    return score.metrics.get(metric, score.value)


def _own_filter(function: Callable[..., Any], group: Group) -> bool:
    scored = [sample for sample in group.samples if sample.score.value is not None]
    scores, responses = [sample.score.value for sample in scored], [sample.text for sample in scored]
    return bool(scored and function(scores=scores, responses=responses, extra_info=group.prompt.extra_info))


def _own_advantages(function: Callable[..., Any], rewards: Tensor, lengths: Tensor) -> Tensor:
    result = function(rewards=rewards.clone(), lengths=lengths.clone())
    advantages = _one_each(result, rewards, "algorithm.custom_advantage", "reward")
    if not advantages.isfinite().all():
        raise RunError(f"algorithm.custom_advantage gave {advantages.tolist()} for the rewards {rewards.tolist()}")
    return advantages


def _own_losses(
    function: Callable[..., Any], new: Tensor, old: Tensor, advantages: Tensor, lengths: Tensor, settings: ActorConfig
) -> Clipped:
    """A sequence at a time, so that the result cannot depend on what shares its micro-batch."""
    losses = [new[:0]]  # a filler has no sequence
    if sizes := lengths.tolist():
        for parts in zip(new.split(sizes), old.split(sizes), advantages.split(sizes), strict=True):
            result = function(log_probs=parts[0], old_log_probs=parts[1], advantages=parts[2])
            losses.append(_one_each(result, parts[0], "actor.custom_loss", "token"))
            if new.requires_grad and not losses[-1].requires_grad:
                raise RunError("actor.custom_loss returned losses that have no gradient with respect to log_probs")
    return torch.cat(losses), torch.zeros_like(new, dtype=torch.bool)


def _one_each(result: Any, like: Tensor, key: str, unit: str) -> Tensor:
    if isinstance(result, Tensor | list | tuple) or hasattr(result, "__array__"):
        values = torch.as_tensor(result, dtype=like.dtype, device=like.device)
        if values.shape == like.shape:
            return values
    raise RunError(f"{key} must return a number per {unit}, here {len(like)}, not {result!r:.200}")
