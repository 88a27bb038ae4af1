"""Estimates a run's memory per GPU in each phase, from its models' configs, with every sequence at its full length."""

from dataclasses import dataclass
from typing import Any

from transformers import AutoModel

from spmd_rl.balance import ceildiv
from spmd_rl.config.derived import engine_sleeps, loads_reference
from spmd_rl.config.schema import Config, FrozenOffloadConfig, ModelConfig
from spmd_rl.engine.memory.budget import tokens_within
from spmd_rl.engine.memory.footprint import Footprint
from spmd_rl.engine.models import Sources, keeps_gathered, offloads_optimizer
from spmd_rl.jobs.inputs import check_budget, groups_under_way, total_limit
from spmd_rl.models.instantiate import skeleton, with_value_head
from spmd_rl.models.lora import add_adapters
from spmd_rl.models.source import ModelSource
from spmd_rl.parallel.dims import ParallelDims
from spmd_rl.rollout.backends.choice import max_sequences

_GIB = 1 << 30
_USABLE_SHARE = 0.9  # the rest goes to CUDA itself, to graphs, and to the allocator's gaps
_FEWEST_SEQUENCES = 8  # in the cache; with fewer, sampling would crawl


@dataclass(frozen=True)
class Estimate:
    """GiB on the fullest GPU."""

    sampling: float
    update: float
    weight_sync: float
    fits: bool
    sequences_at_once: int  # in the engine's cache
    sequences_wanted: int
    micro_batch: int  # tokens on a GPU


@dataclass(frozen=True)
class _Placed:
    """A model on one trainer. Sizes are in bytes."""

    model: Footprint
    settings: FrozenOffloadConfig
    shards: int
    recomputes: bool

    @property
    def resident(self) -> float:
        moments = 0 if offloads_optimizer(self.settings) else self.model.moments
        return (self.model.weights + moments) / self.shards - self._offloaded

    def added(self, tokens: int, accumulates: bool) -> float:
        """At most, while it runs."""
        model, gradients = self.model, self.model.gradients(self.shards)
        cast, activations = model.cast_weights(self._keeps), model.activations(tokens, self.recomputes)
        if accumulates:
            return self._offloaded + cast + gradients + max(activations, model.reduction)
        # Gradients appear only as activations and cast weights go, and a reduction's result is the gradient itself.
        reducing = 6 * min(model.gathered, model.trained)
        return self._offloaded + max(cast + activations, gradients + reducing)

    def token_budget(self, free: float) -> int:
        kept = self.model.kept(self.recomputes)
        return tokens_within(free - self._offloaded, kept, self.model, self.shards, self._keeps)

    @property
    def _offloaded(self) -> float:
        return self.model.weights / self.shards * self.settings.param_offload

    @property
    def _keeps(self) -> bool:
        return keeps_gathered(self.settings, self.shards, self.model.trained == self.model.parameters)


class Memory:
    def __init__(self, config: Config, gpu_gib: float) -> None:
        self._size, self.usable_gib = gpu_gib * _GIB, gpu_gib * _USABLE_SHARE
        source = ModelSource(config.model)
        self.longest = total_limit(config, source, config.data.max_response_length)
        check_budget(config, self.longest)
        sources = Sources.of(config, source, self.longest)
        self.shapes = [each.text_config for each in sources.each()]
        self._plain = Footprint.of(_structure(source).requires_grad_(False))
        # Each with the section of the config that may offload it.
        self._models = [("actor", Footprint.of(add_adapters(_structure(source), config.model)))]
        if loads_reference(config):
            self._models.append(("ref", self._plain))
        if sources.teacher:
            self._models.append(("ref", Footprint.of(_structure(sources.teacher).requires_grad_(False))))
        if sources.critic:
            self._models.append(("critic", Footprint.of(with_value_head(_structure(sources.critic)))))
        self._reward_bytes = 0
        if path := config.reward.reward_model.model_path:
            settings = ModelConfig(path, source.trust_remote_code)
            judge = ModelSource(settings, "reward.reward_model.model_path", is_causal=False)
            self._reward_bytes = 2 * skeleton(judge.config, judge.trust_remote_code, AutoModel).num_parameters()

    def estimate(self, config: Config, gpus: int) -> Estimate:
        """`config` may differ from the first one in all but its models and lengths."""
        layout, rollout, policy = ParallelDims.of(config, gpus), config.rollout, self._plain
        recomputes = config.model.enable_gradient_checkpointing
        models = [_Placed(m, getattr(config, role).fsdp_config, layout.shards, recomputes) for role, m in self._models]
        resident = sum(model.resident for model in models)
        beside_engine = self._reward_bytes + (0 if layout.only_sampling else resident)
        weights = policy.weights / layout.tp_size
        sequence = policy.kv_cache * self.longest / min(layout.tp_size, policy.kv_heads)
        room = rollout.gpu_memory_utilization * (self._size - beside_engine) - weights
        wanted = _wanted_at_once(config, layout)
        at_once = max(0, min(int(room // max(1, sequence)), wanted))
        sampling = beside_engine + weights + max(1, at_once) * sequence
        sleeps = engine_sleeps(rollout)
        held = resident if layout.only_sampling else beside_engine if sleeps else sampling
        update, tokens = self._update(config, layout, models, held)
        in_transit = 2 * policy.gathered + (rollout.update_weights_bucket_megabytes << 20)
        sync = max(resident, beside_engine + weights if sleeps else sampling) + in_transit
        fits = at_once >= min(_FEWEST_SEQUENCES, wanted) and max(update, sync) <= self.usable_gib * _GIB
        return Estimate(sampling / _GIB, update / _GIB, sync / _GIB, fits, at_once, wanted, tokens)

    def _update(self, config: Config, layout: ParallelDims, models: list[_Placed], held: float) -> tuple[float, int]:
        """The peak on a trainer that holds so many bytes already, and the tokens of its micro-batches."""
        fitting = min(model.token_budget(self.usable_gib * _GIB - held) for model in models)
        budget = config.actor.ppo_max_token_len_per_gpu or max(fitting, ceildiv(self.longest, layout.sp_size))
        in_step = self._step_tokens(config, layout)
        tokens = min(budget, in_step)
        return held + max(model.added(tokens, accumulates=in_step > budget) for model in models), tokens

    def _step_tokens(self, config: Config, layout: ParallelDims) -> int:
        """That one trainer computes for an optimizer step."""
        data, n = config.data, config.rollout.n
        group = n * self.longest
        if config.actor.share_prefix:
            group = min(group, data.max_prompt_length + n * data.max_response_length)
        groups = ceildiv(config.actor.ppo_mini_batch_size or data.train_batch_size, layout.dp_size)
        return ceildiv(groups * group, layout.sp_size)


def _wanted_at_once(config: Config, layout: ParallelDims) -> int:
    share = ceildiv(groups_under_way(config), layout.engines) * config.rollout.n
    return min(share, max_sequences(config.rollout, "sglang"))


def _structure(source: ModelSource) -> Any:
    return skeleton(source.config, source.trust_remote_code)
