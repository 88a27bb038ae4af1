"""A model with its optimizer: what the actor and the critic have in common."""

import math
from collections.abc import Callable
from typing import Any

import torch

from spmd_rl.config.schema import ActorConfig, CriticConfig
from spmd_rl.console import warn
from spmd_rl.engine.micro_batch import MicroBatch
from spmd_rl.engine.optimizer import Optimizer
from spmd_rl.engine.rules import choose_rules
from spmd_rl.engine.sharded_model import ShardedModel
from spmd_rl.errors import RunError
from spmd_rl.metrics import Metrics

Objective = Callable[[MicroBatch, Metrics], torch.Tensor]  # returns a micro-batch's part of the step's loss


class Learner:
    name: str  # of its section of the config

    def __init__(self, model: ShardedModel, config: ActorConfig | CriticConfig, max_skipped_updates: int) -> None:
        self.model = model
        self.config = config
        is_offloaded = config.fsdp_config.optimizer_offload
        rules = choose_rules(model.model, config.optim.optimizer)
        self.optimizer = Optimizer(model.parameters, rules, config.optim, model.trainers.shards, is_offloaded)
        self._ranks = model.trainers.dp_group
        self._max_skipped = max_skipped_updates
        self._skipped_in_a_row = 0

    def accumulate(self, micro_batches: list[MicroBatch], objective: Objective) -> dict[str, float]:
        """Computes one optimizer step's gradient, and returns the objective's metrics."""
        metrics = Metrics()
        for micro in micro_batches:
            self.model.expect_more(micro is not micro_batches[-1])
            self._backward(objective(micro, metrics))
        return metrics.reduce(self._ranks.gather).to_dict()

    @torch.no_grad()
    def evaluate(self, micro_batches: list[MicroBatch], objective: Objective) -> dict[str, float]:
        """The objective's metrics, without a gradient."""
        metrics = Metrics()
        for micro in micro_batches:
            objective(micro, metrics)
            self._ranks.status.progress()
        self.model.release_gathered()
        return metrics.reduce(self._ranks.gather).to_dict()

    def step(self, lr: float) -> float:
        """Takes an optimizer step, and returns the gradient's norm."""
        norm = self.optimizer.step(lr, self.config.grad_clip)
        self._skipped_in_a_row = 0 if math.isfinite(norm) else self._skipped_in_a_row + 1
        if self._skipped_in_a_row >= self._max_skipped:
            raise RunError(
                f"{self._skipped_in_a_row} gradients in a row were not finite (actor.max_skipped_updates). "
                f"Look for extreme rewards, or lower {self.name}.optim.lr"
            )
        if self._skipped_in_a_row:
            warn("the gradient is not finite, so all ranks skip this update")
        return norm

    def tensor_state(self) -> dict[str, Any]:
        """The live tensors by name, to save from or load into."""
        moments = {kind: self.model.as_whole(by_name) for kind, by_name in self.optimizer.moments.items()}
        return {"model": self.model.trained_tensors, "optimizer": moments}

    def counters(self) -> dict[str, int]:
        return {"updates": self.optimizer.updates, "skipped_in_a_row": self._skipped_in_a_row}

    def restore_counters(self, counters: dict[str, int]) -> None:
        self.optimizer.updates = counters["updates"]
        self._skipped_in_a_row = counters["skipped_in_a_row"]

    def _backward(self, loss: torch.Tensor) -> None:
        # The loss is divided by the step's count already, so this undoes FSDP's mean over the dp_group.
        (loss * self._ranks.size).backward()
        self._ranks.status.progress()
