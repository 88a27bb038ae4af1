"""Estimates a run's memory per GPU in each phase, and says what to change if it will not fit."""

import copy
import json
from dataclasses import dataclass
from functools import reduce
from typing import Any

from transformers import AutoModel

from spmd_rl.balance import ceildiv
from spmd_rl.config.derived import engine_sleeps, loads_reference
from spmd_rl.config.layout import ENGINE_KEY, SEQUENCE_KEY, Layout
from spmd_rl.config.schema import Config, ModelConfig, RolloutConfig, leaves
from spmd_rl.engine.footprint import Footprint
from spmd_rl.engine.models import Sources, keeps_gathered, offloads_optimizer
from spmd_rl.jobs.inputs import check_budget, groups_under_way, total_limit
from spmd_rl.pretrained.instantiate import skeleton, with_value_head
from spmd_rl.pretrained.lora import add_adapters
from spmd_rl.pretrained.source import ModelSource
from spmd_rl.rollout.engines import max_sequences

_GIB = 1 << 30
_USABLE_SHARE = 0.9  # the rest goes to CUDA itself, to graphs, and to the allocator's gaps
_MOST_GPUS = 1024
_FEWEST_SEQUENCES = 8  # in the cache; with fewer, sampling would crawl
# In the order of their cost in time, each with its values from mild to strong. None changes the result.
_REMEDIES: dict[str, tuple[Any, ...]] = {
    "actor.ppo_max_token_len_per_gpu": (None,),
    "rollout.gpu_memory_utilization": (RolloutConfig().gpu_memory_utilization,),
    "rollout.free_cache_engine": (True,),
    "actor.fsdp_config.fsdp_size": (-1,),
    ENGINE_KEY: (2, 4, 8),
    "model.enable_gradient_checkpointing": (True,),
    SEQUENCE_KEY: (2, 4, 8),
    **{f"{role}.fsdp_config.param_offload": (True,) for role in ("ref", "critic", "actor")},
    **{f"{role}.fsdp_config.optimizer_offload": (True,) for role in ("critic", "actor")},
    "rollout.ranks": (0,),
}


