"""Spreads sequences evenly over ranks and micro-batches."""

from spmd_rl.balance.micro_batches import (
    ceildiv,
    get_reverse_idx,
    prepare_dynamic_batch,
    rearrange_micro_batches,
    restore_dynamic_batch,
)
from spmd_rl.balance.partition import get_group_balanced_partitions, get_seqlen_balanced_partitions

__all__ = [
    "ceildiv",
    "get_group_balanced_partitions",
    "get_reverse_idx",
    "get_seqlen_balanced_partitions",
    "prepare_dynamic_batch",
    "rearrange_micro_batches",
    "restore_dynamic_batch",
]
