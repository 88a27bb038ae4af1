"""Estimates of the KL divergence from a reference, and the controller of their weight."""

from torch import Tensor


def kl_estimate(log_probs: Tensor, reference_log_probs: Tensor, kind: str) -> Tensor:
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


def adapted_kl_coef(coef: float, kl: float, target: float, samples: int, horizon: int) -> float:
    return coef * (1 + max(-0.2, min(0.2, kl / target - 1)) * samples / horizon)
