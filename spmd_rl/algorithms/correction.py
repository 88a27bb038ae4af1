"""Rollout correction. `log_ratios` are the trainer's log-probs minus the engine's."""

import torch
from torch import Tensor

from spmd_rl.algorithms.sequences import sequence_means, sequence_sums
from spmd_rl.config.rejection import Rule
from spmd_rl.config.schema import CorrectionConfig


def importance_weights(log_ratios: Tensor, lengths: Tensor, config: CorrectionConfig) -> Tensor:
    """The trainer's probability over the engine's. To bound the variance it is capped, or is 0 outside two bounds."""
    if config.rollout_is == "sequence":
        log_ratios = sequence_sums(log_ratios, lengths).repeat_interleave(lengths)
    weights = log_ratios.clamp(-20, 20).exp()
    if config.rollout_is_lower is None:
        return weights.clamp(max=config.rollout_is_threshold)
    return weights * (weights >= config.rollout_is_lower) * (weights <= config.rollout_is_threshold)


def weight_totals(weights: Tensor, lengths: Tensor, config: CorrectionConfig) -> Tensor:
    """The sum and the count of the weights, a sequence's counted once. Those of a batch's parts add up."""
    if config.rollout_is == "sequence":
        weights = weights[lengths.cumsum(0) - 1]
    return torch.tensor([float(weights.double().sum()), len(weights)], dtype=torch.float64)


def accepted(log_ratios: Tensor, lengths: Tensor, rules: list[Rule]) -> Tensor:
    """Which tokens rejection sampling keeps."""
    bounded = log_ratios.clamp(-20, 20)
    estimates = {"k1": -bounded, "k2": bounded.square() / 2, "k3": bounded.exp() - 1 - bounded}
    is_kept = torch.ones_like(log_ratios, dtype=torch.bool)
    for rule in rules:
        values = estimates[rule.kind]
        if rule.level == "seq_sum":
            values = sequence_sums(values, lengths).repeat_interleave(lengths)
        elif rule.level == "seq_mean":
            values = sequence_means(values, lengths)
        is_inside = (values >= rule.low) & (values <= rule.high)
        is_kept &= sequence_means((~is_inside).float(), lengths) == 0 if rule.level == "seq_max" else is_inside
    return is_kept
