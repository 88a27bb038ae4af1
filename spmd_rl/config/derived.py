"""What follows from several keys together."""

import math

from spmd_rl.config.schema import Config, DataConfig, RewardConfig, RolloutConfig
from spmd_rl.in_memory import InMemory

_MAX_SEQUENCES = {"sglang": 1024, "hf": 32}


def is_multi_turn(rollout: RolloutConfig) -> bool:
    return rollout.multi_turn.enable or bool(rollout.custom_episode.path)


def has_partner(rollout: RolloutConfig) -> bool:
    """Whether a tool or an interaction can reply to the model."""
    turns = rollout.multi_turn
    tools = turns.tool_config_path or turns.function_tool_path or turns.builtin_tools or turns.mcp_config_path
    return bool(tools or turns.interaction_config_path)


def wanted_length(rollout: RolloutConfig, data: DataConfig, budget: float = math.inf) -> int:
    """The longest sequence, unless the model allows less. Chat calls get rollout.max_model_len, up to `budget`."""
    of_calls = rollout.custom_episode.path and rollout.max_model_len
    return int(max(data.max_prompt_length + data.max_response_length, min(of_calls or 0, budget)))


def engine_sleeps(rollout: RolloutConfig) -> bool:
    """Whether the engine frees its memory for the update. On ranks that only sample it never has to."""
    return rollout.free_cache_engine and not rollout.ranks


def max_sequences(rollout: RolloutConfig, engine: str) -> int:
    return rollout.max_num_seqs or _MAX_SEQUENCES[engine]


def batches_under_way(rollout: RolloutConfig) -> int:
    """How many batches are sampled at once. Sampling during the update uses up one step of rollout.max_staleness."""
    return 2 if rollout.max_staleness > bool(rollout.ranks) else 1


def needs_reference(config: Config) -> bool:
    return config.actor.use_kl_loss or config.algorithm.use_kl_in_reward or bool(config.dpo.beta)


def loads_reference(config: Config) -> bool:
    """Whether the reference is a model of its own. With LoRA it is the policy without its adapters."""
    return needs_reference(config) and not config.model.lora_rank


def reward_weights(reward: RewardConfig, rollout: RolloutConfig) -> dict[str, float]:
    """The weight of each reward in use, for any source."""
    of_sources = {name: weight for own in reward.sources.values() for name, weight in own.items()}
    common = source_weights(reward, rollout, None)
    return common | {name: weight for name, weight in of_sources.items() if not common.get(name)}


def source_weights(reward: RewardConfig, rollout: RolloutConfig, source: str | None) -> dict[str, float]:
    """The rewards of one source. A user's main reward replaces the grader, unless the grader has a weight."""
    if source in reward.sources:
        return reward.sources[source]
    custom = reward.custom_reward_function.path
    model = reward.reward_model.model_path
    group = reward.custom_group_function.path
    from_python = any(isinstance(function.path, InMemory) for function in reward.functions.values())
    grader = "grader" in reward.weights or not (custom or model or group or from_python)
    # Beside one of these, the reward that an episode returns takes that one's place, and is no part of its own.
    episode = rollout.custom_episode.path and not (custom or grader or from_python)
    in_use = {"custom": custom, "grader": grader, "episode": episode, "model": model, "group": group}
    return {name: reward.weights.get(name, 1.0) for name in (*filter(in_use.get, in_use), *reward.functions)}
