"""Decides which rank trains which samples of one optimizer step. Pure: all ranks derive the same plan."""

import math
from dataclasses import dataclass

import numpy as np

from spmd_rl.balance.partition import partition
from spmd_rl.balance.workload import Workload

_GOOD_ENOUGH = 1.01
# A unit's largest cost without its prompt, as a share of an even load. Finer units balance better, but repeat prompts.
_UNIT_SHARES = (math.inf, 1.0, 0.5, 0.25, 0.1, 0.0)


@dataclass(frozen=True)
class Plan:
    """A unit is samples that share one computation of their prompt, and so one rank and micro-batch."""

    unit_of_sample: np.ndarray
    rank_of_unit: np.ndarray
    tokens_of_unit: np.ndarray
    load_of_rank: np.ndarray


def plan_ranks(
    groups: np.ndarray,
    prompt_lengths: np.ndarray,
    response_lengths: np.ndarray,
    ranks: int,
    budget: int,
    workload: Workload,
) -> Plan:
    """Samples with one `groups` value must be adjacent. A group is split only to fit, or where that pays."""
    # A response's last token is never an input, and the prompt's last token is computed with each response.
    prefixes = prompt_lengths.astype(np.int64) - 1
    prefix_costs, costs = workload.cost(prefixes), workload.cost(response_lengths, prefixes)
    is_first = np.diff(groups, prepend=groups[:1] - 1) != 0
    even_load = (prefix_costs[is_first].sum() + costs.sum()) / ranks
    best: Plan | None = None
    for share in _UNIT_SHARES:
        limit = share * even_load if even_load else 0
        starts = _cut_units(is_first, budget - prefixes, response_lengths, limit, costs)
        units = np.cumsum(starts) - 1
        unit_costs = prefix_costs[starts] + np.bincount(units, costs)
        if best and unit_costs.sum() / ranks >= best.load_of_rank.max():
            break  # the repeated prompts alone now cost more than the imbalance
        if best and np.array_equal(units, best.unit_of_sample):
            continue
        tokens = prefixes[starts] + np.bincount(units, response_lengths).astype(np.int64)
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
    """Marks the samples that start a unit: a group's first, and any that would overfill the one before."""
    starts = []
    used_tokens = used_cost = 0
    columns = (column.tolist() for column in (is_first, token_room, tokens, costs))
    for first, most_tokens, size, cost in zip(*columns, strict=True):
        used_tokens += size
        used_cost += cost
        starts.append(first or used_tokens > most_tokens or used_cost > most_cost)
        if starts[-1]:
            used_tokens, used_cost = size, cost
    return np.array(starts, dtype=bool)


def _assign(units: np.ndarray, tokens: np.ndarray, costs: np.ndarray, ranks: int) -> Plan:
    rank_of_unit = np.zeros(len(costs), dtype=np.int64)
    for rank, part in enumerate(partition(costs, ranks)):
        rank_of_unit[part] = rank
    return Plan(units, rank_of_unit, tokens, np.bincount(rank_of_unit, costs, minlength=ranks))
