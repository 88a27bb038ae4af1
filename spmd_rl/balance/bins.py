"""Packs items into as few bins as it can under a hard cap, and evens the bins out. Pure."""

import bisect

import numpy as np

from spmd_rl.balance.partition import partition


def fewest_bins(sizes: np.ndarray, cap: int) -> list[list[int]]:
    if len(sizes) == 0:
        return []
    if sizes.max() > cap:
        raise ValueError(f"a sequence of {sizes.max()} tokens does not fit the budget of {cap}")
    best = _best_fit(sizes, cap)
    low = max(1, -(-int(sizes.sum()) // cap))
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
