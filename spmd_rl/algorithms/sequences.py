"""Sums over the sequences of a flat tensor. `lengths` has each sequence's token count, which is at least 1."""

import torch
from torch import Tensor


def sequence_sums(values: Tensor, lengths: Tensor) -> Tensor:
    owners = torch.repeat_interleave(lengths, output_size=len(values))
    return values.new_zeros(len(lengths)).index_add(0, owners, values)


def sequence_means(values: Tensor, lengths: Tensor) -> Tensor:
    """For each token, the mean over its sequence."""
    return (sequence_sums(values, lengths) / lengths).repeat_interleave(lengths)


def on_last_tokens(values: Tensor, lengths: Tensor) -> Tensor:
    """Each sequence's value on its last token, and 0 on the others."""
    return values.new_zeros(int(lengths.sum())).index_copy(0, lengths.cumsum(0) - 1, values)


def next_in_sequence(values: Tensor, lengths: Tensor) -> Tensor:
    """The value of the next token, and 0 after a sequence's last."""
    return values.roll(-1).index_fill(0, lengths.cumsum(0) - 1, 0)


def discounted_sums(values: Tensor, lengths: Tensor, discount: float) -> Tensor:
    """The discounted sum from each token to its sequence's end. Each round doubles the span that is summed."""
    sums = values.double()
    decay = next_in_sequence(torch.full_like(sums, discount), lengths)
    span = 1
    while span < len(sums):
        sums = sums + decay * sums.roll(-span)
        decay = decay * decay.roll(-span)
        span = 2 * span
    return sums.to(values.dtype)
