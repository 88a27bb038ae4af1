"""Loads and shards the models that an algorithm needs."""

from dataclasses import dataclass
from typing import Any

import torch

from spmd_rl.config.schema import Config
from spmd_rl.console import warn
from spmd_rl.engine.head import Head, LogProbHead, value_head
from spmd_rl.engine.sharded_model import ShardedModel
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.pretrained.instantiate import compute_dtype, load_model, with_value_head
from spmd_rl.pretrained.lora import add_adapters
from spmd_rl.pretrained.source import ModelSource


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


class Models:
    def __init__(self, config: Config, sources: Sources, ranks: Ranks) -> None:
        self._config, self._ranks = config, ranks
        self.packs = True
        adapted = add_adapters(self._load(sources.policy), config.model, config.trainer.seed)
        self.policy = self._shard(adapted, sources.policy)
        self.reference = self.critic = self.teacher = None
        if config.actor.use_kl_loss or config.algorithm.use_kl_in_reward:
            self.reference = self.policy if config.model.lora_rank else self._frozen(sources.policy)
        if sources.teacher:
            self.teacher = self._frozen(sources.teacher)
        if sources.critic:
            body = self._load(sources.critic, needs_head=False)
            self.critic = self._shard(with_value_head(body), sources.critic, value_head)

    def distinct(self) -> list[ShardedModel]:
        """The reference has the policy's shape."""
        return [model for model in (self.policy, self.critic, self.teacher) if model]

    def _load(self, source: ModelSource, needs_head: bool = True) -> Any:
        # A narrow stored dtype also narrows some constant buffers, which only float32 compute would notice.
        is_exact = compute_dtype(self._ranks.device) == torch.float32
        return load_model(source, torch.float32 if is_exact else None, needs_head=needs_head)

    def _frozen(self, source: ModelSource) -> ShardedModel:
        return self._shard(self._load(source).requires_grad_(False), source)

    def _shard(self, model: Any, source: ModelSource, head: Head | None = None) -> ShardedModel:
        config, ranks, trains = self._config, self._ranks, [p.requires_grad for p in model.parameters()]
        # Alone, a rank gains time by keeping its cast weights; one that offloads needs the memory more.
        keep_gathered = ranks.size == 1 and all(trains) and not config.actor.fsdp_config.optimizer_offload
        head = head or LogProbHead(source.text_config, config.rollout.temperature)
        sharded = ShardedModel(model, head, ranks, keep_gathered)
        compiles = config.actor.use_torch_compile and ranks.device.type == "cuda"
        sharded.speed_up(compiles, recompute=any(trains) and config.model.enable_gradient_checkpointing)
        if sharded.packing_obstacle and self.packs:
            self.packs = False
            warn(f"{source.name} trains one sequence at a time, which is slow: {sharded.packing_obstacle}")
        return sharded
