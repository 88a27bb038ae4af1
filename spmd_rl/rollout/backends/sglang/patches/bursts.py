"""Decodes several tokens between visits to the scheduler's Python, so that a slow host matters less. For 0.5.17.

All requests of a batch take the same number of steps. One that ends early keeps only the tokens up to its end, as
earliest_end.py finds it, and gives back the KV slots of the others.
"""

from operator import attrgetter
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.overlap_utils import RelayPayload, resolve_forward_inputs
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache.common import evict_from_tree_cache, release_kv_cache
from sglang.srt.mem_cache.radix_cache import RadixCache
from sglang.srt.model_executor.forward_batch_info import ForwardBatch

from spmd_rl.console import say_here
from spmd_rl.rollout.backends.sglang.arguments import SPARE_POSITIONS


class _Burst(NamedTuple):
    tokens: list[list[int]]  # by request
    log_probs: list[list[float]]  # empty if no request wants them
    slots: torch.Tensor  # [request, step]: the KV slots of all but the first step, which SGLang has given its own


def install(most_steps: int) -> None:
    """Call it in the scheduler's process, before the scheduler starts."""
    loop, run, process = Scheduler.event_loop_normal, Scheduler.run_batch, Scheduler.process_batch_result

    def event_loop(scheduler: Any) -> None:
        if obstacle := _obstacle(scheduler):
            say_here(f"warning: SGLang decodes one token at a time, since {obstacle}. Set rollout.decode_steps=1")
        else:
            Scheduler.run_batch, Scheduler.process_batch_result = run_batch, process_batch_result
        loop(scheduler)

    def run_batch(scheduler: Any, batch: Any, *others: Any) -> Any:
        steps = _steps(scheduler, batch, most_steps)
        return _decode(scheduler, batch, steps) if steps > 1 else run(scheduler, batch, *others)

    def process_batch_result(scheduler: Any, batch: Any, result: Any) -> None:
        (_deliver if isinstance(result, _Burst) else process)(scheduler, batch, result)

    Scheduler.event_loop_normal = event_loop


def _obstacle(scheduler: Any) -> str | None:
    if type(scheduler.tree_cache) is not RadixCache or scheduler.token_to_kv_pool_allocator.page_size > 1:
        return "this model's cache is not a plain one with a slot for each token"
    # FlashInfer plans each step in one buffer on the host, which a later step would overwrite before the GPU read it.
    backend = scheduler.server_args.decode_attention_backend or scheduler.server_args.attention_backend
    if backend not in ("fa3", "triton", "torch_native", "intel_amx"):
        return f"its attention is {backend}"
    if scheduler.server_args.enable_dp_attention:
        return "its shards have batches of their own"
    if scheduler.model_config.is_multimodal:
        return "this model reads images"
    if not scheduler.spec_algorithm.is_none():
        return "it speculates"
    if scheduler.server_args.enable_return_routed_experts:
        return "it records the experts of each"
    return None


