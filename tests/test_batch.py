"""DataProto, padding and map_sharded."""

import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

from spmd_rl import DataProto, map_sharded
from spmd_rl.padding import compute_position_id_with_mask, pad_sequence_to_length
from tests.support.jobs import ROOT, on_ranks

ROWS = st.integers(0, 20)


def numbered(rows):
    ids = torch.arange(rows)
    columns = {"ids": torch.stack([ids, -ids], 1), "pairs": [[n, n] for n in range(rows)]}
    return DataProto.from_single_dict(columns, {"step": 3})


def numbers(data):
    """The rows' numbers, if tensors, objects and meta_info still agree."""
    found = data.batch["ids"][:, 0].tolist()
    assert data.non_tensor_batch["pairs"].tolist() == [[n, n] for n in found]
    assert (len(data), data.non_tensor_batch["pairs"].shape, data.meta_info) == (len(found), (len(found),), {"step": 3})
    return found


@given(ROWS, st.data())
def test_indexing_is_that_of_a_list(rows, draw):
    data, plain = numbered(rows), list(range(rows))
    part = draw.draw(st.slices(rows))
    assert numbers(data[part]) == plain[part]
    mask = draw.draw(st.lists(st.booleans(), min_size=rows, max_size=rows))
    assert numbers(data[torch.tensor(mask, dtype=torch.bool)]) == [n for n in plain if mask[n]]
    picks = draw.draw(st.lists(st.integers(-rows, rows - 1))) if rows else []
    assert numbers(data[picks]) == numbers(data[np.array(picks, dtype=int)]) == [plain[n] for n in picks]
    assert [numbers(data[n]) for n in picks] == [[plain[n]] for n in picks]


@given(ROWS, st.integers(1, 25))
def test_split_and_chunk_join_again(rows, count):
    data, plain = numbered(rows), list(range(rows))
    assert [numbers(part) for part in data.split(count)] == [plain[n : n + count] for n in range(0, rows, count)]
    assert [numbers(part) for part in data.chunk(count)] == [part.tolist() for part in np.array_split(plain, count)]
    assert numbers(DataProto.concat(data.chunk(count))) == plain


def test_constructors():
    assert len(DataProto(TensorDict({"a": torch.ones(3)}, [3]), meta_info={"k": 1})) == 3
    texts = DataProto.from_dict(non_tensors={"text": np.array(["a", "b", "c"])})
    assert texts.non_tensor_batch["text"].dtype == object
    assert DataProto.concat([texts[2], texts[:1]]).non_tensor_batch["text"].tolist() == ["c", "a"]


def test_misuse_is_refused():
    with pytest.raises(ValueError, match="differ in length"):
        DataProto.from_single_dict({"a": torch.ones(3), "b": np.ones(2)})
    with pytest.raises(ValueError, match="only some parts"):
        DataProto.concat([numbered(1), DataProto.from_dict({"ids": torch.ones(1, 2)})])
    with pytest.raises(IndexError):
        numbered(2)[2]


def test_padding():
    mask = torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 0, 0]])
    assert compute_position_id_with_mask(mask).tolist() == [[0, 0, 0, 1, 2], [0, 1, 2, 2, 2]]
    ids = torch.tensor([[5, 6]])
    assert pad_sequence_to_length(ids, 4, 9).tolist() == [[5, 6, 9, 9]]
    assert pad_sequence_to_length(ids, 3, 9, left_pad=True).tolist() == [[9, 5, 6]]
    assert pad_sequence_to_length(ids, 1, 9).tolist() == [[5, 6]]


def twice_the_odd_rows(data):
    odd = data[data.batch["ids"][:, 0] % 2 == 1]
    return odd[torch.arange(len(odd)).repeat_interleave(2)]


def map_on_ranks(ranks):
    seen = []

    def padded(data):
        seen.extend(numbers(data))
        return DataProto.from_dict({"ids": pad_sequence_to_length(data.batch["ids"], 3, 7)})

    results = {rows: map_sharded(twice_the_odd_rows, numbered(rows)) for rows in (0, 1, 2, 3, 8)}
    results["padded"] = map_sharded(padded, numbered(4)).batch["ids"].tolist(), seen
    with pytest.raises((ZeroDivisionError, RuntimeError)) as failure:
        map_sharded(lambda data: data[: 1 // (ranks.rank - 1)], numbered(3))
    return results | {"failure": str(failure.value)}


def test_map_sharded_on_three_ranks():
    for rank, results in enumerate(on_ranks(3, map_on_ranks)):
        for rows in (0, 1, 2, 3, 8):
            assert numbers(results[rows]) == [n for n in range(1, rows, 2) for _ in range(2)]
        assert results["padded"] == ([[n, -n, 7] for n in range(4)], [[0, 1], [2], [3]][rank])
        assert "by zero" in results["failure"] and (rank == 1 or "rank 1" in results["failure"])


def test_the_manuals_examples_run(model, tmp_path, monkeypatch):
    pages = (ROOT / "docs/python.md").read_text() + (ROOT / "README.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", pages, re.S)
    assert len(examples) == 7
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples).replace("HuggingFaceTB/SmolLM2-135M-Instruct", model), {"__name__": "__main__"})
    assert {path.parent.name for path in tmp_path.glob("checkpoints/*/*/model")} == {"first", "sums", "doubles"}
