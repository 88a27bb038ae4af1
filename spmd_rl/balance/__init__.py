"""Spreads sequences evenly over ranks and micro-batches. Training uses distribute.py; users get these helpers."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist
from tensordict import TensorDict

from spmd_rl.balance.bins import agreed_bins, ceildiv
from spmd_rl.balance.partition import get_group_balanced_partitions, get_seqlen_balanced_partitions
from spmd_rl.batch import DataProto

__all__ = [
    "ceildiv",
    "get_group_balanced_partitions",
    "get_reverse_idx",
    "get_seqlen_balanced_partitions",
    "prepare_dynamic_batch",
    "rearrange_micro_batches",
    "restore_dynamic_batch",
]


def get_reverse_idx(indices: Sequence[int]) -> list[int]:
    """The inverse of a permutation."""
    if sorted(indices) != list(range(len(indices))):
        raise ValueError(f"indices must hold each of 0 to {len(indices) - 1} once")
    return np.argsort(indices).tolist()


def rearrange_micro_batches(
    batch: TensorDict,
    max_token_len: int,
    dp_group: dist.ProcessGroup | None = None,
    same_micro_num_in_dp: bool = True,
    min_num_micro_batch: int | None = None,
) -> tuple[list[TensorDict], list[list[int]]]:
    """Returns micro-batches of at most `max_token_len` unmasked tokens, and the rows in each."""
    if "attention_mask" not in batch:
        raise ValueError("the batch needs an attention_mask, to count each row's tokens")
    sizes = batch["attention_mask"].ne(0).sum(-1).cpu().numpy()
    group = (dp_group or dist.group.WORLD) if same_micro_num_in_dp and dist.is_initialized() else None
    indices = agreed_bins(sizes, max_token_len, group, min_num_micro_batch or 0)
    return [batch[torch.tensor(rows, dtype=torch.long)] for rows in indices], indices


def prepare_dynamic_batch(data: DataProto, max_token_len: int) -> tuple[list[DataProto], list[list[int]]]:
    _, indices = rearrange_micro_batches(data.batch, max_token_len)
    return [data[rows] for rows in indices], indices


def restore_dynamic_batch(tensor: torch.Tensor, indices: Sequence[Sequence[int]]) -> torch.Tensor:
    """Puts the micro-batches' concatenated results back in the batch's order."""
    order = get_reverse_idx([row for rows in indices for row in rows])
    if len(order) != len(tensor):
        raise ValueError(f"{len(tensor)} rows, but {len(order)} indices")
    return tensor[torch.tensor(order, dtype=torch.long)]
