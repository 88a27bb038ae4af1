"""The part of test_balance.py that runs on ranks, which start sooner without that file's imports."""

import pytest
import torch
from tensordict import TensorDict

from spmd_rl import balance


def padded(lengths):
    mask = torch.arange(max(lengths, default=1)) < torch.tensor(lengths, dtype=torch.long)[:, None]
    return TensorDict({"attention_mask": mask.long(), "row": torch.arange(len(lengths))}, [len(lengths)])


def rearrange_on_ranks(ranks):
    lengths = [[6] * 5, [6], []][ranks.rank]
    _, agreed = balance.rearrange_micro_batches(padded(lengths), 10)
    _, alone = balance.rearrange_micro_batches(padded(lengths), 10, same_micro_num_in_dp=False)
    with pytest.raises(ValueError, match="budget of 10"):  # on all ranks, or the others would hang
        balance.rearrange_micro_batches(padded([11 if ranks.rank == 1 else 3]), 10)
    return sorted(map(len, agreed)), len(alone)
