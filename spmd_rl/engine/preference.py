"""DPO's loss. A pair is a group of two rows: the chosen response, then the rejected one."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from spmd_rl.algorithms.sequences import sequence_sums
from spmd_rl.engine.micro_batch import MicroBatch
from spmd_rl.engine.sharded_model import ShardedModel
from spmd_rl.metrics import Metrics


class PreferenceLoss:
    """The objective of one optimizer step, whose micro-batches have their "reference" log-probs.

    Each row gets its own gradient of its pair's loss, with the other's reward held fixed, so the two may lie apart.
    """

    def __init__(self, policy: ShardedModel, beta: float, pairs: int, micro_batches: list[MicroBatch]) -> None:
        self._policy = policy
        self._beta = beta
        self._pairs = pairs
        self._known: dict[tuple[int, int], float] = {}  # rewards by (pair, side)
        gather = policy.trainers.dp_group.gather
        splits = any(2 * len(micro.rows["group"].unique()) != len(micro.lengths) for micro in micro_batches)
        if any(gather(splits)):  # then a row's other side needs a pass in advance
            with torch.no_grad():
                for micro in micro_batches:
                    self._rewards(micro)
            policy.release_gathered()
            self._known = {row: reward for known in gather(self._known) for row, reward in known.items()}

    def __call__(self, micro: MicroBatch, metrics: Metrics) -> Tensor:
        rewards = self._rewards(micro)
        others = rewards.new_tensor([self._known[pair, 1 - side] for pair, side in _rows(micro)])
        is_chosen = micro.rows["trajectory"].to(rewards.device) == 0
        margins = torch.where(is_chosen, rewards - others, others - rewards)
        losses = -logsigmoid(margins)
        means = {"loss": losses, "accuracy": margins > 0, "margin": margins, "reward_chosen": rewards}
        for name, values in (means | {"reward_rejected": others}).items():
            metrics.add_tokens(name, values, is_chosen)
        return losses.sum() / self._pairs

    def _rewards(self, micro: MicroBatch) -> Tensor:
        """DPO's implicit reward of each row."""
        log_ratios = micro.counted(self._policy.predict(micro.packed)[0]) - micro.arrays["reference"]
        rewards = self._beta * sequence_sums(log_ratios, micro.lengths)
        self._known |= zip(_rows(micro), rewards.tolist(), strict=True)
        self._policy.trainers.everyone.status.progress()
        return rewards


def _rows(micro: MicroBatch) -> list[tuple[int, int]]:
    return list(zip(micro.rows["group"].tolist(), micro.rows["trajectory"].tolist(), strict=True))
