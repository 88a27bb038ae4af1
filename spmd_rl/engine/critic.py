"""PPO's value function."""

import torch

from spmd_rl.algorithms.losses import value_loss
from spmd_rl.config.schema import CriticConfig
from spmd_rl.engine.learner import Learner
from spmd_rl.engine.micro_batch import MicroBatch
from spmd_rl.metrics import Metrics


class Critic(Learner):
    name = "critic"
    config: CriticConfig

    def fit(self, micro_batches: list[MicroBatch], lr: float) -> dict[str, float]:
        return self.accumulate(micro_batches, self._objective) | {"critic/grad_norm": self.step(lr)}

    def _objective(self, micro: MicroBatch, metrics: Metrics) -> torch.Tensor:
        values = micro.counted(self.model.predict(micro.packed)[0])
        old_values = micro.arrays["values"]
        losses, clipped = value_loss(values, old_values, micro.arrays["returns"], self.config.cliprange_value)
        loss = (losses * micro.weights).sum()
        metrics.add_loss("critic/vf_loss", loss)
        metrics.add_tokens("critic/vf_clipfrac", clipped)
        metrics.add_tokens("critic/values/mean", old_values)
        metrics.add_tokens("critic/returns/mean", micro.arrays["returns"])
        return loss
