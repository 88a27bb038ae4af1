"""Losses per token, and each token's weight in an optimizer step."""

from collections.abc import Callable

import torch
from torch import Tensor

from spmd_rl.algorithms.sequences import sequence_means
from spmd_rl.config.schema import ActorConfig

Clipped = tuple[Tensor, Tensor]  # the losses, and where a clip was active
PolicyLoss = Callable[..., Clipped]  # called as `vanilla` is


def vanilla(new: Tensor, old: Tensor, advantages: Tensor, lengths: Tensor, settings: ActorConfig) -> Clipped:
    """PPO's loss, with a second clip where the advantage is negative. `new` and `old` are log-probs."""
    losses, clipped = pessimistic(ratio_of(new - old), advantages, settings)
    return torch.where(advantages < 0, torch.minimum(losses, -settings.clip_ratio_c * advantages), losses), clipped


def gspo(new: Tensor, old: Tensor, advantages: Tensor, lengths: Tensor, settings: ActorConfig) -> Clipped:
    """PPO's loss on a sequence's mean ratio. Each token has that ratio as its value, and its own gradient."""
    means = sequence_means(new.detach() - old, lengths)
    return pessimistic((new - new.detach() + means).clamp(max=10).exp(), advantages, settings)


def cispo(new: Tensor, old: Tensor, advantages: Tensor, lengths: Tensor, settings: ActorConfig) -> Clipped:
    ratio = ratio_of(new.detach() - old)
    bounded = _bounded(ratio, settings)
    return -bounded * advantages * new, bounded != ratio


def sapo(new: Tensor, old: Tensor, advantages: Tensor, lengths: Tensor, settings: ActorConfig) -> Clipped:
    tau = torch.where(advantages > 0, settings.tau_pos, settings.tau_neg)
    return -advantages * 4 / tau * torch.sigmoid(tau * (ratio_of(new - old) - 1)), _nowhere(new)


def gpg(new: Tensor, old: Tensor, advantages: Tensor, lengths: Tensor, settings: ActorConfig) -> Clipped:
    """REINFORCE's loss."""
    return -advantages * new, _nowhere(new)


def geo_mean(new: Tensor, old: Tensor, advantages: Tensor, lengths: Tensor, settings: ActorConfig) -> Clipped:
    """GMPO's loss, on the geometric mean of a sequence's clipped ratios. Each token has the sequence's loss."""
    log_ratios = new - old
    bounded = log_ratios.clamp(-settings.clip_ratio_low, settings.clip_ratio_high)
    sign = advantages.sign()
    means = sequence_means(sign * torch.minimum(sign * log_ratios, sign * bounded), lengths)
    return -sequence_means(advantages, lengths) * means.exp(), (bounded != log_ratios) & (advantages > 0)


def dppo_tv(new: Tensor, old: Tensor, advantages: Tensor, lengths: Tensor, settings: ActorConfig) -> Clipped:
    return _dppo((new.exp() - old.exp()).abs(), new, old, advantages, settings)


def dppo_kl(new: Tensor, old: Tensor, advantages: Tensor, lengths: Tensor, settings: ActorConfig) -> Clipped:
    """The divergence is the KL between two coins: the token, or any other."""
    rest = 1 - old.exp()
    divergence = old.exp() * (old - new) + rest * ((rest + 1e-8) / (1 - new.exp() + 1e-8)).log()
    return _dppo(divergence, new, old, advantages, settings)


def clip_cov(
    new: Tensor, old: Tensor, advantages: Tensor, lengths: Tensor, settings: ActorConfig, picked: Tensor
) -> Clipped:
    """PPO's loss with one clip, and none at all for the tokens that covariance.py has picked."""
    return pessimistic(ratio_of(new - old), advantages, settings)[0] * ~picked, picked


def kl_cov(
    new: Tensor, old: Tensor, advantages: Tensor, lengths: Tensor, settings: ActorConfig, picked: Tensor
) -> Clipped:
    """No clip, but a KL penalty on the picked tokens."""
    return -advantages * ratio_of(new - old) + picked * settings.policy_loss.ppo_kl_coef * (new - old).abs(), picked


POLICY_LOSSES: dict[str, PolicyLoss] = {
    loss.__name__: loss for loss in (vanilla, gspo, cispo, sapo, gpg, geo_mean, dppo_tv, dppo_kl, clip_cov, kl_cov)
}
PICKING_LOSSES = ("clip_cov", "kl_cov")


def policy_aggregation(config: ActorConfig) -> str:
    return "seq-mean-token-mean" if config.policy_loss.loss_mode in ("sapo", "geo_mean") else config.loss_agg_mode


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Clipped:
    plain = (values - returns).square()
    bounded = (values.clamp(old_values - clip, old_values + clip) - returns).square()
    return torch.maximum(plain, bounded) / 2, bounded > plain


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


def ratio_of(log_ratios: Tensor) -> Tensor:
    return log_ratios.clamp(-20, 20).exp()


def _bounded(ratio: Tensor, settings: ActorConfig) -> Tensor:
    return ratio.clamp(1 - settings.clip_ratio_low, 1 + settings.clip_ratio_high)


def pessimistic(ratio: Tensor, advantages: Tensor, settings: ActorConfig) -> Clipped:
    plain = -advantages * ratio
    bounded = -advantages * _bounded(ratio, settings)
    return torch.maximum(plain, bounded), bounded > plain


def _dppo(divergence: Tensor, new: Tensor, old: Tensor, advantages: Tensor, settings: ActorConfig) -> Clipped:
    """REINFORCE with a capped ratio, except for tokens that have moved too far the way that their advantage pushes."""
    rose = (new > old) & (divergence > settings.clip_ratio_high)
    fell = (new < old) & (divergence > settings.clip_ratio_low)
    is_out = torch.where(advantages > 0, rose, fell)
    return -advantages * ratio_of(new.detach() - old).clamp(max=settings.clip_ratio_c) * new * ~is_out, is_out


def _nowhere(like: Tensor) -> Tensor:
    return torch.zeros_like(like, dtype=torch.bool)
