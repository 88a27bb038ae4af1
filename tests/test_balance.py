import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from transformers import Qwen2Config

from benchmarks.ranks import RANK_COUNTS, simulate
from benchmarks.workloads import SHAPES
from spmd_rl import DataProto, balance
from spmd_rl.balance.plan import plan_ranks
from spmd_rl.balance.workload import Workload
from tests.support.jobs import on_ranks

LENGTHS = st.lists(st.integers(1, 100), min_size=1, max_size=40)


def padded(lengths):
    mask = torch.arange(max(lengths, default=1)) < torch.tensor(lengths, dtype=torch.long)[:, None]
    return TensorDict({"attention_mask": mask.long(), "row": torch.arange(len(lengths))}, [len(lengths)])


def loads(lengths, parts):
    assert sorted(itertools.chain(*parts)) == list(range(len(lengths)))
    return [sum(lengths[row] for row in part) for part in parts]


@given(LENGTHS, st.integers(100, 500), st.integers(0, 12))
def test_micro_batches_keep_the_budget_and_every_row(lengths, budget, least):
    batches, indices = balance.rearrange_micro_batches(padded(lengths), budget, min_num_micro_batch=least)
    assert max(loads(lengths, indices)) <= budget and len(batches) >= least
    assert [batch["row"].tolist() for batch in batches] == indices
    assert sum(map(bool, indices)) == min(len(batches), len(lengths))


@given(LENGTHS, st.integers(100, 500))
def test_restore_undoes_prepare(lengths, budget):
    data = DataProto(padded(lengths), {"name": [str(row) for row in range(len(lengths))]})
    batches, indices = balance.prepare_dynamic_batch(data, budget)
    rows = torch.tensor([int(name) for batch in batches for name in batch.non_tensor_batch["name"]])
    assert balance.restore_dynamic_batch(rows, indices).tolist() == list(range(len(lengths)))


def test_the_budget_is_a_hard_cap():
    assert len(balance.rearrange_micro_batches(padded([6] * 5), 10)[0]) == 5
    with pytest.raises(ValueError, match="11 tokens does not fit the budget of 10"):
        balance.rearrange_micro_batches(padded([11]), 10)


def test_the_fewest_micro_batches_are_nearly_always_found():
    rng, reached = random.Random(0), 0
    for _ in range(300):
        lengths = [rng.randint(50, 90) for _ in range(20)]
        reached += len(balance.rearrange_micro_batches(padded(lengths), 300)[0]) == -(-sum(lengths) // 300)
    assert reached >= 294


@given(LENGTHS, st.integers(1, 8), st.booleans())
def test_partitions_differ_by_less_than_a_row(lengths, k, equal_size):
    lengths = lengths * k
    random.Random(0).shuffle(lengths)
    parts = balance.get_seqlen_balanced_partitions(lengths, k, equal_size)
    totals = loads(lengths, parts)
    assert len(parts) == k and all(parts) and max(totals) - min(totals) <= max(lengths)
    assert not equal_size or len(set(map(len, parts))) == 1


@given(st.lists(st.integers(1, 100), min_size=3, max_size=7))
def test_partitions_are_close_to_the_best_by_brute_force(lengths):
    placements = itertools.product(range(3), repeat=len(lengths))
    best = min(np.bincount(placement, lengths).max() for placement in placements)
    assert max(loads(lengths, balance.get_seqlen_balanced_partitions(lengths, 3, False))) <= 1.15 * best


@given(st.lists(st.tuples(st.integers(1, 100), st.sampled_from("abcdefg")), min_size=1, max_size=40), st.data())
def test_groups_stay_together(rows, draw):
    lengths, uids = zip(*rows, strict=True)
    parts = balance.get_group_balanced_partitions(lengths, uids, draw.draw(st.integers(1, len(set(uids)))))
    assert all(loads(lengths, parts))
    assert sum(len({uids[row] for row in part}) for part in parts) == len(set(uids))


def test_small_helpers_and_impossible_requests():
    assert balance.get_reverse_idx([2, 0, 1]) == [1, 2, 0]
    assert (balance.ceildiv(7, 2), balance.ceildiv(8, 2)) == (4, 4)
    with pytest.raises(ValueError, match="equal size"):
        balance.get_seqlen_balanced_partitions([1, 2, 3], 2, True)
    with pytest.raises(ValueError, match="k_partitions"):
        balance.get_group_balanced_partitions([1, 2], ["a", "a"], 2)


def test_workload_counts_attention_from_the_models_shape():
    weights_per_layer = 2 * 1536 * 1536 + 2 * 1536 * 256 + 3 * 1536 * 8960 + 1536 * 151_936 / 28
    pairs = 8192 * 8192 / 2
    expected = (2 * weights_per_layer * 8192 + 4 * 1536 * pairs) / (2 * weights_per_layer)
    assert Workload.of_model(Qwen2Config(**SHAPES["1.5b"])).cost(8192) == pytest.approx(expected)


@given(st.lists(st.tuples(st.integers(1, 100), LENGTHS), min_size=1, max_size=6), st.integers(1, 9))
def test_a_plan_keeps_units_within_one_group_and_the_budget(groups, ranks):
    rows = np.array([(group, prompt, length) for group, (prompt, lengths) in enumerate(groups) for length in lengths])
    plan = plan_ranks(*rows.T, ranks, 200, Workload(0.01))
    for unit, tokens in enumerate(plan.tokens_of_unit):
        members = rows[plan.unit_of_row == unit]
        assert len(set(members[:, 0])) == 1
        assert tokens == members[0, 1] - 1 + members[:, 2].sum() <= 200


def test_a_group_is_split_only_where_that_pays():
    def units(groups, prompt, response):
        rows = np.repeat(np.arange(groups), 8), np.full(groups * 8, prompt), np.full(groups * 8, response)
        return len(plan_ranks(*rows, 2, 16384, Workload()).tokens_of_unit)

    assert (units(2, 10, 500), units(1, 10, 500), units(3, 2000, 10)) == (2, 2, 3)


@pytest.mark.parametrize("seed", range(3))
def test_many_ranks_are_balanced_and_each_receives_no_more_than_a_few_would(seed):
    outcomes = [simulate(ranks, 32, seed) for ranks in RANK_COUNTS]
    assert all(0 <= outcome.excess < 0.02 for outcome in outcomes)
    assert outcomes[-1].most_bytes < 1.2 * outcomes[0].most_bytes


def rearrange_on_ranks(ranks):
    lengths = [[6] * 5, [6], []][ranks.rank]
    _, agreed = balance.rearrange_micro_batches(padded(lengths), 10)
    _, alone = balance.rearrange_micro_batches(padded(lengths), 10, same_micro_num_in_dp=False)
    with pytest.raises(ValueError, match="budget of 10"):  # on all ranks, or the others would hang
        balance.rearrange_micro_batches(padded([11 if ranks.rank == 1 else 3]), 10)
    return sorted(map(len, agreed)), len(alone)


def test_ranks_agree_on_the_count():
    assert on_ranks(3, rearrange_on_ranks) == [([1] * 5, 5), ([0, 0, 0, 0, 1], 1), ([0] * 5, 0)]
