"""The functions that a config picks: built-in ones, or the user's, wrapped to look the same."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from spmd_rl.algorithms.advantages import ESTIMATORS, GroupEstimator
from spmd_rl.algorithms.losses import PICKING_LOSSES, POLICY_LOSSES, Clipped, PolicyLoss
from spmd_rl.config.schema import ActorConfig, AlgorithmConfig, Config, PluginConfig
from spmd_rl.errors import RunError
from spmd_rl.types import Group, Score
from spmd_rl.usercode import load_function


def group_estimator(config: AlgorithmConfig) -> GroupEstimator | None:
    if own := _load(config.custom_advantage, "algorithm.custom_advantage", "rewards", "lengths"):
        return partial(_own_advantages, own)
    estimator = ESTIMATORS[config.adv_estimator]
    return estimator.of_group if config.norm_adv_by_std_in_grpo else estimator.unscaled or estimator.of_group


def needs_tokens(config: AlgorithmConfig) -> bool:
    """Whether advantages depend on a model or on the whole step, and so are made after balancing."""
    name = config.adv_estimator
    return ESTIMATORS[name].whitens or config.use_kl_in_reward or name == "gpg" or name.endswith("token_baseline")


def policy_loss(config: ActorConfig) -> PolicyLoss:
    if own := _load(config.custom_loss, "actor.custom_loss", "log_probs", "old_log_probs", "advantages"):
        return partial(_own_losses, own)
    return POLICY_LOSSES[config.policy_loss.loss_mode]


def group_filter(config: AlgorithmConfig, rewards: list[str]) -> Callable[[Group], bool]:
    """The function that says whether to train on a group. `rewards` names those in use."""
    if not config.filter_groups.enable:
        return lambda group: True
    if own := _load(config.custom_filter, "algorithm.custom_filter", "scores", "responses", "extra_info"):
        return partial(_own_filter, own)
    metric = config.filter_groups.metric
    return partial(_is_mixed, "score" if metric == "acc" and rewards == ["grader"] else metric)


def skips_zero_advantages(config: Config) -> bool:
    """Whether a trajectory with a zero advantage adds nothing to the gradient, so that it need not be computed."""
    actor = config.actor
    normalises = config.algorithm.rollout_correction.rollout_is_batch_normalize
    bears_on_others = normalises or actor.policy_loss.loss_mode in PICKING_LOSSES
    has_other_terms = actor.entropy_coeff or actor.use_kl_loss or actor.custom_loss.path
    return not (
        needs_tokens(config.algorithm) or bears_on_others or has_other_terms or config.distillation.teacher_path
    )


def describe_algorithm(algorithm: AlgorithmConfig, actor: ActorConfig) -> str:
    estimator = algorithm.custom_advantage.name if algorithm.custom_advantage.path else algorithm.adv_estimator
    loss = actor.custom_loss.name if actor.custom_loss.path else actor.policy_loss.loss_mode
    return f"{estimator} with the {loss} loss"


def _load(plugin: PluginConfig, key: str, *keywords: str) -> Callable[..., Any] | None:
    return load_function(plugin.path, plugin.name, key, keywords) if plugin.path else None


def _is_mixed(metric: str, group: Group) -> bool:
    return len({_entry(each.score, metric) for each in group.trajectories if each.score.value is not None} - {None}) > 1


def _entry(score: Score, metric: str) -> float | None:
    """None where the reward does not apply. A lone reward's plain number is also its `acc`."""
    if metric not in ("score", *score.metrics) and (metric != "acc" or score.metrics):
        if score.lacks(metric):
            return None
        entries = ", ".join(["score", *score.metrics])
        raise RunError(f"algorithm.filter_groups.metric: a reward has no entry {metric!r}, only {entries}")
    return score.metrics.get(metric, score.value)


def _own_filter(function: Callable[..., Any], group: Group) -> bool:
    scored = [each for each in group.trajectories if each.score.value is not None]
    scores = [each.score.value for each in scored]
    responses = [each.text for each in scored]
    return bool(scored and function(scores=scores, responses=responses, extra_info=group.task.extra_info))


def _own_advantages(function: Callable[..., Any], rewards: Tensor, lengths: Tensor) -> Tensor:
    result = function(rewards=rewards.clone(), lengths=lengths.clone())
    advantages = _one_each(result, rewards, "algorithm.custom_advantage", "reward")
    if not advantages.isfinite().all():
        raise RunError(f"algorithm.custom_advantage gave {advantages.tolist()} for the rewards {rewards.tolist()}")
    return advantages


def _own_losses(
    function: Callable[..., Any], new: Tensor, old: Tensor, advantages: Tensor, lengths: Tensor, settings: ActorConfig
) -> Clipped:
    """Calls it on one sequence at a time, so that the result cannot depend on what shares its micro-batch."""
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
