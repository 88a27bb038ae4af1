"""Splits weighted items into k parts of nearly equal weight. Pure and deterministic, so all ranks agree."""

import heapq
from collections.abc import Hashable, Sequence

import numpy as np

_PARTNERS_TRIED = 32
_CLOSE_ENOUGH = 1e-4


def get_seqlen_balanced_partitions(seqlen_list: Sequence[int], k_partitions: int, equal_size: bool) -> list[list[int]]:
    """Indices of each part. With `equal_size`, every part has the same number of them."""
    _require_enough(len(seqlen_list), k_partitions, "sequences")
    if equal_size and len(seqlen_list) % k_partitions:
        raise ValueError(f"{len(seqlen_list)} sequences do not make {k_partitions} parts of equal size")
    return partition(np.asarray(seqlen_list), k_partitions, equal_size)


def get_group_balanced_partitions(
    seqlen_list: Sequence[int], uid_list: Sequence[Hashable], k_partitions: int
) -> list[list[int]]:
    """Indices of each part, with the rows of one uid together."""
    if len(seqlen_list) != len(uid_list):
        raise ValueError(f"{len(seqlen_list)} lengths, but {len(uid_list)} uids")
    by_uid: dict[Hashable, list[int]] = {}
    for row, uid in enumerate(uid_list.tolist() if hasattr(uid_list, "tolist") else uid_list):
        by_uid.setdefault(uid, []).append(row)
    groups = list(by_uid.values())
    _require_enough(len(groups), k_partitions, "groups")
    lengths = np.asarray(seqlen_list).tolist()
    parts = partition(np.array([sum(lengths[row] for row in group) for group in groups]), k_partitions)
    return [sorted(row for group in part for row in groups[group]) for part in parts]


def partition(weights: np.ndarray, k: int, equal_size: bool = False) -> list[list[int]]:
    """Heaviest first onto the lightest part, then swaps. Parts are empty only if items are too few."""
    weights = weights.astype(np.float64)
    order = np.argsort(-weights, kind="stable")
    parts = _deal_in_rounds(weights, order, k) if equal_size else _deal_greedily(weights, order, k)
    _refine(weights, parts, may_move=not equal_size)
    return [sorted(part) for part in parts]


def _require_enough(count: int, k: int, what: str) -> None:
    if not 1 <= k <= count:
        raise ValueError(f"k_partitions must be from 1 to the number of {what} ({count}), not {k}")


def _deal_greedily(weights: np.ndarray, order: np.ndarray, k: int) -> list[list[int]]:
    parts: list[list[int]] = [[] for _ in range(k)]
    heap = [(0.0, 0, part) for part in range(k)]
    for item, weight in zip(order.tolist(), weights[order].tolist(), strict=True):
        load, count, part = heap[0]
        parts[part].append(item)
        heapq.heapreplace(heap, (load + weight, count + 1, part))
    return parts


def _deal_in_rounds(weights: np.ndarray, order: np.ndarray, k: int) -> list[list[int]]:
    rounds = order.reshape(-1, k)
    loads = np.zeros(k)
    dealt = np.empty_like(rounds)
    for number, items in enumerate(rounds):
        lightest_first = np.argsort(loads, kind="stable")
        dealt[number, lightest_first] = items
        loads[lightest_first] += weights[items]
    return dealt.T.tolist()


def _refine(weights: np.ndarray, parts: list[list[int]], may_move: bool) -> None:
    """Lightens the heaviest part by one swap at a time, for a bounded number of swaps."""
    loads = np.array([weights[part].sum() for part in parts])
    target = max(loads.mean(), weights.max(initial=0)) * (1 + _CLOSE_ENOUGH)
    for _ in range(64 + 2 * len(parts)):
        heavy = int(loads.argmax())
        if loads[heavy] <= target:
            return
        for light in np.argsort(loads, kind="stable")[:_PARTNERS_TRIED]:
            if moved := _swap(weights, parts[heavy], parts[light], loads[heavy] - loads[light], may_move):
                loads[heavy] -= moved
                loads[light] += moved
                break
        else:
            return


def _swap(weights: np.ndarray, heavy: list[int], light: list[int], gap: float, may_move: bool) -> float:
    """Makes the swap (or move) that best halves `gap`, if one narrows it. Returns the weight moved."""
    given = weights[heavy]
    taken = np.append(weights[light], 0.0) if may_move else weights[light]  # the 0 is "take nothing back"
    order = np.argsort(taken, kind="stable")
    above = np.searchsorted(taken[order], given - gap / 2)
    partners = order[np.clip([above - 1, above], 0, len(taken) - 1)]
    moved = given - taken[partners]
    side, position = np.unravel_index(np.abs(moved - gap / 2).argmin(), moved.shape)
    if not 0 < moved[side, position] < gap:
        return 0.0
    partner = partners[side, position]
    light.append(heavy.pop(position))
    if partner < len(light) - 1:
        heavy.append(light.pop(partner))
    return float(moved[side, position])
