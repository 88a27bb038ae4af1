"""AdamW on each rank's own shards, with gradient clipping and the learning-rate schedule."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim.adamw import adamw

from spmd_rl.config.schema import OptimConfig
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.runtime.host_memory import zeros_on_host

Tensors = list[torch.Tensor]
_STREAMED_ELEMENTS = 1 << 26
_fused_adamw: Any = partial(adamw, fused=True, amsgrad=False, maximize=False)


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
        self, parameters: Mapping[str, DTensor], config: OptimConfig, ranks: Ranks, is_offloaded: bool
    ) -> None:
        """`ranks` hold one copy of the weights. Offloaded moments visit the device a piece at a time."""
        self._parameters = parameters
        self._config = config
        self._ranks = ranks
        self._is_offloaded = is_offloaded
        zeros = zeros_on_host if is_offloaded else torch.zeros_like
        self.moments: dict[str, dict[str, Any]] = {
            kind: {name: zeros(parameter) for name, parameter in parameters.items()}
            for kind in ("exp_avg", "exp_avg_sq")
        }
        self.updates = 0

    @torch.no_grad()
    def step(self, lr: float, max_norm: float) -> float:
        """Returns the gradient's norm before clipping. If that is not finite, no rank steps."""
        grads = {
            name: grad
            for name, parameter in self._parameters.items()
            if isinstance(parameter.grad, DTensor) and (grad := parameter.grad.to_local()).numel()
        }
        squares = torch.stack(torch._foreach_norm(list(grads.values()))).double().square().sum() if grads else 0
        norm = math.sqrt(sum(self._ranks.gather(float(squares))))
        if math.isfinite(norm):
            if grads:
                self._apply(grads, lr, min(1.0, max_norm / (norm + 1e-6)))
            self.updates += 1
        for parameter in self._parameters.values():
            parameter.grad = None
        return norm

    def _apply(self, grads: dict[str, torch.Tensor], lr: float, scale: float) -> None:
        if scale < 1:
            torch._foreach_mul_(list(grads.values()), scale)
        weights = [self._parameters[name].to_local() for name in grads]
        first, second = ([moments[name].to_local() for name in grads] for moments in self.moments.values())
        if not self._is_offloaded:
            self._adamw(weights, list(grads.values()), first, second, lr)
            return
        for tensors in zip(weights, grads.values(), first, second, strict=True):
            for weight, grad, *stored in zip(*(t.view(-1).split(_STREAMED_ELEMENTS) for t in tensors), strict=True):
                moments = [moment.to(weight.device, non_blocking=True, copy=True) for moment in stored]
                self._adamw([weight], [grad], moments[:1], moments[1:], lr)
                for home, moment in zip(stored, moments, strict=True):
                    home.copy_(moment, non_blocking=True)
        if self._ranks.device.type == "cuda":
            torch.cuda.synchronize()  # a checkpoint may read the host's copy next

    def _adamw(self, weights: Tensors, grads: Tensors, first: Tensors, second: Tensors, lr: float) -> None:
        counts = torch.full([len(grads)], float(self.updates), device=self._ranks.device)
        beta1, beta2 = self._config.betas
        settings = {"lr": lr, "beta1": beta1, "beta2": beta2, "eps": 1e-8, "weight_decay": self._config.weight_decay}
        _fused_adamw(weights, grads, first, second, [], list(counts.unbind()), **settings)
