"""Loads and shards the models that an algorithm needs."""

from dataclasses import dataclass
from typing import Any

import torch

from spmd_rl.config.schema import FrozenOffloadConfig, FsdpConfig, ModelConfig, OffloadConfig
from spmd_rl.console import warn
from spmd_rl.engine.head import Head, LogProbHead, value_head
from spmd_rl.engine.routing import Routing
from spmd_rl.engine.sharded_model import ShardedModel
from spmd_rl.engine.tower import freeze_tower, ready_tower
from spmd_rl.errors import UsageError
from spmd_rl.models.experts import experts_by_layer
from spmd_rl.models.instantiate import compute_dtype, load_model, with_value_head
from spmd_rl.models.lora import add_adapters
from spmd_rl.models.source import ModelSource
from spmd_rl.parallel.dims import SP_KEY
from spmd_rl.parallel.node_files import shared_model
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.parallel.topology import Trainers


def keeps_gathered(offload: FrozenOffloadConfig, shards: int, trains_all: bool) -> bool:
    """Whether a model keeps its cast weights between micro-batches, which is faster but takes more memory."""
    if isinstance(offload, FsdpConfig) and offload.keep_gathered:
        return True
    return shards == 1 and trains_all and not (offload.param_offload or offloads_optimizer(offload))


def offloads_optimizer(offload: FrozenOffloadConfig) -> bool:
    return isinstance(offload, OffloadConfig) and offload.optimizer_offload


def load_on_ranks(source: ModelSource, ranks: Ranks, dtype: torch.dtype | None = None, needs_head: bool = True) -> Any:
    """Loads a model on the host, once a node. Most map their files, but transformers copies experts to stack them."""
    if not source.spec.experts or ranks.size == 1:
        return load_model(source, dtype, needs_head=needs_head)

    def load() -> Any:
        model = load_model(source, dtype, needs_head=needs_head)
        del model.vision  # its processor and caches are this rank's
        return model

    model = shared_model(load, ranks.gather)
    model.vision = source.vision if source.sees else None
    return model


@dataclass
class ModelLoader:
    trainers: Trainers
    temperature: float
    compiles: bool
    recomputes: bool
    freezes_tower: bool = False
    replays_routing: bool = False
    _has_warned: bool = False

    def policy(self, source: ModelSource, config: ModelConfig, offload: OffloadConfig, seed: int) -> ShardedModel:
        model = add_adapters(self._load(source), config, seed)
        policy = self._shard(freeze_tower(model) if self.freezes_tower else model, source, offload)
        if experts_by_layer(model):
            policy.routing = Routing(model, self.replays_routing, policy.device)
        return policy

    def frozen(self, source: ModelSource, offload: FrozenOffloadConfig) -> ShardedModel:
        return self._shard(self._load(source).requires_grad_(False), source, offload)

    def critic(self, source: ModelSource, offload: OffloadConfig) -> ShardedModel:
        return self._shard(with_value_head(self._load(source, needs_head=False)), source, offload, value_head)

    def _load(self, source: ModelSource, needs_head: bool = True) -> Any:
        self._refuse_split(source, source.spec.sequence_split_obstacle)
        # A narrow stored dtype also narrows some constant buffers, which only float32 compute would notice.
        is_exact = compute_dtype(self.trainers.everyone.device) == torch.float32
        return load_on_ranks(source, self.trainers.everyone, torch.float32 if is_exact else None, needs_head)

    def _shard(
        self, model: Any, source: ModelSource, offload: FrozenOffloadConfig, head: Head | None = None
    ) -> ShardedModel:
        trains = [parameter.requires_grad for parameter in model.parameters()]
        keeps = keeps_gathered(offload, self.trainers.shards.size, all(trains))
        head = head or LogProbHead(source.spec, self.temperature)
        sharded = ShardedModel(model, head, self.trainers, keeps, offload.param_offload)
        sharded.speed_up(self.compiles and sharded.device.type == "cuda", recompute=self.recomputes and any(trains))
        self._refuse_split(source, obstacle := sharded.packing_obstacle)
        if source.sees:
            ready_tower(model, obstacle)
        if obstacle and not self._has_warned:
            self._has_warned = True
            warn(f"{source.name} trains one sequence at a time, which is slow: {obstacle}")
        return sharded

    def _refuse_split(self, source: ModelSource, obstacle: str | None) -> None:
        if obstacle and self.trainers.sp_group.size > 1:
            raise UsageError(f"{SP_KEY}: the sequences of {source.name} cannot be split, since {obstacle}")
