"""Decides which rank trains which rows of one optimizer step. Pure: all ranks derive the same plan."""

import math
from dataclasses import dataclass

import numpy as np

from spmd_rl.balance.partition import partition
from spmd_rl.balance.workload import Workload

_GOOD_ENOUGH = 1.01
# A unit's largest cost without its prefix, as a share of an even load. Finer units balance better, but repeat more.
_UNIT_SHARES = (math.inf, 1.0, 0.5, 0.25, 0.1, 0.0)


@dataclass(frozen=True)
class Plan:
    """Where each row goes. A unit is rows that are computed as one prefix tree, on one rank and in one micro-batch."""

    unit_of_row: np.ndarray
    rank_of_unit: np.ndarray
    tokens_of_unit: np.ndarray
    load_of_rank: np.ndarray


def plan_ranks(
    groups: np.ndarray, lengths: np.ndarray, shared: np.ndarray, ranks: int, budget: int, workload: Workload
) -> Plan:
    """Cuts groups into units, only to fit or where that pays, and deals the units to ranks.

    A group's rows are adjacent, and each has `shared` of its tokens in common with the row before, 0 for the first.
    """
    is_first = np.diff(groups, prepend=groups[:1] - 1) != 0
    prefixes = np.where(is_first, np.roll(shared, -1), shared).astype(np.int64)  # paid by a row that starts a unit
    suffixes = lengths - prefixes
    prefix_costs = workload.cost(prefixes)
    costs = workload.cost(suffixes, prefixes)
    even_load = (prefix_costs[is_first].sum() + costs.sum()) / ranks
    best: Plan | None = None
    for share in _UNIT_SHARES:
        limit = share * even_load if even_load else 0
        starts = _cut_units(is_first, budget - prefixes, suffixes, limit, costs)
        units = np.cumsum(starts) - 1
        unit_costs = prefix_costs[starts] + np.bincount(units, costs)
        if best and unit_costs.sum() / ranks >= best.load_of_rank.max():
            break  # the repeated prefixes alone now cost more than the imbalance
        if best and np.array_equal(units, best.unit_of_row):
            continue
        tokens = prefixes[starts] + np.bincount(units, suffixes).astype(np.int64)
        plan = _assign(units, tokens, unit_costs, ranks)
        if best is None or plan.load_of_rank.max() < best.load_of_rank.max():
            best = plan
        if best.load_of_rank.max() <= _GOOD_ENOUGH * even_load:
            break
    assert best is not None
    return best


def _cut_units(
    is_first: np.ndarray, token_room: np.ndarray, tokens: np.ndarray, most_cost: float, costs: np.ndarray
) -> np.ndarray:
    """Marks the rows that start a unit: a group's first, and any that would overfill the one before."""
    starts = []
    tokens_left = cost_left = 0.0
    columns = (column.tolist() for column in (is_first, token_room, tokens, costs))
    for first, room, size, cost in zip(*columns, strict=True):
        starts.append(first or size > tokens_left or cost > cost_left)
        tokens_left = (room if starts[-1] else tokens_left) - size
        cost_left = (most_cost if starts[-1] else cost_left) - cost
    return np.array(starts, dtype=bool)


def _assign(units: np.ndarray, tokens: np.ndarray, costs: np.ndarray, ranks: int) -> Plan:
    rank_of_unit = np.zeros(len(costs), dtype=np.int64)
    for rank, part in enumerate(partition(costs, ranks)):
        rank_of_unit[part] = rank
    return Plan(units, rank_of_unit, tokens, np.bincount(rank_of_unit, costs, minlength=ranks))
