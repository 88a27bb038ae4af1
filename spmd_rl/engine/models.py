"""Loads and shards the models that an algorithm needs."""

from dataclasses import dataclass
from typing import Any

import torch

from spmd_rl.config.derived import loads_reference, needs_reference
from spmd_rl.config.schema import Config, FrozenOffloadConfig, OffloadConfig
from spmd_rl.console import warn
from spmd_rl.engine.head import Head, LogProbHead, value_head
from spmd_rl.engine.sharded_model import ShardedModel
from spmd_rl.errors import UsageError
from spmd_rl.models.instantiate import compute_dtype, load_model, with_value_head
from spmd_rl.models.lora import add_adapters
from spmd_rl.models.source import ModelSource
from spmd_rl.parallel.dims import SP_KEY
from spmd_rl.parallel.topology import Trainers


@dataclass(frozen=True)
class Sources:
    policy: ModelSource
    critic: ModelSource | None = None
    teacher: ModelSource | None = None

    @classmethod
    def of(cls, config: Config, policy: ModelSource, longest: int) -> "Sources":
        critic, teacher = config.critic.model.path, config.distillation.teacher_path
        default_critic = policy if config.algorithm.adv_estimator == "gae" else None
        return cls(
            policy,
            policy.companion(critic, "critic.model.path", longest) if critic else default_critic,
            policy.companion(teacher, "distillation.teacher_path", longest) if teacher else None,
        )

    def each(self) -> list[ModelSource]:
        return list(dict.fromkeys(filter(None, (self.policy, self.critic, self.teacher))))


def keeps_gathered(settings: FrozenOffloadConfig, shards: int, trains_all: bool) -> bool:
    """Unsharded, a model gains time by keeping its cast weights; one that offloads needs the memory more."""
    return shards == 1 and trains_all and not (settings.param_offload or offloads_optimizer(settings))


def offloads_optimizer(settings: FrozenOffloadConfig) -> bool:
    return isinstance(settings, OffloadConfig) and settings.optimizer_offload


class Models:
    def __init__(self, config: Config, sources: Sources, trainers: Trainers) -> None:
        self._config, self._trainers, self._device = config, trainers, trainers.everyone.device
        self.packs = True
        adapted = add_adapters(self._load(sources.policy), config.model, config.trainer.seed)
        self.policy = self._shard(adapted, sources.policy, config.actor.fsdp_config)
        self.reference = self.critic = self.teacher = None
        if needs_reference(config):
            self.reference = self._frozen(sources.policy) if loads_reference(config) else self.policy
        if sources.teacher:
            self.teacher = self._frozen(sources.teacher)
        if sources.critic:
            body = self._load(sources.critic, needs_head=False)
            self.critic = self._shard(with_value_head(body), sources.critic, config.critic.fsdp_config, value_head)

    def distinct(self) -> list[ShardedModel]:
        """The reference has the policy's shape."""
        return [model for model in (self.policy, self.critic, self.teacher) if model]

    def _load(self, source: ModelSource, needs_head: bool = True) -> Any:
        # A narrow stored dtype also narrows some constant buffers, which only float32 compute would notice.
        is_exact = compute_dtype(self._device) == torch.float32
        return load_model(source, torch.float32 if is_exact else None, needs_head=needs_head)

    def _frozen(self, source: ModelSource) -> ShardedModel:
        return self._shard(self._load(source).requires_grad_(False), source, self._config.ref.fsdp_config)

    def _shard(
        self, model: Any, source: ModelSource, settings: FrozenOffloadConfig, head: Head | None = None
    ) -> ShardedModel:
        config, trainers, trains = self._config, self._trainers, [p.requires_grad for p in model.parameters()]
        head = head or LogProbHead(source.text_config, config.rollout.temperature)
        keeps = keeps_gathered(settings, trainers.shards.size, all(trains))
        sharded = ShardedModel(model, head, trainers, keeps, settings.param_offload)
        compiles = config.actor.use_torch_compile and self._device.type == "cuda"
        sharded.speed_up(compiles, recompute=any(trains) and config.model.enable_gradient_checkpointing)
        if (obstacle := sharded.packing_obstacle) and trainers.sp_group.size > 1:
            raise UsageError(f"{SP_KEY}: the sequences of {source.name} cannot be split, since {obstacle}")
        if obstacle and self.packs:
            self.packs = False
            warn(f"{source.name} trains one sequence at a time, which is slow: {obstacle}")
        return sharded
