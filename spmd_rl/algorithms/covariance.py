"""The tokens that clip_cov and kl_cov single out: by the covariance of log-prob and advantage, over a whole update."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spmd_rl.algorithms.losses import pessimistic, ratio_of
from spmd_rl.config.schema import ActorConfig


def lots(rows: dict[str, Tensor], update: int) -> Tensor:
    """A random number for each token, fixed by its place in its trajectory and not by the rank that has it."""
    columns = (rows[name].tolist() for name in ("trained_tokens", "group", "trajectory", "sequence"))
    drawn = [np.random.default_rng([update, *place]).random(count) for count, *place in zip(*columns, strict=True)]
    return torch.from_numpy(np.concatenate([np.zeros(0), *drawn]))


def pick_tokens(
    new: Tensor, old: Tensor, advantages: Tensor, lots: Tensor, config: ActorConfig, gather: Callable[[Any], list[Any]]
) -> Tensor:
    """Which of this rank's tokens are picked. Each rank shows the others only its best."""
    settings = config.policy_loss
    totals = torch.stack([values.double().sum() for values in (torch.ones_like(new), new, advantages)])
    count, log_probs, gains = torch.stack(gather(totals)).sum(0).tolist()
    covariance = (new.double() - log_probs / max(count, 1)) * (advantages.double() - gains / max(count, 1))
    if settings.loss_mode == "kl_cov":
        share = settings.kl_cov_ratio
        scores = covariance + 1e-9 * lots  # the lots break ties
    else:
        share = settings.clip_cov_ratio
        is_inside = (covariance > settings.clip_cov_lb) & (covariance < settings.clip_cov_ub)
        scores = lots.where(is_inside & ~pessimistic(ratio_of(new - old), advantages, config)[1], -torch.inf)
    wanted = max(1, int(share * count))
    best = _largest(torch.cat(gather(_largest(scores, wanted))), wanted)
    return scores.isfinite() & (scores >= (best[-1] if len(best) else torch.inf))


def _largest(values: Tensor, count: int) -> Tensor:
    return values.topk(min(count, len(values))).values
