"""The token budget of a micro-batch, where the user sets none."""

import numpy as np
import torch

from spmd_rl.engine.memory.footprint import Footprint
from spmd_rl.engine.packing import pack
from spmd_rl.engine.sharded_model import ShardedModel
from spmd_rl.parallel.rendezvous import ranks_per_gpu

_ON_CPU = 2048
_MOST, _STEP = 65536, 1024  # more is no faster; whole steps keep a restarted run's budget the same
_LARGEST_PROBE, _PROBE_LENGTH = 16384, 128
_USABLE_SHARE = 0.85  # the allocator's blocks never fit exactly
_HEAD_BYTES = 3 << 30


def token_budget(model: ShardedModel, longest: int) -> int:
    """Per rank. Call it on all trainers, while the engine holds what it will hold during updates."""
    least = -(-longest // model.trainers.sp_group.size)
    if model.device.type != "cuda" or model.packing_obstacle:
        return max(least, _ON_CPU)
    with model.on_device():
        # Kernels are tuned to the first size that they see. So a small eager probe finds a large size that is safe.
        with torch.compiler.set_stance("force_eager"):
            safe = _tokens_that_fit(model, _STEP, longest)
        return max(least, _tokens_that_fit(model, min(max(safe, _STEP), _LARGEST_PROBE), longest))


def tokens_within(free: float, kept_per_token: float, footprint: Footprint, shards: int, keeps_gathered: bool) -> int:
    """The largest micro-batch for so many free bytes."""
    fixed = footprint.gradients(shards) + footprint.cast_weights(keeps_gathered) + footprint.reduction + _HEAD_BYTES
    tokens = (free * _USABLE_SHARE - fixed) / (kept_per_token + footprint.layer_backward)
    return min(_MOST, int(tokens) // _STEP * _STEP)


def _tokens_that_fit(model: ShardedModel, probe_tokens: int, longest: int) -> int:
    """Measures what a forward keeps, and what is free."""
    length, trainers = min(_PROBE_LENGTH, longest // 2), model.trainers
    half = probe_tokens // (4 * length)
    more, fewer = (_kept_bytes(model, count * trainers.sp_group.size, length) for count in (2 * half, half))
    kept = max(0, more - fewer) / (half * (2 * length - 1))
    torch.cuda.empty_cache()
    trainers.everyone.barrier()
    free = torch.cuda.mem_get_info()[0] / ranks_per_gpu()
    tokens = tokens_within(free, kept, Footprint.of(model.model), trainers.shards.size, model.keeps_gathered)
    return min(trainers.everyone.gather(tokens))


def _kept_bytes(model: ShardedModel, sequences: int, length: int) -> int:
    if not model.parameters:  # a frozen model keeps nothing
        return 0
    ids, trained = [np.zeros(length, int)] * sequences, [np.ones(length, bool)] * sequences
    before = torch.cuda.memory_allocated()
    outputs = model.predict(pack(ids, ids, trained, range(sequences), model.device))
    kept = torch.cuda.memory_allocated() - before
    outputs[0].sum().backward()  # FSDP expects one
    model.model.zero_grad()
    return kept
