"""Sequence parallelism: each rank of an sp_group has some of a row's tokens, and in attention some of its heads."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from spmd_rl.parallel.ranks import Ranks

_GROUPS: dict[str, dist.ProcessGroup] = {}  # by name, since a custom operator cannot take a group as an argument


class Whole:
    """The split of a rank that has no sequence parallelism: it leaves all values as they are."""

    def own(self, values: Tensor) -> Tensor:
        return values

    def joined(self, own: Tensor) -> Tensor:
        return own

    def own_heads(self, per_head: Tensor) -> Tensor:
        return per_head

    def by_heads(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        return [query, key, value]

    def by_tokens(self, output: Tensor) -> Tensor:
        return output


class Split(Whole):
    """Equal parts of `length` values. Copies of the last value fill them up, and nothing depends on those."""

    def __init__(self, sp_group: Ranks, length: int) -> None:
        self._rank = sp_group.rank
        self._size = sp_group.size
        self._group = sp_group.compute.group_name
        _GROUPS[self._group] = sp_group.compute
        # Index tensors, since compiled code would specialise on whether a slice cuts anything.
        padded_length = self._size * math.ceil(length / self._size)
        self._padded = torch.arange(padded_length, device=sp_group.device).clamp(max=length - 1)
        self._real = torch.arange(length, device=sp_group.device)

    def own(self, values: Tensor) -> Tensor:
        return values[self._padded.chunk(self._size)[self._rank]]

    def joined(self, own: Tensor) -> Tensor:
        """All ranks' parts. The gradients that the ranks find for a part add up at its owner."""
        return self._from_all(own.expand(self._size, *own.shape))

    def own_heads(self, per_head: Tensor) -> Tensor:
        return per_head.chunk(self._size)[self._rank]

    def by_heads(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """From (own tokens, all heads, head size) to (all tokens, own heads, head size)."""
        copies = self._size // math.gcd(self._size, key.shape[1])  # so that the KV heads divide among the ranks
        states = [query, key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)]
        parts = [each.reshape(len(each), self._size, -1) for each in states]
        # One exchange: the compiler may order independent ones differently on different ranks.
        arrived = self._from_all(torch.cat(parts, 2).transpose(0, 1)).split([part.shape[2] for part in parts], 1)
        return [flat.unflatten(1, (-1, each.shape[2])) for flat, each in zip(arrived, states, strict=True)]

    def by_tokens(self, output: Tensor) -> Tensor:
        """From (all tokens, own heads, head size) to (own tokens, all heads, head size)."""
        parts = output.index_select(0, self._padded).unflatten(0, (self._size, -1))
        return _all_to_all(parts, self._group).transpose(0, 1).flatten(1, 2)

    def _from_all(self, parts: Tensor) -> Tensor:
        return _all_to_all(parts, self._group).flatten(0, 1).index_select(0, self._real)


def split_among(sp_group: Ranks, length: int) -> Whole:
    return Split(sp_group, length) if sp_group.size > 1 else Whole()


@torch.library.custom_op("spmd_rl::all_to_all", mutates_args=())
def _all_to_all(parts: Tensor, group: str) -> Tensor:
    """`parts[r]` goes to rank r. As an operator it compiles without a break, and is its own gradient."""
    arrived = parts.new_empty(parts.shape)
    dist.all_to_all_single(arrived, parts.contiguous(), group=_GROUPS[group])
    return arrived


def _remember_group(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
    ctx.group = inputs[1]


_all_to_all.register_fake(lambda parts, group: parts.new_empty(parts.shape))
_all_to_all.register_autograd(lambda ctx, grad: (_all_to_all(grad, ctx.group), None), setup_context=_remember_group)
