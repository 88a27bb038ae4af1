"""The optimizer on each rank's own shards, with gradient clipping and the learning-rate schedule."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from spmd_rl.config.schema import OptimConfig
from spmd_rl.engine.rules import Rule, Shard, Step
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.runtime.host_memory import zeros_on_host


def learning_rate(config: OptimConfig, step: int, total_steps: int) -> float:
    """The rate at a step, counted from 1. It depends on nothing else, so a resumed run needs no schedule state."""
    warmup = config.lr_warmup_steps or int(config.lr_warmup_steps_ratio * total_steps)
    if step <= warmup:
        return config.lr * step / warmup
    done = (step - 1 - warmup) / max(1, total_steps - warmup)
    left = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return config.lr * (1 - (1 - config.min_lr_ratio) * (1 - left[config.lr_scheduler_type]))


class Optimizer:
    """Holds the moments by parameter name, and allocates them now, so that the engine is sized around them."""

    def __init__(
        self,
        parameters: Mapping[str, DTensor],
        rules: Mapping[str, Rule],
        config: OptimConfig,
        ranks: Ranks,
        is_offloaded: bool,
    ) -> None:
        """`ranks` hold one copy of the weights. Offloaded moments visit the device a piece at a time."""
        self._parameters = parameters
        self._rules = rules
        self._config = config
        self._ranks = ranks
        self._is_offloaded = is_offloaded
        self.moments: dict[str, dict[str, Any]] = {}
        for name, parameter in parameters.items():
            for kind, (shape, dtype) in rules[name].moments(parameter.shape).items():
                zeros = _zeros_beside(parameter, shape, dtype)
                self.moments.setdefault(kind, {})[name] = zeros_on_host(zeros) if is_offloaded else zeros
        self.updates = 0

    @torch.no_grad()
    def step(self, lr: float, max_norm: float) -> float:
        """Returns the gradient's norm before clipping. If that is not finite, no rank steps."""
        shards = {name: self._shard(name, p) for name, p in self._parameters.items() if p.grad is not None}
        grads = [shard.grad for shard in shards.values() if shard.grad.numel()]
        squares = torch.stack(torch._foreach_norm(grads)).double().square().sum() if grads else 0
        norm = math.sqrt(sum(self._ranks.gather(float(squares))))
        if math.isfinite(norm):
            if grads and (scale := max_norm / (norm + 1e-6)) < 1:
                torch._foreach_mul_(grads, scale)
            self._apply(shards, Step(self._config, lr, self.updates, self._ranks, self._is_offloaded))
            self.updates += 1
        for parameter in self._parameters.values():
            parameter.grad = None
        return norm

    def _shard(self, name: str, parameter: Any) -> Shard:
        moments = [self.moments[kind][name].to_local() for kind in self._rules[name].moments(parameter.shape)]
        return Shard(parameter.shape, parameter.to_local(), parameter.grad.to_local(), moments)

    def _apply(self, shards: dict[str, Shard], step: Step) -> None:
        for rule in dict.fromkeys(self._rules.values()):
            rule.apply([shard for name, shard in shards.items() if self._rules[name] is rule], step)
        if self._is_offloaded and self._ranks.device.type == "cuda":
            torch.cuda.synchronize()  # a checkpoint may read the host's copy next


def _zeros_beside(parameter: DTensor, shape: torch.Size, dtype: torch.dtype) -> DTensor:
    """Zeros with as many rows as the parameter, and sharded as it is. The weights themselves may be offloaded."""
    mesh = parameter.device_mesh
    local = torch.zeros(len(parameter._local_tensor), *shape[1:], dtype=dtype, device=mesh.device_type)
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(local, mesh, parameter.placements, shape=shape, stride=stride)