@dataclass(frozen=True)
class Estimate:
    """GiB on the fullest GPU. In `sampling` the engine has the cache for one sequence."""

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
        check_budget(config, self._longest)
        sources = Sources.of(config, source, self._longest)
        self._shapes = [each.text_config for each in sources.each()]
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
        layout, rollout, policy = Layout.of(config, gpus), config.rollout, self._plain
        resident, update = self._training(config, layout)
        beside_engine = self._reward_bytes + (0 if layout.only_sampling else resident)
        weights = policy.weights / layout.engine_size
        sequence = policy.kv_cache * self._longest / min(layout.engine_size, policy.kv_heads)
        room = rollout.gpu_memory_utilization * (self._size - beside_engine) - weights
        wanted = _wanted_at_once(config, layout)
        at_once = max(0, min(int(room // max(1, sequence)), wanted))
        kept_cache = 0 if engine_sleeps(rollout) else max(1, at_once) * sequence
        if not layout.only_sampling:
            update += self._reward_bytes + (0 if engine_sleeps(rollout) else weights + kept_cache)
        in_transit = 2 * policy.gathered + (rollout.update_weights_bucket_megabytes << 20)
        sync = max(resident, beside_engine + weights + kept_cache) + in_transit
        fits = at_once >= min(_FEWEST_SEQUENCES, wanted) and max(update, sync) <= _USABLE_SHARE * self._size
        return Estimate((beside_engine + weights + sequence) / _GIB, update / _GIB, sync / _GIB, fits, at_once)

    def describe(self, gpus: int) -> str:
        config, layout = self._config, Layout.of(self._config, gpus)
        layout.check_ranks()
        layout.check_models(*self._shapes)
        estimate, usable = self.estimate(config, gpus), _USABLE_SHARE * self._size / _GIB
        lines = [
            f"estimated memory on each of {gpus} GPU(s), of which {usable:.0f} GiB are usable{layout.describe()}:",
            f"  sampling     {estimate.sampling:6.1f} GiB or more; the cache grows to {estimate.sequences_at_once} "
            f"sequences of {self._longest} tokens, of the {_wanted_at_once(config, layout)} that an engine gets",
            f"  update       {estimate.update:6.1f} GiB with micro-batches of {self._tokens(config)} tokens a GPU"
            + ("" if config.actor.ppo_max_token_len_per_gpu else "; they grow to what fits"),
            f"  weight sync  {estimate.weight_sync:6.1f} GiB",
        ]
        return "\n".join([*lines, "It should fit." if estimate.fits else f"It will not fit. {self._advice(gpus)}"])

    def _training(self, config: Config, layout: Layout) -> tuple[float, float]:
        """The bytes that a trainer holds between updates, and at most during one."""
        resident, added = 0.0, []
        for section, model in self._models:
            settings, weights = getattr(config, section).fsdp_config, model.weights / layout.shards
            resident += 0 if settings.param_offload else weights
            resident += 0 if offloads_optimizer(settings) else model.moments / layout.shards
            keeps = keeps_gathered(settings, layout.shards, model.trained == model.parameters)
            activations = model.activations(self._tokens(config), config.model.enable_gradient_checkpointing)
            passing = max(activations, model.reduction)  # the one comes after the other is gone
            added.append(weights * settings.param_offload + model.in_update(layout.shards, keeps) + passing)
        return resident, resident + max(added)

    def _tokens(self, config: Config) -> int:
        actor = config.actor
        return actor.ppo_max_token_len_per_gpu or ceildiv(self._longest, actor.ulysses_sequence_parallel_size)

    def _advice(self, gpus: int) -> str:
        counts = [gpus << doubling for doubling in range(11) if gpus << doubling <= max(gpus, _MOST_GPUS)]
        for count in counts:
            if (changes := self._fewest_changes(count)) is not None:
                shown = " ".join(f"{name}={json.dumps(value)}" for name, value in changes.items())
                ways = [f"use {count} GPUs"] * (count > gpus) + [f"set {shown}"] * bool(changes)
                return f"It should if you {' and '.join(ways)}. model.lora_rank and shorter sequences also save memory."
        return "Nor on more GPUs of this size. Try model.lora_rank, or shorter sequences; only SGLang can be sharded."

    def _fewest_changes(self, gpus: int) -> dict[str, Any] | None:
        """Applies every remedy in full, then takes back as much as it can of each, the costliest first."""
        given = {name: value for name, _, value in leaves(self._config)}

        def is_possible(changes: dict[str, Any]) -> bool:
            layout = Layout.of(_changed(self._config, changes), gpus)
            if layout.engine_size > 1 and self._config.rollout.name == "hf":
                return False
            return not (any(layout.rank_problems()) or any(layout.model_problems(*self._shapes)))

        def fits(changes: dict[str, Any]) -> bool:
            return is_possible(changes) and self.estimate(_changed(self._config, changes), gpus).fits

        needed: dict[str, Any] = {}
        for name, values in reversed(_REMEDIES.items()):
            needed[name] = next((v for v in reversed(values) if is_possible(needed | {name: v})), given[name])
        if not fits(needed):
            return None
        for name, values in reversed(_REMEDIES.items()):
            needed[name] = next(value for value in (given[name], *values) if fits(needed | {name: value}))
        return {name: value for name, value in reversed(needed.items()) if value != given[name]}


def _wanted_at_once(config: Config, layout: Layout) -> int:
    share = ceildiv(groups_under_way(config), layout.engines) * config.rollout.n
    return min(share, max_sequences(config.rollout, "sglang"))


def _structure(source: ModelSource) -> Any:
    return skeleton(source.config, source.trust_remote_code)


def _changed(config: Config, changes: dict[str, Any]) -> Config:
    config = copy.deepcopy(config)
    for name, value in changes.items():
        *sections, last = name.split(".")
        setattr(reduce(getattr, sections, config), last, value)
    return config
