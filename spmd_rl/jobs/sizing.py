"""Estimates a run's memory per GPU in each phase, and says what to change if it will not fit."""

import copy
from dataclasses import dataclass
from functools import reduce
from typing import Any

from transformers import AutoModel

from spmd_rl.balance import ceildiv
from spmd_rl.config.schema import Config, ModelConfig
from spmd_rl.engine.footprint import Footprint
from spmd_rl.engine.models import Sources
from spmd_rl.jobs.inputs import groups_under_way, total_limit
from spmd_rl.pretrained.instantiate import skeleton, with_value_head
from spmd_rl.pretrained.lora import add_adapters
from spmd_rl.pretrained.source import ModelSource
from spmd_rl.rollout.engines import max_sequences

_GIB = 1 << 30
_USABLE_SHARE = 0.9  # the rest goes to CUDA itself, to graphs, and to the allocator's gaps
_MOST_GPUS = 1024
_FEWEST_SEQUENCES = 8  # in the cache; with fewer, sampling would crawl
# In the order of their cost in time. None changes the result.
_REMEDIES: dict[str, Any] = {
    "actor.ppo_max_token_len_per_gpu": None,
    "rollout.free_cache_engine": True,
    "model.enable_gradient_checkpointing": True,
    "actor.fsdp_config.optimizer_offload": True,
}


@dataclass(frozen=True)
class Estimate:
    """GiB on each GPU. The engine has the cache for one sequence."""

    sampling: float
    update: float
    weight_sync: float
    fits: bool
    sequences_at_once: int  # of the full length


class Sizing:
    def __init__(self, config: Config, gpu_gib: float) -> None:
        self._config, self._size = config, gpu_gib * _GIB
        source = ModelSource(config.model)
        self._longest = total_limit(config, source, config.data.max_response_length)
        sources = Sources.of(config, source, self._longest)
        self._plain = Footprint.of(_structure(source).requires_grad_(False))
        self._models = [Footprint.of(add_adapters(_structure(source), config.model))]
        if (config.actor.use_kl_loss or config.algorithm.use_kl_in_reward) and not config.model.lora_rank:
            self._models.append(self._plain)
        if sources.teacher:
            self._models.append(Footprint.of(_structure(sources.teacher).requires_grad_(False)))
        if sources.critic:
            self._models.append(Footprint.of(with_value_head(_structure(sources.critic))))
        self._reward_bytes = 0
        if path := config.reward.reward_model.model_path:
            settings = ModelConfig(path, source.trust_remote_code)
            judge = ModelSource(settings, "reward.reward_model.model_path", is_causal=False)
            self._reward_bytes = 2 * skeleton(judge.config, judge.trust_remote_code, AutoModel).num_parameters()

    def estimate(self, config: Config, gpus: int) -> Estimate:
        rollout, policy, offloads = config.rollout, self._plain, config.actor.fsdp_config.optimizer_offload
        tokens = config.actor.ppo_max_token_len_per_gpu or self._longest
        recomputes = config.model.enable_gradient_checkpointing
        resident = self._reward_bytes + sum(model.resident(gpus, offloads) for model in self._models)
        engine, sequence = 2 * policy.parameters, policy.kv_cache * self._longest
        engine_room = rollout.gpu_memory_utilization * (self._size - resident)
        update = resident + max(model.update(gpus, tokens, offloads, recomputes) for model in self._models)
        at_once = min(int((engine_room - engine) // max(1, sequence)), self._wanted_at_once(gpus))
        update += 0 if rollout.free_cache_engine else engine + max(1, at_once) * sequence
        sampling = resident + engine + sequence
        sync = resident + engine + 2 * policy.gathered + (rollout.update_weights_bucket_megabytes << 20)
        has_cache = at_once >= min(_FEWEST_SEQUENCES, self._wanted_at_once(gpus))
        fits = has_cache and max(update, sync) <= _USABLE_SHARE * self._size
        return Estimate(sampling / _GIB, update / _GIB, sync / _GIB, fits, max(0, at_once))

    def describe(self, gpus: int) -> str:
        config, estimate = self._config, self.estimate(self._config, gpus)
        budget, usable = config.actor.ppo_max_token_len_per_gpu, _USABLE_SHARE * self._size / _GIB
        lines = [
            f"estimated memory on each of {gpus} GPU(s), of which {usable:.0f} GiB are usable:",
            f"  sampling     {estimate.sampling:6.1f} GiB or more; the cache grows to {estimate.sequences_at_once} "
            f"sequences of {self._longest} tokens, of the {self._wanted_at_once(gpus)} that a rank has",
            f"  update       {estimate.update:6.1f} GiB with micro-batches of {budget or self._longest} tokens"
            + ("" if budget else "; they grow to what fits"),
            f"  weight sync  {estimate.weight_sync:6.1f} GiB",
        ]
        return "\n".join([*lines, "It should fit." if estimate.fits else f"It will not fit. {self._advice(gpus)}"])

    def _wanted_at_once(self, gpus: int) -> int:
        rollout = self._config.rollout
        return min(ceildiv(groups_under_way(self._config), gpus) * rollout.n, max_sequences(rollout, "sglang"))

    def _advice(self, gpus: int) -> str:
        counts = [gpus << doubling for doubling in range(11) if gpus << doubling <= max(gpus, _MOST_GPUS)]
        for count in counts:
            if (changes := self._fewest_changes(count)) is not None:
                shown = " ".join(f"{name}={'null' if value is None else 'true'}" for name, value in changes.items())
                ways = [f"use {count} GPUs"] * (count > gpus) + [f"set {shown}"] * bool(changes)
                return f"It should if you {' and '.join(ways)}. model.lora_rank and shorter sequences also save memory."
        return "Nor on more GPUs: each must hold the engine's whole model and cache, and train a whole sequence."

    def _fewest_changes(self, gpus: int) -> dict[str, Any] | None:
        def fits(changes: dict[str, Any]) -> bool:
            return self.estimate(_changed(self._config, changes), gpus).fits

        if not fits(needed := _REMEDIES):
            return None
        for spared in reversed(_REMEDIES):
            fewer = {name: value for name, value in needed.items() if name != spared}
            needed = fewer if fits(fewer) else needed
        return needed


def _structure(source: ModelSource) -> Any:
    return skeleton(source.config, source.trust_remote_code)


def _changed(config: Config, changes: dict[str, Any]) -> Config:
    config = copy.deepcopy(config)
    for name, value in changes.items():
        *sections, last = name.split(".")
        setattr(reduce(getattr, sections, config), last, value)
    return config
