"""A model with its optimizer: what the actor and the critic have in common."""

import math
from collections.abc import Callable
from typing import Any

import torch

from spmd_rl.config.schema import ActorConfig, Config, CriticConfig
from spmd_rl.console import warn
from spmd_rl.engine.figures import Figures, reduce_figures
from spmd_rl.engine.micro_batch import MicroBatch
from spmd_rl.engine.optimizer import Optimizer
from spmd_rl.engine.sharded_model import ShardedModel
from spmd_rl.errors import RunError
from spmd_rl.runtime.status import status

Objective = Callable[[MicroBatch], tuple[torch.Tensor, Figures]]  # a micro-batch's part of the step's loss


class Learner:
    def __init__(self, name: str, model: ShardedModel, config: Config) -> None:
        """`name` is its section of the config."""
        self.name, self.model, self._ranks = name, model, model.trainers.dp_group
        self.settings: ActorConfig | CriticConfig = getattr(config, name)
        is_offloaded = self.settings.fsdp_config.optimizer_offload
        self.optimizer = Optimizer(model.parameters, self.settings.optim, model.trainers.shards, is_offloaded)
        self._skipped_in_a_row, self._most_skipped = 0, config.actor.max_skipped_updates

    def accumulate(self, micro_batches: list[MicroBatch], objective: Objective) -> dict[str, float]:
        """One optimizer step's gradient."""
        figures = []
        for micro in micro_batches:
            self.model.expect_more(micro is not micro_batches[-1])
            figures.append(self._forward_backward(micro, objective))
        return reduce_figures(figures, self._ranks)

    def step(self, lr: float) -> float:
        """Returns the gradient's norm."""
        norm = self.optimizer.step(lr, self.settings.grad_clip)
        self._skipped_in_a_row = 0 if math.isfinite(norm) else self._skipped_in_a_row + 1
        if self._skipped_in_a_row >= self._most_skipped:
            raise RunError(
                f"{self._skipped_in_a_row} gradients in a row were not finite (actor.max_skipped_updates). "
                f"Look for extreme rewards, or lower {self.name}.optim.lr"
            )
        if self._skipped_in_a_row:
            warn("the gradient is not finite, so all ranks skip this update")
        return norm

    def tensor_state(self) -> dict[str, Any]:
        """The live tensors by name, to save from or load into."""
        return {"model": self.model.trained_tensors, "optimizer": self.optimizer.moments}

    def counters(self) -> dict[str, int]:
        return {"updates": self.optimizer.updates, "skipped_in_a_row": self._skipped_in_a_row}

    def restore_counters(self, counters: dict[str, int]) -> None:
        self.optimizer.updates, self._skipped_in_a_row = counters["updates"], counters["skipped_in_a_row"]

    def _forward_backward(self, micro: MicroBatch, objective: Objective) -> Figures:
        loss, figures = objective(micro)
        # FSDP averages over ranks, each of a team has the whole loss, and that is divided by the step's count already.
        (loss * self._ranks.size).backward()
        status.progress()
        return figures
