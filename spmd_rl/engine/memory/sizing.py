"""Says whether a run fits its GPUs, and what to change if it will not."""

import copy
import json
from typing import Any

from spmd_rl.config.schema import Config, RolloutConfig, leaves, set_key
from spmd_rl.engine.memory.estimate import Memory
from spmd_rl.engine.memory.footprint import SPARE_BYTES
from spmd_rl.parallel.dims import SP_KEY, TP_KEY, ParallelDims

_MOST_GPUS = 1024
# What the estimate of communication assumes: H100s at 40% MFU, with NVLink in a node and 400 Gb/s a GPU between nodes.
_GPUS_PER_NODE = 8
_BYTES_PER_SECOND = {"in a node": 300e9, "between nodes": 40e9}
_FLOPS_PER_SECOND = 400e12
# In the order of their cost in time, each with its values from mild to strong. None changes the result.
_REMEDIES: dict[str, tuple[Any, ...]] = {
    "actor.ppo_max_token_len_per_gpu": (None,),
    "actor.fsdp_config.keep_gathered": (False,),
    "rollout.gpu_memory_utilization": (RolloutConfig().gpu_memory_utilization,),
    "rollout.free_cache_engine": (True,),
    "actor.fsdp_config.fsdp_size": (-1,),
    TP_KEY: (2, 4, 8),
    "model.enable_gradient_checkpointing": (True,),
    SP_KEY: (2, 4, 8),
    **{f"{role}.fsdp_config.param_offload": (True,) for role in ("ref", "critic", "actor")},
    **{f"{role}.fsdp_config.optimizer_offload": (True,) for role in ("critic", "actor")},
    "rollout.ranks": (0,),
}


class Sizing:
    def __init__(self, config: Config, memory: Memory) -> None:
        self._config = config
        self._memory = memory
        self._specs = [source.spec for source in memory.sources.each()]

    def describe(self, gpus: int) -> str:
        config = self._config
        dims = ParallelDims.of(config.rollout, config.actor, gpus)
        dims.check_ranks()
        dims.check_models(*self._specs)
        estimate = self._memory.estimate(config, gpus)
        card = estimate.card
        on_node = min(dims.trainers, _GPUS_PER_NODE)
        usable = self._memory.gpu_gib - SPARE_BYTES / 2**30
        lines = [
            f"estimated memory on each of {gpus} GPU(s), of which {usable:.0f} GiB are usable{dims.describe()}:",
            f"  sampling     {card['sampling']:6.1f} GiB with a cache for {estimate.sequences_at_once} sequences "
            f"of {self._memory.sources.max_length} tokens, of the {estimate.sequences_wanted} that an engine gets",
            f"  update       {card['update']:6.1f} GiB with micro-batches of {estimate.micro_batch} tokens a GPU"
            + ("" if config.actor.ppo_max_token_len_per_gpu else "; their size follows the free memory"),
            f"  weight sync  {card['weight_sync']:6.1f} GiB",
            f"host memory: {estimate.host * on_node:.1f} GiB on a node of "
            f"{on_node} trainer(s), for checkpoints and offloaded tensors",
        ]
        lines += self._communication(dims, estimate.micro_batch) if dims.trainers > 1 else []
        return "\n".join([*lines, "It should fit." if estimate.fits else f"It will not fit. {self._advice(gpus)}"])

    def _communication(self, dims: ParallelDims, micro_batch: int) -> list[str]:
        sent, flops = self._memory.traffic(self._config, dims.ranks, micro_batch)
        reach = {"all-reduce": dims.trainers, "all-to-all": max(dims.sp_size, dims.ep_size)}
        links = {
            kind: "between nodes" if reach.get(kind, dims.shards) > _GPUS_PER_NODE else "in a node" for kind in sent
        }
        seconds = sum(count / _BYTES_PER_SECOND[links[kind]] for kind, count in sent.items())
        share = seconds / (seconds + flops / _FLOPS_PER_SECOND)
        return [
            f"communication: {seconds:.1f} s a step, or {share:.0%} of the update and sync if none of it overlaps",
            *(
                f"  {kind:15}{count / 1e9:8.1f} GB from each GPU, at {_BYTES_PER_SECOND[links[kind]] / 1e9:.0f} GB/s"
                for kind, count in sent.items()
            ),
        ]

    def _advice(self, gpus: int) -> str:
        counts = [gpus << doubling for doubling in range(11) if gpus << doubling <= max(gpus, _MOST_GPUS)]
        for count in counts:
            if (changes := self._fewest_changes(count)) is not None:
                shown = " ".join(f"{name}={json.dumps(value)}" for name, value in changes.items())
                ways = ([f"use {count} GPUs"] if count > gpus else []) + ([f"set {shown}"] if shown else [])
                return f"It should if you {' and '.join(ways)}. model.lora_rank and shorter sequences also save memory."
        return "Nor on more GPUs of this size. Try model.lora_rank, or shorter sequences; only SGLang can be sharded."

    def _fewest_changes(self, gpus: int) -> dict[str, Any] | None:
        """Applies every remedy in full, then takes back as much as it can of each, the costliest first."""
        given = {name: value for name, _, value in leaves(self._config)}

        def is_possible(changes: dict[str, Any]) -> bool:
            config = _changed(self._config, changes)
            dims = ParallelDims.of(config.rollout, config.actor, gpus)
            if dims.tp_size > 1 and self._config.rollout.name == "hf":
                return False
            return not (any(dims.rank_problems()) or any(dims.model_problems(*self._specs)))

        def fits(changes: dict[str, Any]) -> bool:
            return is_possible(changes) and self._memory.estimate(_changed(self._config, changes), gpus).fits

        needed: dict[str, Any] = {}
        for name, values in reversed(_REMEDIES.items()):
            needed[name] = next((v for v in reversed(values) if is_possible(needed | {name: v})), given[name])
        if not fits(needed):
            return None
        for name, values in reversed(_REMEDIES.items()):
            needed[name] = next(value for value in (given[name], *values) if fits(needed | {name: value}))
        return {name: value for name, value in reversed(needed.items()) if value != given[name]}


def _changed(config: Config, changes: dict[str, Any]) -> Config:
    config = copy.deepcopy(config)
    for name, value in changes.items():
        set_key(config, name, value)
    return config
