"""The formulas from rewards to advantages. To add an estimator, name it in ESTIMATORS and in the schema's choices."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from spmd_rl.algorithms.sequences import discounted_sums, next_in_sequence

GroupEstimator = Callable[[Tensor, Tensor], Tensor]  # from one group's rewards, as doubles, and lengths


def centred(rewards: Tensor, lengths: Tensor) -> Tensor:
    return rewards - rewards.mean() if len(rewards) > 1 else rewards


def grpo(rewards: Tensor, lengths: Tensor) -> Tensor:
    return centred(rewards, lengths) / _spread(rewards)


def lead(rewards: Tensor, lengths: Tensor) -> Tensor:
    """For the best sample, how far it is ahead of the second. The others get 0."""
    return (rewards - rewards.topk(2).values[1]).clamp(min=0) if len(rewards) > 1 else rewards


def passk(rewards: Tensor, lengths: Tensor) -> Tensor:
    return lead(rewards, lengths) / _spread(rewards)


def _spread(rewards: Tensor) -> Tensor | float:
    return (rewards.std() if len(rewards) > 1 else 1) + 1e-6


def rloo(rewards: Tensor, lengths: Tensor) -> Tensor:
    return centred(rewards, lengths) * len(rewards) / max(1, len(rewards) - 1)


def opo(rewards: Tensor, lengths: Tensor) -> Tensor:
    return rewards - (lengths * rewards).sum() / lengths.sum().clamp(min=1) if len(rewards) > 1 else rewards


class Estimator(NamedTuple):
    """How an algorithm makes advantages. Without `of_group`, the reward flows back along the trajectory's tokens."""

    of_group: GroupEstimator | None = None
    whitens: bool = False
    unscaled: GroupEstimator | None = None  # replaces `of_group` with norm_adv_by_std_in_grpo=false


ESTIMATORS = {
    "grpo": Estimator(grpo, unscaled=centred),
    "grpo_passk": Estimator(passk, unscaled=lead),
    "gdpo": Estimator(grpo, whitens=True, unscaled=centred),  # of each reward by itself
    "gpg": Estimator(centred),  # over the step's share of rewards that are not 0
    "optimal_token_baseline": Estimator(),
    "tir_optimal_token_baseline": Estimator(),
    "rloo": Estimator(rloo),
    "opo": Estimator(opo),
    "reinforce_plus_plus_baseline": Estimator(centred, whitens=True),
    "reinforce_plus_plus": Estimator(whitens=True),
    "gae": Estimator(whitens=True),
    "remax": Estimator(),
    "distillation": Estimator(),
}


def by_group(estimator: GroupEstimator, rewards: Tensor, lengths: Tensor, groups: Tensor) -> Tensor:
    """Applies the estimator to each group. The rewards of a group must be adjacent."""
    sizes = groups.unique_consecutive(return_counts=True)[1].tolist()
    # Doubles, so that equal rewards give exactly 0 and not rounding noise divided by 1e-6.
    return torch.cat(list(map(estimator, rewards.float().double().split(sizes), lengths.split(sizes)))).float()


def gae(rewards: Tensor, values: Tensor, lengths: Tensor, gamma: float, lam: float) -> Tensor:
    """Advantages before whitening. The tensors hold trained tokens only, so discounts pass over a tool's reply."""
    return discounted_sums(rewards + gamma * next_in_sequence(values, lengths) - values, lengths, gamma * lam)


def moments(values: Tensor) -> Tensor:
    """Count, sum and sum of squares. Those of a batch's parts add up."""
    return torch.stack([values.double().pow(power).sum() for power in range(3)])


def whiten(values: Tensor, batch_moments: Tensor) -> Tensor:
    count, total, squares = batch_moments.tolist()
    variance = max(0, squares - total**2 / count) / max(1, count - 1)
    return ((values.double() - total / count) / (variance + 1e-8) ** 0.5).float()


def overlong_penalty(lengths: Tensor, max_length: Tensor | int, buffer: int, factor: float) -> Tensor:
    """DAPO's penalty, which grows from 0 to -factor over the last `buffer` tokens."""
    return ((max_length - buffer - lengths) / buffer * factor).clamp(max=0)
