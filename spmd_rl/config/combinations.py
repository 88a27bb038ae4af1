"""Refuses combinations of algorithms and rewards that make no sense, with the reason."""

import math
from collections.abc import Iterator

from spmd_rl.config.derived import loads_reference, reward_weights, source_weights
from spmd_rl.config.keys import DEFAULTS
from spmd_rl.config.schema import Config, leaves
from spmd_rl.config.variants import variant_conditions, variant_problems

BUILT_IN_REWARDS = ("custom", "grader", "episode", "model", "group", "acc", "score")
_NEEDS_KL = "it needs algorithm.use_kl_in_reward=true"
_NEEDS_TURNS = "it needs rollout.multi_turn.enable=true"


def changed_keys(config: Config) -> list[str]:
    return [name for name, _, value in leaves(config) if value != DEFAULTS[name]]


def idle_keys(config: Config) -> dict[str, str]:
    """The keys that are set but would do nothing, each with the reason."""
    unmet = [(tuple(keys.split()), reason) for keys, is_used, reason in _conditions(config) if not is_used]
    changed = changed_keys(config)
    return {name: reason for keys, reason in reversed(unmet) for name in changed if name.startswith(keys)}


def algorithm_problems(config: Config) -> Iterator[str]:
    algorithm = config.algorithm
    yield from (f"{name} would do nothing: {reason}" for name, reason in idle_keys(config).items())
    yield from variant_problems(config)
    if algorithm.adv_estimator == "distillation" and not config.distillation.teacher_path:
        yield "algorithm.adv_estimator=distillation needs distillation.teacher_path"
    filters_by_score = algorithm.filter_groups.enable and not algorithm.custom_filter.path
    if filters_by_score and algorithm.adv_estimator == "distillation":
        yield "algorithm.filter_groups would drop groups by their rewards, which distillation does not train on"
    if algorithm.adv_estimator != "distillation" and not any(reward_weights(config.reward, config.rollout).values()):
        yield "reward.weights are all 0, so there is nothing to learn from"
    if filters_by_score and config.rollout.n == 1:
        yield "algorithm.filter_groups needs rollout.n above 1: a group of one always scores alike"
    if algorithm.kl_ctrl.type == "adaptive" and not algorithm.kl_ctrl.kl_coef:
        yield "algorithm.kl_ctrl.type=adaptive only scales the weight, so algorithm.kl_ctrl.kl_coef must be above 0"
    samples = config.data.train_batch_size * config.rollout.n
    if algorithm.kl_ctrl.type == "adaptive" and algorithm.kl_ctrl.horizon <= samples / 5:
        yield f"algorithm.kl_ctrl.horizon must be above {samples / 5:g}, or one step could turn the weight negative"
    if (buffer := config.reward.overlong_buffer.len) > config.data.max_response_length:
        yield f"reward.overlong_buffer.len ({buffer}) must be at most data.max_response_length"


def reward_problems(config: Config) -> Iterator[str]:
    in_use = source_weights(config.reward, config.rollout, None)
    for name, function in config.reward.functions.items():
        if name in BUILT_IN_REWARDS:
            yield f"reward.functions.{name}: the names {', '.join(BUILT_IN_REWARDS)} are taken"
        if not function.path:
            yield f"reward.functions.{name} needs a path"
    yield from _weight_problems("reward.weights", config.reward.weights, list(in_use))
    for source, weights in config.reward.sources.items():
        yield from _weight_problems(f"reward.sources.{source}", weights, list({**in_use, "grader": 1}))
        if not weights:
            yield f"reward.sources.{source} names no reward"


def _weight_problems(key: str, weights: dict[str, float], known: list[str]) -> Iterator[str]:
    for name, weight in weights.items():
        if name not in known:
            yield f"{key}.{name}: there is no such reward. In use: {', '.join(known)}"
        if not (isinstance(weight, int | float) and math.isfinite(weight)):
            yield f"{key}.{name} must be a finite number, not {weight}"


def _conditions(config: Config) -> list[tuple[str, object, str]]:
    """A table of (prefixes of keys with spaces between them, whether those keys have an effect, why not)."""
    algorithm = config.algorithm
    actor = config.actor
    estimator = None if algorithm.custom_advantage.path else algorithm.adv_estimator
    loss = None if actor.custom_loss.path else actor.policy_loss.loss_mode
    distils = estimator == "distillation"
    has_teacher = distils or config.distillation.distillation_loss_coef
    has_kl = algorithm.use_kl_in_reward
    filters = algorithm.filter_groups.enable
    has_turns = config.rollout.multi_turn.enable
    rewards = reward_weights(config.reward, config.rollout)
    return [
        ("algorithm.adv_estimator", estimator, "algorithm.custom_advantage replaces it"),
        ("actor.policy_loss actor.clip_ratio", loss, "actor.custom_loss replaces the loss"),
        ("critic. trainer.critic_warmup", estimator == "gae", "only algorithm.adv_estimator=gae has a critic"),
        ("ref.", loads_reference(config) or has_teacher, "there is no reference model or teacher"),
        ("algorithm.lam", estimator == "gae", "only algorithm.adv_estimator=gae uses it"),
        ("algorithm.gamma", estimator in ("gae", "reinforce_plus_plus"), "only gae and reinforce_plus_plus discount"),
        ("algorithm.norm_adv_by_std_in_grpo", estimator in ("grpo", "grpo_passk", "gdpo"), "only grpo's forms divide"),
        ("distillation.", has_teacher, "it needs algorithm.adv_estimator=distillation, or a distillation_loss_coef"),
        *variant_conditions(config, estimator, loss),
        ("algorithm.use_kl_in_reward reward.overlong_buffer", not distils, "distillation does not train on the reward"),
        ("algorithm.kl_ctrl.type", has_kl, _NEEDS_KL),
        ("algorithm.kl_ctrl.kl_coef", has_kl or not algorithm.kl_ctrl.kl_coef, _NEEDS_KL),
        ("actor.kl_loss_coef", actor.use_kl_loss or not actor.kl_loss_coef, "it needs actor.use_kl_loss=true"),
        ("actor.tau_", loss == "sapo", "it needs actor.policy_loss.loss_mode=sapo"),
        ("algorithm.filter_groups. algorithm.custom_filter", filters, "it needs algorithm.filter_groups.enable=true"),
        ("algorithm.filter_groups.metric", not algorithm.custom_filter.path, "algorithm.custom_filter replaces it"),
        ("reward.overlong_buffer", config.reward.overlong_buffer.len, "reward.overlong_buffer.len is 0"),
        ("rollout.multi_turn.max_parallel_calls rollout.multi_turn.max_tool_response_length", has_turns, _NEEDS_TURNS),
        ("reward.grader", "grader" in rewards, "another reward replaces the grader"),
        ("data.curriculum.", config.data.curriculum.enable, "it needs data.curriculum.enable=true"),
        ("reward.code.", config.reward.grader == "code", "it needs reward.grader=code"),
        ("model.lora_alpha model.target_modules model.exclude_modules", config.model.lora_rank, "model.lora_rank is 0"),
    ]
