"""PPO's value function."""

import torch

from spmd_rl.algorithms.losses import value_loss
from spmd_rl.config.schema import Config
from spmd_rl.engine.figures import Figures, mean, total
from spmd_rl.engine.learner import Learner
from spmd_rl.engine.micro_batch import MicroBatch
from spmd_rl.engine.sharded_model import ShardedModel


class Critic(Learner):
    def __init__(self, model: ShardedModel, config: Config) -> None:
        super().__init__("critic", model, config)
        self._clip = config.critic.cliprange_value

    def fit(self, micro_batches: list[MicroBatch], lr: float) -> dict[str, float]:
        return self.accumulate(micro_batches, self._objective) | {"critic/grad_norm": self.step(lr)}

    def _objective(self, micro: MicroBatch) -> tuple[torch.Tensor, Figures]:
        values, frozen = micro.counted(self.model.predict(micro.row)[0]), micro.frozen
        losses, clipped = value_loss(values, frozen["values"], frozen["returns"], self._clip)
        loss = (losses * micro.weights).sum()
        return loss, {
            "critic/vf_loss": total(loss),
            "critic/vf_clipfrac": mean(clipped),
            "critic/values/mean": mean(frozen["values"]),
            "critic/returns/mean": mean(frozen["returns"]),
        }
