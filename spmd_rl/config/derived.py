"""What follows from several keys together."""

from spmd_rl.config.schema import Config, RolloutConfig


def is_multi_turn(rollout: RolloutConfig) -> bool:
    return rollout.multi_turn.enable or bool(rollout.custom_episode.path)


def engine_sleeps(rollout: RolloutConfig) -> bool:
    """One on ranks of its own has no trainer to make room for."""
    return rollout.free_cache_engine and not rollout.ranks


def needs_reference(config: Config) -> bool:
    return config.actor.use_kl_loss or config.algorithm.use_kl_in_reward


def loads_reference(config: Config) -> bool:
    """With LoRA, the reference is the policy without its adapters."""
    return needs_reference(config) and not config.model.lora_rank


def reward_weights(config: Config) -> dict[str, float]:
    """The rewards that are summed. The grader steps back for one that can stand alone, unless it is given a weight."""
    reward = config.reward
    custom, model = reward.custom_reward_function.path, reward.reward_model.model_path
    group = reward.custom_group_function.path
    grader = "grader" in reward.weights or not (custom or model or group)
    episode = config.rollout.custom_episode.path and not (custom or grader)  # else it stands in for one of those
    in_use = {"custom": custom, "grader": grader, "episode": episode, "model": model, "group": group}
    return {name: reward.weights.get(name, 1.0) for name in (*filter(in_use.get, in_use), *reward.functions)}
