"""Rollout correction in the update: where ratios start from, what each token weighs, and which are rejected."""

import torch
from torch import Tensor

from spmd_rl.algorithms.correction import accepted, importance_weights, weight_totals
from spmd_rl.algorithms.losses import Clipped, PolicyLoss, policy_aggregation
from spmd_rl.algorithms.sequences import sequence_means, sequence_sums
from spmd_rl.config.rejection import rejection_rules
from spmd_rl.config.schema import ActorConfig, CorrectionConfig
from spmd_rl.engine.micro_batch import MicroBatch
from spmd_rl.metrics import Metrics
from spmd_rl.parallel.ranks import Ranks


class Corrector:
    """Compares the engine's log-probs with the trainer's: from before the first update, or in bypass mode now."""

    def __init__(self, config: CorrectionConfig, actor: ActorConfig, ranks: Ranks) -> None:
        self.config = config
        self._actor = actor
        self._ranks = ranks
        self._rules = rejection_rules(config)
        self._mean_weight = 1.0

    def add_arrays(self, micro: MicroBatch, new: Tensor) -> None:
        """Sets "importance" and "accepted". The first call sets "proximal", the log-probs that ratios start from."""
        arrays = micro.arrays
        arrays.setdefault("proximal", arrays["log_probs"] if self.config.bypass_mode else new)
        log_ratios = (new if self.config.bypass_mode else arrays["proximal"]) - arrays["log_probs"]
        arrays["importance"] = importance_weights(log_ratios, micro.lengths, self.config)
        arrays["accepted"] = accepted(log_ratios, micro.lengths, self._rules)

    def normalise(self, micro_batches: list[MicroBatch]) -> None:
        """From now on, importance weights are divided by their mean over these and the other ranks' micro-batches."""
        own = [weight_totals(micro.arrays["importance"], micro.lengths, self.config) for micro in micro_batches]
        total, count = torch.stack(self._ranks.gather(torch.stack(own).sum(0))).sum(0).tolist()
        self._mean_weight = total / count if total > 1e-8 * count else 1.0

    def weights(self, micro: MicroBatch, is_stale: Tensor, metrics: Metrics) -> tuple[Tensor, Tensor]:
        """Each token's weight in the policy's loss, and in the other terms."""
        loss_mode = self._actor.policy_loss.loss_mode
        ratio_corrects = self.config.bypass_mode and loss_mode != "gpg"
        is_corrected = (is_stale | bool(self.config.rollout_is)) & (not ratio_corrects)
        importance = torch.where(is_corrected, micro.arrays["importance"] / self._mean_weight, 1.0)
        metrics.add_tokens("rollout/importance_weight", importance, is_corrected)
        if self._rules:
            metrics.add_tokens("rollout/rejected", ~micro.arrays["accepted"])
        if loss_mode == "geo_mean":
            logs = (importance + 1e-10).log() * self._shares(micro, "seq-mean-token-mean")
            importance = sequence_means(logs, micro.lengths).exp()
        others = micro.weights * (1 if self.config.bypass_mode else self._shares(micro, self._actor.loss_agg_mode))
        return importance * micro.policy_weights * self._shares(micro, policy_aggregation(self._actor)), others

    def losses(self, loss: PolicyLoss, micro: MicroBatch, new: Tensor, advantages: Tensor, *picked: Tensor) -> Clipped:
        """Each token's loss. A rejected token has none, and no part in its sequence's ratio."""
        if not self._rules:
            return loss(new, micro.arrays["proximal"], advantages, micro.lengths, self._actor, *picked)
        is_kept = micro.arrays["accepted"]
        lengths = sequence_sums(is_kept.long(), micro.lengths)
        tokens = [each[is_kept] for each in (new, micro.arrays["proximal"], advantages, *picked)]
        losses, clipped = loss(*tokens[:3], lengths[lengths > 0], self._actor, *tokens[3:])
        return torch.zeros_like(new).masked_scatter(is_kept, losses), is_kept.masked_scatter(is_kept, clipped)

    def _shares(self, micro: MicroBatch, mode: str) -> Tensor | float:
        """0 for a rejected token. The update's counts stay, but a mean over a sequence is over what is left of it."""
        if not self._rules:
            return 1.0
        kept = micro.arrays["accepted"].float()
        return kept / sequence_means(kept, micro.lengths).clamp(min=1e-9) if mode == "seq-mean-token-mean" else kept
