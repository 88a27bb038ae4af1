"""The token budget of a micro-batch."""

from contextlib import ExitStack
from dataclasses import replace

import torch

from spmd_rl.config.schema import ActorConfig
from spmd_rl.console import say
from spmd_rl.engine.compiling import reporting_compilation
from spmd_rl.engine.memory.footprint import SPARE_BYTES, TOKEN_STEP, Footprint
from spmd_rl.engine.packing import dummy_row
from spmd_rl.engine.sharded_model import ShardedModel
from spmd_rl.errors import UsageError
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.parallel.rendezvous import ranks_per_gpu

_ON_CPU = 2048
_LARGEST_PROBE = 16384
_PROBE_LENGTH = 128
Activations = dict[ShardedModel, float]  # the bytes per token that each model's forward keeps
_limits = ExitStack()  # the allocator is the process's, so its limit outlasts a job


def check_budget(config: ActorConfig, longest: int) -> None:
    asked = config.ppo_max_token_len_per_gpu
    sp_size = config.ulysses_sequence_parallel_size
    if asked and asked * sp_size < longest:
        split = f" over {sp_size} ranks" if sp_size > 1 else ""
        raise UsageError(
            f"actor.ppo_max_token_len_per_gpu ({asked}) is below the longest allowed sequence ({longest}){split}. "
            "Raise it, or lower data.max_prompt_length or data.max_response_length"
        )


def measure_activations(config: ActorConfig, models: list[ShardedModel], longest: int, ranks: Ranks) -> Activations:
    """What `token_budget` needs. It also compiles the layers, so it is best done while the engine starts."""
    if config.ppo_max_token_len_per_gpu:
        return {}
    with ranks.status.phase("measure_memory"), reporting_compilation():
        return {model: _compiled_bytes_per_token(model, longest) if _is_measured(model) else 0 for model in models}


def token_budget(config: ActorConfig, activations: Activations, longest: int, ranks: Ranks) -> int:
    """The user's budget per rank, or else what fits. Call it on all ranks, with the engine as it is during updates."""
    if config.ppo_max_token_len_per_gpu:
        return config.ppo_max_token_len_per_gpu
    models = list(activations)
    with ranks.status.phase("measure_memory"):
        budget = ranks.gather(min((_budget(model, activations[model], longest) for model in models), default=0))[0]
    if models and all(map(_is_measured, models)) and budget > _least(models[0], longest):
        _keep_spare_memory(ranks.device)
    say(f"micro-batches hold up to {budget} tokens (actor.ppo_max_token_len_per_gpu)")
    return budget


def lift_memory_limit() -> None:
    _limits.close()


def _keep_spare_memory(device: torch.device) -> None:
    """Makes the allocator give back its cached blocks before it would fill the card."""
    free, size = torch.cuda.mem_get_info(device)
    share = (torch.cuda.memory_reserved(device) + (free - SPARE_BYTES) / ranks_per_gpu()) / size
    before = torch.cuda.get_per_process_memory_fraction(device)
    _limits.callback(torch.cuda.set_per_process_memory_fraction, before, device)
    torch.cuda.set_per_process_memory_fraction(min(share, before), device)


def _is_measured(model: ShardedModel) -> bool:
    return model.device.type == "cuda" and not model.packing_obstacle


def _least(model: ShardedModel, longest: int) -> int:
    return -(-longest // model.trainers.sp_group.size)


def _budget(model: ShardedModel, kept: float, longest: int) -> int:
    least = _least(model, longest)
    if not _is_measured(model):
        return max(least, _ON_CPU)
    with model.on_device():
        return max(least, _tokens_that_fit(model, kept))


def _compiled_bytes_per_token(model: ShardedModel, longest: int) -> float:
    with model.on_device():
        # Kernels are tuned to the first size that they see. So a small eager probe finds a large size that is safe.
        with torch.compiler.set_stance("force_eager"):
            safe = _tokens_that_fit(model, _bytes_per_token(model, TOKEN_STEP, longest))
        kept = _bytes_per_token(model, min(max(safe, TOKEN_STEP), _LARGEST_PROBE), longest)
    torch.cuda.empty_cache()
    return kept


def _bytes_per_token(model: ShardedModel, probe_tokens: int, longest: int) -> float:
    trainers = model.trainers
    length = min(_PROBE_LENGTH, longest // 2)
    half = probe_tokens // (4 * length)
    more, fewer = (_kept_bytes(model, count * trainers.sp_group.size, length) for count in (2 * half, half))
    return max(0, more - fewer) / (half * (2 * length - 1))


def _tokens_that_fit(model: ShardedModel, kept: float) -> int:
    trainers = model.trainers
    torch.cuda.empty_cache()
    trainers.everyone.barrier()
    free = torch.cuda.mem_get_info()[0] / ranks_per_gpu()
    footprint = replace(Footprint.of(model.model), shards=trainers.shards.size, keeps_gathered=model.keeps_gathered)
    return min(trainers.everyone.gather(footprint.token_budget(free, kept)))


def _kept_bytes(model: ShardedModel, sequences: int, length: int) -> int:
    if not model.parameters:  # a frozen model keeps nothing
        return 0
    before = torch.cuda.memory_allocated()
    # Equal tokens would all visit the same experts, and so one rank.
    outputs = model.predict(dummy_row(sequences, length, model.device, model.spec.config.vocab_size))
    kept = torch.cuda.memory_allocated() - before
    outputs[0].sum().backward()  # FSDP expects one
    model.model.zero_grad()
    return kept
