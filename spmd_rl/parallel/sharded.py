"""Applies a function to a batch in parallel over ranks."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from spmd_rl.batch import DataProto


def map_sharded(fn: Callable[[DataProto], DataProto], data: DataProto) -> DataProto:
    """Every rank passes the same `data`, works on its share, and gets what `fn(data)` would give.

    A rank without rows does not call `fn`, so `fn` must not use collectives.
    """
    if not dist.is_initialized() or dist.get_world_size() == 1 or len(data) == 0:
        return fn(data)
    share = data.chunk(dist.get_world_size())[dist.get_rank()]
    outcome: Any = None
    failure = None
    try:
        outcome = _to_host(fn(share)) if len(share) else None
    except Exception as error:  # the other ranks must hear of it, or they would wait for ever
        failure = error
        outcome = f"{type(error).__name__}: {error}"
    outcomes: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(outcomes, outcome)
    if failure:
        raise failure
    for rank, other in enumerate(outcomes):
        if isinstance(other, str):
            raise RuntimeError(f"map_sharded: fn failed on rank {rank}: {other}")
    result = DataProto.concat([other[0] for other in outcomes if other])
    for name in outcomes[0][1]:
        result.batch[name] = result.batch[name].cuda()
    return result


def _to_host(result: DataProto) -> tuple[DataProto, list[str]]:
    """A pickled GPU tensor would be rebuilt on the sender's GPU, so note which ones to move back."""
    if not isinstance(result, DataProto):
        raise TypeError(f"fn must return a DataProto, not {type(result).__name__}")
    on_gpu = [name for name, tensor in result.batch.items() if tensor.is_cuda]
    batch = result.batch.cpu().apply(torch.Tensor.detach, filter_empty=False).clear_device_()
    return DataProto(batch, result.non_tensor_batch, result.meta_info), on_gpu
