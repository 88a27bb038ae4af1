"""The part of combinations.py that is about variants of estimators and losses, and about rollout correction."""

from collections.abc import Iterator

from spmd_rl.config.derived import is_multi_turn
from spmd_rl.config.rejection import rejection_rules
from spmd_rl.config.schema import MOST_KEPT_TOKENS, Config

_CORRECTION = "algorithm.rollout_correction."


def variant_conditions(config: Config, estimator: str | None, loss: str | None) -> list[tuple[str, object, str]]:
    correction = config.algorithm.rollout_correction
    distillation = config.distillation
    distils = estimator == "distillation"
    has_loss = distillation.use_policy_gradient or not distils
    cuts = config.rollout.top_p < 1 or config.rollout.top_k > 0
    is_weighted = correction.rollout_is or config.rollout.max_staleness
    ratio_corrects = correction.bypass_mode and loss != "gpg"
    return [
        ("algorithm.gdpo_", estimator == "gdpo", "it needs algorithm.adv_estimator=gdpo"),
        ("algorithm.use_kl_in_reward reward.overlong_buffer", estimator != "gdpo", "gdpo uses only its own keys"),
        ("actor.policy_loss.clip_cov_", loss == "clip_cov", "it needs actor.policy_loss.loss_mode=clip_cov"),
        ("actor.policy_loss.kl_cov_ actor.policy_loss.ppo_kl_", loss == "kl_cov", "it needs the kl_cov loss"),
        ("actor.clip_ratio", loss not in ("gpg", "kl_cov"), f"the {loss} loss has no clip"),
        ("actor.clip_ratio_c", loss not in ("geo_mean", "clip_cov"), f"the {loss} loss has no second clip"),
        ("actor.policy_loss actor.clip_ratio actor.custom_loss", has_loss, "distillation is the only loss"),
        ("distillation.distillation_loss_coef", not distils, "distillation is the only loss"),
        (
            f"{_CORRECTION}rollout_is",
            not ratio_corrects,
            "in bypass mode only the gpg loss is weighted, having no ratio",
        ),
        (f"{_CORRECTION}rollout_is_lower", is_weighted, "it needs rollout_is"),
        (f"{_CORRECTION}rollout_is_batch_normalize", correction.rollout_is, "it needs rollout_is"),
        (f"{_CORRECTION}rollout_rs_threshold", correction.rollout_rs, "it needs rollout_rs"),
        ("rollout.renormalize", cuts, "neither rollout.top_p nor rollout.top_k cuts any token"),
    ]


def variant_problems(config: Config) -> Iterator[str]:
    algorithm = config.algorithm
    estimator = algorithm.adv_estimator
    distillation = config.distillation
    loss = config.actor.policy_loss
    rejection_rules(algorithm.rollout_correction)  # raises if they cannot be read
    if estimator == "gdpo" and not algorithm.gdpo_reward_keys:
        yield "gdpo needs algorithm.gdpo_reward_keys: names of rewards, or entries of the main reward's result"
    if len(algorithm.gdpo_reward_weights) not in (0, len(algorithm.gdpo_reward_keys)):
        yield f"algorithm.gdpo_reward_weights needs a weight for each of {algorithm.gdpo_reward_keys}"
    if estimator == "grpo_passk" and config.rollout.n == 1:
        yield "grpo_passk needs rollout.n above 1: it compares a group's best two"
    if estimator == "optimal_token_baseline" and is_multi_turn(config.rollout):
        yield "optimal_token_baseline is for one turn; for several, use tir_optimal_token_baseline"
    if loss.clip_cov_lb >= loss.clip_cov_ub:
        yield "actor.policy_loss.clip_cov_lb must be below clip_cov_ub"
    if distillation.distillation_loss_coef and not distillation.teacher_path:
        yield "distillation.distillation_loss_coef needs distillation.teacher_path"
    if not distillation.use_policy_gradient and distillation.loss_mode in (None, "k1", "kl"):
        yield "as a loss, k1's gradient does not depend on the teacher: set distillation.loss_mode to k2, k3 or abs"
    if config.rollout.renormalize and not (config.rollout.top_k <= MOST_KEPT_TOKENS and config.rollout.top_k != 1):
        yield f"with rollout.renormalize, rollout.top_k must be off, or from 2 to {MOST_KEPT_TOKENS}"
