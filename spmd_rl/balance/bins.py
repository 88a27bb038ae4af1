"""Packs items into few, even bins under a hard cap, with the same number of bins on every rank."""

import bisect

import numpy as np
import torch
import torch.distributed as dist

from spmd_rl.balance.partition import partition

_DOES_NOT_FIT = -1


def ceildiv(a: int, b: int) -> int:
    return -(-a // b)


def agreed_bins(sizes: np.ndarray, cap: int, group: dist.ProcessGroup | None, at_least: int = 0) -> list[list[int]]:
    """As many bins as the neediest rank of `group` wants. If any rank cannot fit an item, all raise."""
    if cap < 1:
        raise ValueError(f"the token budget must be at least 1, not {cap}")
    try:
        bins = fewest_bins(sizes, cap)
    except ValueError:
        _gather_counts(_DOES_NOT_FIT, group)
        raise
    counts = _gather_counts(max(len(bins), at_least), group)
    if _DOES_NOT_FIT in counts:
        raise ValueError(f"rank {counts.index(_DOES_NOT_FIT)} has a sequence longer than the budget of {cap}")
    return spread_bins(sizes, cap, bins, max(counts))


def fewest_bins(sizes: np.ndarray, cap: int) -> list[list[int]]:
    if len(sizes) == 0:
        return []
    if sizes.max() > cap:
        raise ValueError(f"a sequence of {sizes.max()} tokens does not fit the budget of {cap}")
    best = _best_fit(sizes, cap)
    low = max(1, ceildiv(int(sizes.sum()), cap))
    count = low  # usually reachable, so try it before bisecting
    while low < len(best):
        bins = partition(sizes, count)
        if _fits(sizes, bins, cap):
            best = bins
        else:
            low = count + 1
        count = (low + len(best)) // 2
    return best


def spread_bins(sizes: np.ndarray, cap: int, bins: list[list[int]], count: int) -> list[list[int]]:
    """Turns bins that fit into `count` that fit, as even as possible. Spare ones are empty."""
    if count == 0:
        return []
    even = partition(sizes, count)
    if _fits(sizes, even, cap):
        return even
    bins = [sorted(items) for items in bins]
    while len(bins) < count:
        fullest = max(bins, key=lambda items: (len(items) > 1, sizes[items].sum()))
        bins.append([fullest.pop()] if len(fullest) > 1 else [])
    return bins


def _fits(sizes: np.ndarray, bins: list[list[int]], cap: int) -> bool:
    return all(sizes[items].sum() <= cap for items in bins)


def _best_fit(sizes: np.ndarray, cap: int) -> list[list[int]]:
    bins: list[list[int]] = []
    rooms: list[tuple[int, int]] = []  # (room left, bin), sorted
    for item in np.argsort(-sizes, kind="stable").tolist():
        size = int(sizes[item])
        position = bisect.bisect_left(rooms, (size, 0))
        if position == len(rooms):
            rooms.append((cap, len(bins)))
            bins.append([])
        room, chosen = rooms.pop(position)
        bins[chosen].append(item)
        bisect.insort(rooms, (room - size, chosen))
    return bins


def _gather_counts(count: int, group: dist.ProcessGroup | None) -> list[int]:
    if group is None:
        return [count]
    own = torch.tensor([count], device="cuda" if dist.get_backend(group) == "nccl" else "cpu")
    counts = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
    dist.all_gather(counts, own, group=group)
    return torch.cat(counts).tolist()
