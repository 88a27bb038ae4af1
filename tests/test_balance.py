import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import Qwen2Config

from benchmarks.ranks import RANK_COUNTS, simulate
from benchmarks.workloads import SHAPES
from spmd_rl import DataProto, balance
from spmd_rl.balance.plan import plan_ranks
from spmd_rl.balance.tree import build_tree, shared_lengths
from spmd_rl.balance.workload import Workload
from spmd_rl.models.spec import ModelSpec
from tests.support.jobs import on_ranks
from tests.support.micro_batches import padded, rearrange_on_ranks

LENGTHS = st.lists(st.integers(1, 100), min_size=1, max_size=40)
# Few ids, so that prefixes, repeats and sequences inside others are common. 1 and 256 sort otherwise as bytes.
SEQUENCES = st.lists(st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=6), min_size=1, max_size=12)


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
    assert Workload.of_model(ModelSpec.of(Qwen2Config(**SHAPES["1.5b"]))).cost(8192) == pytest.approx(expected)


def arrays(sequences):
    return [np.array(ids, dtype=np.int32) for ids in sequences]


def trie_size(sequences):
    root = {}
    size = 0
    for ids in sequences:
        node = root
        for token in ids:
            size += token not in node
            node = node.setdefault(token, {})
    return size


@given(SEQUENCES)
def test_a_prefix_tree_has_one_place_for_each_node_of_a_trie(sequences):
    tree = build_tree(arrays(sequences))
    assert len(tree.token_ids) == trie_size(sequences)
    assert [tree.token_ids[path].tolist() for path in tree.paths] == sequences
    nodes = {
        (place, tuple(ids[: depth + 1]))
        for ids, path in zip(sequences, tree.paths, strict=True)
        for depth, place in enumerate(path.tolist())
    }
    assert len(nodes) == len(dict(nodes)) == len(tree.token_ids)  # no place stands for two prefixes


@given(SEQUENCES, st.booleans())
def test_segments_are_the_ends_of_paths_and_tile_the_tree(sequences, share_prefix):
    tree = build_tree(arrays(sequences), share_prefix)
    places = [place for row, added in tree.segments for place in tree.paths[row][-added:]]
    assert places == list(range(len(tree.token_ids)))


@given(SEQUENCES)
def test_without_sharing_every_token_has_its_own_place(sequences):
    tree = build_tree(arrays(sequences), share_prefix=False)
    assert sorted(np.concatenate(tree.paths)) == list(range(sum(map(len, sequences))))
    assert [tree.token_ids[path].tolist() for path in tree.paths] == sequences


@given(SEQUENCES)
def test_shared_lengths_are_common_prefixes_with_the_sequence_before(sequences):
    expected = [len(a) + len(b) - trie_size([a, b]) for a, b in itertools.pairwise(sequences)]
    assert shared_lengths(arrays(sequences)) == [0, *expected] and shared_lengths([]) == []


def plan_for(groups, prompts, responses, *arguments):
    """Responses that share only their prompt. A row's last token is only a target, so it is not computed."""
    shared = np.where(np.diff(groups, prepend=-1) == 0, prompts, 0)
    return plan_ranks(groups, prompts + responses - 1, shared, *arguments)


@given(st.lists(st.tuples(st.integers(1, 100), LENGTHS), min_size=1, max_size=6), st.integers(1, 9))
def test_a_plan_keeps_units_within_one_group_and_the_budget(groups, ranks):
    rows = np.array([(group, prompt, length) for group, (prompt, lengths) in enumerate(groups) for length in lengths])
    plan = plan_for(*rows.T, ranks, 200, Workload(0.01))
    for unit, tokens in enumerate(plan.tokens_of_unit):
        members = rows[plan.unit_of_row == unit]
        assert len(set(members[:, 0])) == 1
        assert tokens == members[0, 1] + (members[:, 2] - 1).sum() <= 200


@given(st.lists(SEQUENCES, min_size=1, max_size=3), st.integers(1, 4), st.integers(6, 30))
def test_a_units_planned_tokens_are_the_size_of_its_tree(groups, ranks, budget):
    groups = [sorted(arrays(group), key=np.ndarray.tobytes) for group in groups]
    rows = list(itertools.chain(*groups))
    numbers = np.repeat(np.arange(len(groups)), list(map(len, groups)))
    shared = np.concatenate(list(map(shared_lengths, groups)))
    plan = plan_ranks(numbers, np.array(list(map(len, rows))), shared, ranks, budget, Workload(0.01))
    for unit, tokens in enumerate(plan.tokens_of_unit):
        assert tokens == trie_size(itertools.compress(rows, plan.unit_of_row == unit)) <= budget


def test_a_group_is_split_only_where_that_pays():
    def units(groups, prompt, response):
        rows = np.repeat(np.arange(groups), 8), np.full(groups * 8, prompt), np.full(groups * 8, response)
        return len(plan_for(*rows, 2, 16384, Workload()).tokens_of_unit)

    assert (units(2, 10, 500), units(1, 10, 500), units(3, 2000, 10)) == (2, 2, 3)


@pytest.mark.parametrize("seed", range(3))
def test_many_ranks_are_balanced_and_each_receives_no_more_than_a_few_would(seed):
    outcomes = [simulate(ranks, 32, seed) for ranks in RANK_COUNTS]
    assert all(0 <= outcome.excess < 0.02 for outcome in outcomes)
    assert outcomes[-1].most_tokens < 1.2 * outcomes[0].most_tokens
    assert outcomes[-1].mean_bytes < 1.2 * outcomes[0].mean_bytes
    # A prompt travels with each of its rows, which the plan does not even out, so one draw of few ranks says little.
    assert outcomes[-1].most_bytes < 1.2 * max(simulate(RANK_COUNTS[0], 32, other).most_bytes for other in range(10))


def test_ranks_agree_on_the_count():
    assert on_ranks(3, rearrange_on_ranks) == [([1] * 5, 5), ([0, 0, 0, 0, 1], 1), ([0] * 5, 0)]
