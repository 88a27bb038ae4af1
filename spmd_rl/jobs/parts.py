"""Builds the parts that several commands need, each from its sections of the config."""

import math

from spmd_rl.algorithms.choice import policy_loss
from spmd_rl.algorithms.estimator import AdvantageEstimator
from spmd_rl.config.derived import loads_reference, needs_reference, reward_weights, source_weights, wanted_length
from spmd_rl.config.schema import Config
from spmd_rl.data.rows import TaskReader
from spmd_rl.engine.actor import Actor
from spmd_rl.engine.critic import Critic
from spmd_rl.engine.fp8 import fp8_candidates, use_fp8
from spmd_rl.engine.memory.budget import check_budget
from spmd_rl.engine.models import ModelLoader
from spmd_rl.engine.updater import Updater
from spmd_rl.errors import UsageError
from spmd_rl.models.experts import experts_by_layer
from spmd_rl.models.instantiate import skeleton
from spmd_rl.models.source import ModelSource, ModelSources
from spmd_rl.parallel.dims import EP_KEY
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.parallel.topology import Topology, Trainers
from spmd_rl.reward.code_tests import problem_with_tests
from spmd_rl.reward.rewards import Rewards, describe_rewards
from spmd_rl.rollout.agent.setup import EpisodeSetup
from spmd_rl.runtime.event_loop import BackgroundLoop
from spmd_rl.user_modules import fingerprint_sources

_REPLAY_KEY = "rollout.enable_rollout_routing_replay"


def open_models(config: Config) -> ModelSources:
    policy = ModelSource(config.model, image_options=config.data.mm_processor_kwargs)
    budget = (config.actor.ppo_max_token_len_per_gpu or math.inf) * config.actor.ulysses_sequence_parallel_size
    length = policy.max_length(wanted_length(config.rollout, config.data, budget), config.rollout.max_model_len)
    check_budget(config.actor, length)
    critic = policy if config.algorithm.adv_estimator == "gae" else None
    critic = policy.companion(config.critic.model.path, "critic.model.path", length) or critic
    teacher = policy.companion(config.distillation.teacher_path, "distillation.teacher_path", length)
    wants_experts = {
        EP_KEY: config.actor.expert_parallel_size > 1,
        _REPLAY_KEY: config.rollout.enable_rollout_routing_replay,
    }
    for key in filter(wants_experts.get, wants_experts):
        if not experts_by_layer(skeleton(policy)):
            raise UsageError(f"{key}: {policy.name} has no experts that transformers keeps as stacked matrices")
    if config.actor.fp8 and not fp8_candidates(skeleton(policy)):
        raise UsageError(f"actor.fp8 would do nothing: {policy.name} has no linear layer of a size that suits FP8")
    return ModelSources(policy, critic, teacher, length)


def task_reader(
    config: Config, episodes: EpisodeSetup | None, is_graded: bool, is_training: bool = False
) -> TaskReader:
    is_distilled = is_training and config.algorithm.adv_estimator == "distillation"
    has_grader = is_graded and "grader" in reward_weights(config.reward, config.rollout)
    needs_truth = has_grader and not (is_distilled or config.rollout.custom_episode.path)
    interactions = episodes.interactions if episodes else ()
    needs_tests = needs_truth and config.reward.grader == "code"
    return TaskReader(
        config.data,
        needs_prompt=episodes is not None,
        needs_truth=needs_truth and not needs_tests,
        interactions=interactions,
        is_graded=is_graded,
        may_write_prompt=episodes is not None and bool(config.rollout.custom_episode.path),
        find_problem=problem_with_tests if needs_tests else None,
        has_grader=lambda source: "grader" in source_weights(config.reward, config.rollout, source),
    )


def start_rewards(config: Config, topology: Topology, loop: BackgroundLoop) -> Rewards | None:
    if not topology.takes_prompts:
        return None
    weights = source_weights(config.reward, config.rollout, None)
    with topology.world.status.waiting():  # a reward model may be downloaded
        rewards = Rewards(config.reward, weights, config.model.trust_remote_code, topology.world)
    loop.closers.append(rewards.close)
    loop.run(rewards.start())
    return rewards


def reward_code(rewards: Rewards | None, ranks: Ranks) -> dict[str, str]:
    """A fingerprint of the code that each reward's workers run, from the first rank that has workers."""
    own = {key: fingerprint_sources(sources) for key, sources in rewards.sources().items()} if rewards else {}
    return next(filter(None, ranks.gather(own)), {})


def scored_by(config: Config, data_source: str) -> str:
    rewards = describe_rewards(config.reward, source_weights(config.reward, config.rollout, data_source), data_source)
    return f"the episode, or else {rewards}" if config.rollout.custom_episode.path else rewards


def build_updater(
    config: Config, sources: ModelSources, trainers: Trainers, estimator: AdvantageEstimator | None, total_steps: int
) -> Updater:
    recomputes = config.model.enable_gradient_checkpointing
    load = ModelLoader(trainers, config.rollout.temperature, config.actor.use_torch_compile, recomputes)
    load.freezes_tower = config.actor.freeze_vision_tower
    load.replays_routing = config.rollout.enable_rollout_routing_replay
    policy = load.policy(sources.policy, config.model, config.actor.fsdp_config, config.trainer.seed)
    reference = load.frozen(sources.policy, config.ref.fsdp_config) if loads_reference(config) else policy
    for sharded in (policy, reference) if config.actor.fp8 else ():  # both, so that the KL starts at 0
        use_fp8(sharded.model)
    teacher = load.frozen(sources.teacher, config.ref.fsdp_config) if sources.teacher else None
    values = load.critic(sources.critic, config.critic.fsdp_config) if sources.critic else None
    correction = config.algorithm.rollout_correction
    return Updater(
        Actor(policy, config.actor, policy_loss(config.actor), correction, config.rollout, config.distillation),
        Critic(values, config.critic, config.actor.max_skipped_updates) if values else None,
        reference if needs_reference(config) else None,
        teacher,
        estimator,
        total_steps,
        config.trainer.critic_warmup,
        config.data.max_response_length,
    )
