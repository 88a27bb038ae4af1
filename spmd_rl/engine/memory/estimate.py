"""Estimates a run's memory per GPU in each phase, from its models' configs, with every sequence at its full length."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from transformers import AutoModel

from spmd_rl.balance import ceildiv
from spmd_rl.config.derived import batches_under_way, engine_sleeps, loads_reference, max_sequences, needs_reference
from spmd_rl.config.schema import Config, FrozenOffloadConfig, ModelConfig
from spmd_rl.engine.memory.footprint import SPARE_BYTES, Footprint
from spmd_rl.engine.memory.traffic import Passes, sync_traffic, update_traffic
from spmd_rl.engine.models import keeps_gathered, offloads_optimizer
from spmd_rl.models.experts import keep_own_experts
from spmd_rl.models.instantiate import skeleton, with_value_head
from spmd_rl.models.lora import add_adapters
from spmd_rl.models.source import ModelSource, ModelSources
from spmd_rl.parallel.dims import ParallelDims

_GIB = 1 << 30
_RUNTIME_BYTES = 3.5 * _GIB  # CUDA's contexts and kernels, and SGLang's graphs
# The allocator keeps unused blocks beside an update's tensors: this share of those, up to so many bytes.
_CACHED_SHARE = 0.35
_MOST_CACHED_BYTES = 9 * _GIB
_STATES_SHARE = 0.9 / 1.9  # of its cache, SGLang gives so much to recurrent states, however few sequences run
_STATES_PER_SEQUENCE = 5  # SGLang also keeps copies of a recurrent state for its prefix cache
_FEWEST_SEQUENCES = 8  # in the cache; with fewer, sampling would crawl


@dataclass(frozen=True)
class Estimate:
    """GiB on the fullest GPU. The first three count tensors."""

    sampling: float
    update: float
    weight_sync: float
    card: dict[str, float]  # by those names: the card's own peak, as nvidia-smi shows it
    fits: bool
    sequences_at_once: int  # in the engine's cache
    sequences_wanted: int
    micro_batch: int  # tokens on a GPU
    host: float  # GiB of a trainer's tensors in host memory


class _Placed:
    """A model on one trainer, in bytes: `resident` stays on the GPU, and `offloaded` comes only while it runs."""

    def __init__(self, model: Footprint, offload: FrozenOffloadConfig, shards: int, recomputes: bool) -> None:
        keeps = keeps_gathered(offload, shards, model.trained == model.parameters)
        self.model = replace(model, shards=shards, keeps_gathered=keeps)
        self.kept = model.kept(recomputes)
        self.offloaded = self.model.weights if offload.param_offload else 0
        self.resident = self.model.weights - self.offloaded + (0 if offloads_optimizer(offload) else self.model.moments)
        in_checkpoint = 4 * model.trained / shards + self.model.moments
        self.on_host = self.model.weights + self.model.moments - self.resident + in_checkpoint


class Memory:
    """The estimate is of a whole job, so it reads the whole config."""

    def __init__(self, config: Config, sources: ModelSources, gpu_gib: float) -> None:
        self.sources = sources
        self.gpu_gib = gpu_gib
        self._usable = gpu_gib * _GIB - _RUNTIME_BYTES - SPARE_BYTES  # by tensors
        self._size = gpu_gib * _GIB
        self._plain = Footprint.of(skeleton(sources.policy).requires_grad_(False))
        self._policy = add_adapters(skeleton(sources.policy), config.model)

        def on_trainer(model: Any, optimizer: str = "adamw") -> Footprint:
            return Footprint.of(keep_own_experts(model, 0, config.actor.expert_parallel_size), optimizer)

        # Each with the section of the config that may offload it.
        policy = add_adapters(skeleton(sources.policy), config.model)
        self._models = [("actor", on_trainer(policy, config.actor.optim.optimizer))]
        for frozen in filter(None, (sources.policy if loads_reference(config) else None, sources.teacher)):
            self._models.append(("ref", on_trainer(skeleton(frozen).requires_grad_(False))))
        if sources.critic:
            critic = with_value_head(skeleton(sources.critic))
            self._models.append(("critic", on_trainer(critic, config.critic.optim.optimizer)))
        self._reward_bytes = 0
        if path := config.reward.reward_model.model_path:
            settings = ModelConfig(path, config.model.trust_remote_code)
            judge = ModelSource(settings, "reward.reward_model.model_path", is_causal=False)
            self._reward_bytes = 2 * skeleton(judge, AutoModel).num_parameters()

    def estimate(self, config: Config, gpus: int) -> Estimate:
        """`config` may differ from the first one in all but its models, lengths and split of experts."""
        rollout = config.rollout
        dims = ParallelDims.of(rollout, config.actor, gpus)
        recomputes = config.model.enable_gradient_checkpointing
        models = [_Placed(m, getattr(config, role).fsdp_config, dims.shards, recomputes) for role, m in self._models]
        resident = sum(model.resident for model in models)
        beside_engine = self._reward_bytes + (0 if dims.only_sampling else resident)
        weights = self._plain.weights / dims.tp_size
        cache_shards = min(dims.tp_size, max(1, self.sources.policy.spec.kv_heads))
        sequence = self._plain.kv_cache * self.sources.max_length / cache_shards
        room = rollout.gpu_memory_utilization * (self._size - beside_engine) - weights
        state = _STATES_PER_SEQUENCE * self._plain.recurrent_state / dims.tp_size
        states = max(state, _STATES_SHARE * room) if state else 0
        groups = ceildiv(batches_under_way(rollout) * config.data.train_batch_size, dims.engines)
        wanted = min(groups * rollout.n, max_sequences(rollout, "sglang"))
        most = max_sequences(rollout, "sglang") if config.data.val_files else wanted  # validation may fill the cache
        in_cache = int(max(0, min((room - states) // max(1, sequence), states // state if state else most, most)))
        at_once = min(in_cache, wanted)
        sampling = beside_engine + weights + states + max(1, in_cache) * sequence
        sleeps = engine_sleeps(rollout)
        held = resident if dims.only_sampling else beside_engine if sleeps else sampling
        update, tokens = self._update(config, dims, models, held)
        in_transit = 2 * self._plain.gathered + (rollout.update_weights_bucket_megabytes << 20)
        sync = max(resident, beside_engine + weights if sleeps else sampling) + in_transit
        fits = at_once >= min(_FEWEST_SEQUENCES, wanted) and max(update, sync) <= self._usable
        cached = min(_CACHED_SHARE * (update - held), _MOST_CACHED_BYTES, max(0, self._usable - update))
        peaks = {"sampling": sampling, "update": update + cached, "weight_sync": sync}
        card = {phase: (peak + _RUNTIME_BYTES) / _GIB for phase, peak in peaks.items()}
        host = sum(model.on_host for model in models) / _GIB
        return Estimate(sampling / _GIB, update / _GIB, sync / _GIB, card, fits, at_once, wanted, tokens, host)

    def traffic(self, config: Config, gpus: int, micro_batch: int) -> tuple[Counter[str], float]:
        """The bytes that a trainer sends in a step for the policy and its reference, and the policy's FLOPs on it."""
        dims = ParallelDims.of(config.rollout, config.actor, gpus)
        tokens = self._step_tokens(config, dims)
        updates = config.data.train_batch_size // (config.actor.ppo_mini_batch_size or config.data.train_batch_size)
        keeps = keeps_gathered(config.actor.fsdp_config, dims.shards, not config.model.lora_rank)
        passes = Passes(ceildiv(tokens, micro_batch), tokens, keeps, config.model.enable_gradient_checkpointing)
        frozen = skeleton(self.sources.policy).requires_grad_(False)
        per_update = [update_traffic(self._policy, dims, passes)] * config.actor.ppo_epochs
        per_update += [update_traffic(frozen, dims, replace(passes, keeps_gathered=False))] * needs_reference(config)
        spec = self.sources.policy.spec
        active = sum(each.numel() * spec.active_share(name) for name, each in frozen.named_parameters())
        sent = sum(per_update * updates, sync_traffic(self._plain.parameters, dims))
        return sent, 6 * active * tokens * updates * config.actor.ppo_epochs

    def _update(self, config: Config, dims: ParallelDims, models: list[_Placed], held: float) -> tuple[float, int]:
        """The peak on a trainer that holds so many bytes already, and the tokens of its micro-batches."""
        fitting = min(m.model.token_budget(self._size - _RUNTIME_BYTES - held - m.offloaded, m.kept) for m in models)
        budget = config.actor.ppo_max_token_len_per_gpu or max(fitting, ceildiv(self.sources.max_length, dims.sp_size))
        in_step = self._step_tokens(config, dims)
        tokens = min(budget, in_step)
        return held + max(m.offloaded + m.model.peak(tokens, m.kept, in_step > budget) for m in models), tokens

    def _step_tokens(self, config: Config, dims: ParallelDims) -> int:
        """The tokens that one trainer computes for an optimizer step."""
        data = config.data
        group = config.rollout.n * self.sources.max_length
        if config.actor.share_prefix:
            group = min(group, data.max_prompt_length + config.rollout.n * data.max_response_length)
        groups = ceildiv(config.actor.ppo_mini_batch_size or data.train_batch_size, dims.dp_size)
        return ceildiv(groups * group, dims.sp_size)
