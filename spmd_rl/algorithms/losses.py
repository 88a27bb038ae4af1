"""Losses per token, and each token's weight in an optimizer step."""

import torch


def clipped_policy_loss(
    log_probs: torch.Tensor,
    old_log_probs: torch.Tensor,
    advantages: torch.Tensor,
    low: float,
    high: float,
    ceiling: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """PPO's loss with a dual clip, and where the first clip was active."""
    ratio = (log_probs - old_log_probs).clamp(-20, 20).exp()
    unclipped = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - low, 1 + high)
    loss = torch.maximum(unclipped, clipped)
    return torch.where(advantages < 0, torch.minimum(loss, -ceiling * advantages), loss), clipped > unclipped


def importance_weights(old_log_probs: torch.Tensor, sampler_log_probs: torch.Tensor, threshold: float) -> torch.Tensor:
    """Corrects for tokens that other weights sampled, truncated to bound the variance."""
    return (old_log_probs - sampler_log_probs).exp().clamp(max=threshold)


def kl_estimate(log_probs: torch.Tensor, reference_log_probs: torch.Tensor, kind: str) -> torch.Tensor:
    difference = log_probs - reference_log_probs
    match kind:
        case "k1" | "kl":
            return difference
        case "abs":
            return difference.abs()
        case "k2" | "mse":
            return difference.square() / 2
        case "k3" | "low_var_kl":
            reverse = (-difference).clamp(-20, 20)
            return (reverse.exp() - reverse - 1).clamp(-10, 10)
    raise ValueError(f"unknown KL estimator {kind!r}")


def token_weights(
    mode: str, tokens_in_sequence: torch.Tensor, total_tokens: int, total_sequences: int, max_response_length: int
) -> torch.Tensor:
    """The loss is sum(token loss x weight). The totals span the whole step, so placement cannot matter."""
    lengths = tokens_in_sequence.float()
    match mode:
        case "token-mean":
            return torch.ones_like(lengths) / total_tokens
        case "seq-mean-token-sum":
            return torch.ones_like(lengths) / total_sequences
        case "seq-mean-token-mean":
            return 1 / (lengths * total_sequences)
        case "seq-mean-token-sum-norm":
            return torch.ones_like(lengths) / (total_sequences * max_response_length)
    raise ValueError(f"unknown aggregation mode {mode!r}")
