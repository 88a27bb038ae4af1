"""Losses per token, and each token's weight in an optimizer step."""

from collections.abc import Callable

import torch
from torch import Tensor

from spmd_rl.algorithms.sequences import sequence_sums
from spmd_rl.config.schema import ActorConfig

Clipped = tuple[Tensor, Tensor]  # the losses, and where a clip was active
PolicyLoss = Callable[[Tensor, Tensor, Tensor, Tensor, ActorConfig], Clipped]


def vanilla(new: Tensor, old: Tensor, advantages: Tensor, lengths: Tensor, settings: ActorConfig) -> Clipped:
    """PPO's loss, with a second clip where the advantage is negative. `new` and `old` are log-probs."""
    losses, clipped = _pessimistic(_ratio(new - old), advantages, settings)
    return torch.where(advantages < 0, torch.minimum(losses, -settings.clip_ratio_c * advantages), losses), clipped


def gspo(new: Tensor, old: Tensor, advantages: Tensor, lengths: Tensor, settings: ActorConfig) -> Clipped:
    """PPO's loss on a sequence's mean ratio. Each token has that ratio as its value, and its own gradient."""
    means = (sequence_sums(new.detach() - old, lengths) / lengths).repeat_interleave(lengths)
    return _pessimistic((new - new.detach() + means).clamp(max=10).exp(), advantages, settings)


def cispo(new: Tensor, old: Tensor, advantages: Tensor, lengths: Tensor, settings: ActorConfig) -> Clipped:
    ratio = _ratio(new.detach() - old)
    bounded = _bounded(ratio, settings)
    return -bounded * advantages * new, bounded != ratio


def sapo(new: Tensor, old: Tensor, advantages: Tensor, lengths: Tensor, settings: ActorConfig) -> Clipped:
    tau = torch.where(advantages > 0, settings.tau_pos, settings.tau_neg)
    return -advantages * 4 / tau * torch.sigmoid(tau * (_ratio(new - old) - 1)), torch.zeros_like(new, dtype=torch.bool)


POLICY_LOSSES: dict[str, PolicyLoss] = {"vanilla": vanilla, "gspo": gspo, "cispo": cispo, "sapo": sapo}


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Clipped:
    plain = (values - returns).square()
    bounded = (values.clamp(old_values - clip, old_values + clip) - returns).square()
    return torch.maximum(plain, bounded) / 2, bounded > plain


def importance_weights(log_ratios: Tensor, lengths: Tensor, level: str | None, threshold: float) -> Tensor:
    """The trainer's probability over the engine's, truncated to bound the variance."""
    if level == "sequence":
        log_ratios = sequence_sums(log_ratios, lengths).repeat_interleave(lengths)
    return _ratio(log_ratios).clamp(max=threshold)


def token_weights(
    mode: str, trajectory_tokens: Tensor, total_tokens: int, trajectories: int, max_response_length: int
) -> Tensor:
    """Each token's weight in the loss. The counts span the whole step, so placement cannot matter."""
    lengths = trajectory_tokens.float()
    divisors: dict[str, Tensor | int] = {
        "token-mean": total_tokens,
        "seq-mean-token-sum": trajectories,
        "seq-mean-token-mean": lengths * trajectories,
        "seq-mean-token-sum-norm": trajectories * max_response_length,
    }
    return torch.ones_like(lengths) / divisors[mode]


def _ratio(log_ratios: Tensor) -> Tensor:
    return log_ratios.clamp(-20, 20).exp()


def _bounded(ratio: Tensor, settings: ActorConfig) -> Tensor:
    return ratio.clamp(1 - settings.clip_ratio_low, 1 + settings.clip_ratio_high)


def _pessimistic(ratio: Tensor, advantages: Tensor, settings: ActorConfig) -> Clipped:
    plain = -advantages * ratio
    bounded = -advantages * _bounded(ratio, settings)
    return torch.maximum(plain, bounded), bounded > plain