def _steps(scheduler: Any, batch: Any, most: int) -> int:
    """As many as some request needs, and as the context and the KV cache have room for."""
    if not batch.forward_mode.is_decode() or batch.sampling_info.penalizer_orchestrator.is_required:
        return 1
    if any(request.return_sampling_mask for request in batch.reqs):
        return 1
    wanted = max(request.sampling_params.max_new_tokens - len(request.output_ids) for request in batch.reqs)
    positions = scheduler.model_config.context_len - SPARE_POSITIONS - int(batch.seq_lens_cpu.max()) + 1
    steps = min(most, wanted, positions)
    evict_from_tree_cache(scheduler.tree_cache, len(batch.reqs) * (steps - 1))
    return min(steps, 1 + scheduler.token_to_kv_pool_allocator.available_size() // len(batch.reqs))


def _decode(scheduler: Any, batch: Any, steps: int) -> _Burst:
    """Queues all the steps on the device, and waits for it only in the end."""
    runner = scheduler.tp_worker.model_runner
    scheduler.forward_ct += 1  # SGLang's watchdog reads it
    resolve_forward_inputs(batch, scheduler.future_map)
    inputs = ForwardBatch.init_new(batch, runner, return_hidden_states_before_norm=False)
    slots = _reserve_slots(scheduler, batch, steps - 1)
    output, is_graph = attrgetter("logits_output", "can_run_graph")(runner.forward(inputs))
    needs_no_planning = is_graph and runner.device == "cuda" and hasattr(runner, "has_cascade_attention")
    tokens: list[torch.Tensor] = []
    log_probs = []
    for step in range(steps):
        if step:
            output = (_replay if needs_no_planning else _forward)(runner, inputs, tokens[-1], slots[step - 1])
        tokens.append(runner.sample(output, inputs).long())
        log_probs.append(output.next_token_logprobs)
    for name in ("seq_lens", "seq_lens_cpu", "orig_seq_lens"):
        setattr(batch, name, getattr(batch, name) + (steps - 1))
    batch.input_ids = batch.seq_lens_sum = None
    scheduler.future_map.stash(batch.req_pool_indices, RelayPayload(bonus_tokens=tokens[-1]))
    by_request = torch.stack(log_probs, 1).tolist() if batch.return_logprob else []
    return _Burst(torch.stack(tokens, 1).tolist(), by_request, slots.T)


def _reserve_slots(scheduler: Any, batch: Any, steps: int) -> torch.Tensor:
    slots = scheduler.token_to_kv_pool_allocator.alloc(steps * len(batch.reqs)).view(steps, -1)
    positions = batch.seq_lens + torch.arange(steps, device=slots.device)[:, None]
    batch.req_to_token_pool.req_to_token[batch.req_pool_indices, positions] = slots.int()
    return slots


def _forward(runner: Any, inputs: Any, tokens: torch.Tensor, slots: torch.Tensor) -> Any:
    inputs.input_ids = tokens
    inputs.out_cache_loc = slots
    for name in ("positions", "seq_lens", "seq_lens_cpu"):
        setattr(inputs, name, getattr(inputs, name) + 1)  # not in place: the batch shares these
    if inputs.seq_lens_sum is not None:
        inputs.seq_lens_sum += len(tokens)
    return runner.forward(inputs).logits_output


def _replay(runner: Any, inputs: Any, tokens: torch.Tensor, slots: torch.Tensor) -> Any:
    """Runs the last step's CUDA graph again, with its inputs moved on in place: our attention's plan still holds."""
    graphs, size = runner.decode_cuda_graph_runner, len(tokens)
    held = graphs.buffers
    torch._foreach_copy_([held.input_ids[:size], held.out_cache_loc[:size]], [tokens, slots])
    held.positions[:size] += 1
    held.seq_lens[:size] += 1
    with graphs.backend.replay_session():
        return LogitsProcessorOutput(graphs.backend.replay(graphs._replay_graph_key, inputs).next_token_logits[:size])


def _deliver(scheduler: Any, batch: Any, burst: _Burst) -> None:
    allocator = scheduler.token_to_kv_pool_allocator
    allocator.free_group_begin()
    for row, request in enumerate(batch.reqs):
        kept = _append(request, burst.tokens[row])
        request.kv_committed_len += kept - 1
        request.kv.kv_allocated_len += kept - 1
        if request.return_logprob:
            request.logprob.output_token_logprobs_val.extend(burst.log_probs[row][:kept])
            request.logprob.output_token_logprobs_idx.extend(burst.tokens[row][:kept])
        if request.finished():
            allocator.free(burst.slots[row, kept - 1 :])
            release_kv_cache(request, scheduler.tree_cache)
    scheduler.output_streamer.stream_output(batch.reqs, batch.return_logprob)
    allocator.free_group_end()


def _append(request: Any, tokens: list[int]) -> int:
    """Adds the tokens up to the request's end, and returns their number."""
    before = len(request.output_ids)
    request.output_ids.extend(tokens)
    request.update_finish_state(len(tokens))
    del request.output_ids[request.finished_len or len(request.output_ids) :]
    return len(request.output_ids) - before
