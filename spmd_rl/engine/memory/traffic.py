"""The bytes that a trainer sends in a step, by kind of collective. benchmarks/traffic.py counts them on real ranks."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from spmd_rl.models.experts import experts_by_layer
from spmd_rl.models.spec import ModelSpec
from spmd_rl.parallel.dims import ParallelDims


@dataclass(frozen=True)
class Passes:
    """What one trainer runs through a model for an optimizer step."""

    micro_batches: int
    tokens: int  # in all of them, on this rank
    keeps_gathered: bool
    recomputes: bool
    width: int = 2  # the bytes of a number in the compute dtype


def update_traffic(model: Any, dims: ParallelDims, passes: Passes) -> Counter[str]:
    """`model` is a skeleton with all its experts. One without a trained weight only runs forward."""
    in_layers = {each for layer in ModelSpec.of(model.config).layers(model) for each in layer.parameters()}
    in_experts = {each for _, experts in experts_by_layer(model).values() for each in experts.parameters()}
    trains = any(each.requires_grad for each in model.parameters())
    times = 1 if passes.keeps_gathered else passes.micro_batches
    sent = _activation_traffic(model, dims, passes, trains)
    for parameter in model.parameters():
        parts = dims.ep_size if parameter in in_experts else 1
        moved = parameter.numel() // parts * _leaving(dims.shards // parts)
        is_gathered_again = trains and parameter in in_layers and not passes.keeps_gathered
        sent["all-gather"] += round(times * (1 + is_gathered_again) * passes.width * moved)
        if parameter.requires_grad:
            sent["reduce-scatter"] += round(times * 4 * moved)
            sent["all-reduce"] += round(
                2 * 4 * parameter.numel() / dims.shards * _leaving(dims.trainers // dims.shards)
            )
    return +sent


def sync_traffic(parameters: int, dims: ParallelDims, width: int = 2) -> Counter[str]:
    return +Counter({"all-gather": round(width * parameters * _leaving(dims.shards))})


def _activation_traffic(model: Any, dims: ParallelDims, passes: Passes, trains: bool) -> Counter[str]:
    """Sequence and expert parallelism. Each exchange of the forward has one in the backward."""
    spec = ModelSpec.of(model.config)
    kv_heads = math.lcm(spec.kv_heads, dims.sp_size)
    attention = spec.config.num_hidden_layers * 2 * (spec.heads + kv_heads) * spec.head_size * _leaving(dims.sp_size)
    experts = len(experts_by_layer(model)) * 2 * spec.active_experts * spec.hidden_size * _leaving(dims.ep_size)
    last_states = spec.hidden_size * (dims.sp_size - 1)
    numbers = (1 + trains) * (attention + experts + last_states) + trains * passes.recomputes * (attention + experts)
    return Counter({"all-to-all": round(passes.tokens * passes.width * numbers)})


def _leaving(ranks: int) -> float:
    return 1 - 1 / ranks
