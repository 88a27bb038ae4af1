"""The optimal token baseline: at each place, the group's mean reward to go, weighted by the gradient's size so far."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from spmd_rl.algorithms.sequences import discounted_sums, sequence_sums


def gradient_sizes(log_probs: Tensor, sum_pi_squared: Tensor, importance: Tensor | float) -> Tensor:
    """The squared norm of the gradient of each token's weighted log-prob, with respect to the logits."""
    return (1 - 2 * log_probs.exp() + sum_pi_squared) * importance**2


def token_baselines(
    returns: Tensor, sizes: Tensor, rows: dict[str, Tensor], gather: Callable[[Any], list[Any]]
) -> Tensor:
    """The baseline of each of this rank's tokens. It is 0 where a trajectory has outlasted the rest of its group.

    `rows` says how many tokens and how much size came before each row in its trajectory, and whether other ranks have
    some of its group. Only such groups are gathered.
    """
    lengths = rows["trained_tokens"]
    sizes = sizes.double()

    def so_far(values: Tensor, before: Tensor) -> Tensor:
        totals = (before + sequence_sums(values, lengths)).repeat_interleave(lengths)
        return totals - discounted_sums(values, lengths, 1) + values

    weights = so_far(sizes, rows["size_before"])
    places = so_far(torch.ones_like(sizes), rows["tokens_before"]).long()
    keys = rows["group"].repeat_interleave(lengths) * 2**24 + places
    terms = torch.stack([weights * returns, weights, torch.ones_like(weights)], 1)
    is_split = rows["is_split"].repeat_interleave(lengths)
    parts = [(keys[~is_split], terms[~is_split]), *gather(_summed(keys[is_split], terms[is_split]))]
    known, sums = _summed(*map(torch.cat, zip(*parts, strict=True)))
    weighted, total, count = sums[torch.searchsorted(known, keys)].T
    return (weighted / (total + 1e-8) * (count > 1)).float()


def _summed(keys: Tensor, terms: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct keys in order, and the sum of each one's terms."""
    distinct, owners = keys.unique(return_inverse=True)
    return distinct, terms.new_zeros(len(distinct), terms.shape[1]).index_add(0, owners, terms)
