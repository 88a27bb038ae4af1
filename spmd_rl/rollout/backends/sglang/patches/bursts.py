"""Decodes several tokens between visits to the scheduler's Python, so that a slow host matters less. For 0.5.17.

All requests of a batch take the same number of steps. A burst is queued before the one ahead of it is read, so the GPU
works during the scheduler's turn. A request that ends keeps only the tokens up to its end, as earliest_end.py finds
it, and gives back the KV slots of the others. All is on one stream, so nothing can reuse those too early.
"""

from typing import Any

from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache.common import evict_from_tree_cache, release_kv_cache
from sglang.srt.mem_cache.radix_cache import RadixCache

from spmd_rl.console import say_here
from spmd_rl.rollout.backends.sglang.arguments import SPARE_POSITIONS
from spmd_rl.rollout.backends.sglang.patches.burst_steps import Burst, queue_burst


def install(most_steps: int) -> None:
    """Call it in the scheduler's process, before the scheduler starts."""
    loop = Scheduler.event_loop_normal

    def event_loop(scheduler: Any) -> None:
        if obstacle := _obstacle(scheduler):
            say_here(f"warning: SGLang decodes one token at a time, since {obstacle}. Set rollout.decode_steps=1")
        else:
            bursts = _Bursts(scheduler, most_steps)
            for name in ("update_running_batch", "run_batch", "process_batch_result"):
                setattr(scheduler, name, getattr(bursts, name))
        loop(scheduler)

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


class _Bursts:
    """Stands in for three of the scheduler's methods, which its loop calls in this order."""

    def __init__(self, scheduler: Any, most_steps: int) -> None:
        self._scheduler = scheduler
        self._most_steps = most_steps
        self._steps = 0  # of the next decode batch
        self._unread: Burst | None = None
        # With these, a prefill takes over running requests, and needs all of their tokens.
        self._runs_ahead = not (scheduler.is_mixed_chunk or scheduler.enable_priority_preemption)

    def update_running_batch(self, batch: Any) -> Any:
        self._steps = _steps(self._scheduler, batch, self._most_steps)
        if self._steps < 2:  # SGLang's own step, its retractions and its idle checks need all tokens too
            self._read()
            self._steps = _steps(self._scheduler, batch, self._most_steps)
        return Scheduler.update_running_batch(self._scheduler, batch)

    def run_batch(self, batch: Any) -> Any:
        if batch.forward_mode.is_decode() and self._steps > 1:
            return queue_burst(self._scheduler, batch, self._steps)
        return Scheduler.run_batch(self._scheduler, batch)

    def process_batch_result(self, batch: Any, result: Any) -> None:
        self._read()
        if isinstance(result, Burst):
            self._unread = result
        else:
            Scheduler.process_batch_result(self._scheduler, batch, result)
        if not self._runs_ahead:
            self._read()

    def _read(self) -> None:
        if self._unread:
            _deliver(self._scheduler, self._unread)
        self._unread = None


def _steps(scheduler: Any, batch: Any, most: int) -> int:
    """As many as some request needs, and as the context and the KV cache have room for."""
    running = [request for request in batch.reqs if not request.finished()]
    needs_each_token = batch.sampling_info.penalizer_orchestrator.is_required
    if not running or needs_each_token or any(request.return_sampling_mask for request in running):
        return 0
    wanted = max(request.sampling_params.max_new_tokens - _sampled(request) for request in running)
    longest = max(request.kv_committed_len for request in running)
    steps = min(most, wanted, scheduler.model_config.context_len - SPARE_POSITIONS - longest)
    evict_from_tree_cache(scheduler.tree_cache, len(running) * steps)
    return min(steps, scheduler.token_to_kv_pool_allocator.available_size() // len(running))


def _sampled(request: Any) -> int:
    """Its tokens, unread ones included. The last is not yet in the cache."""
    return request.kv_committed_len + 1 - len(request.origin_input_ids)


def _deliver(scheduler: Any, burst: Burst) -> None:
    tokens, log_probs = burst.read()
    running = {row: request for row, request in enumerate(burst.requests) if not request.finished()}
    scheduler.token_to_kv_pool_allocator.free_group_begin()
    for row, request in running.items():
        kept = _append(request, tokens[row])
        if request.return_logprob:
            request.logprob.output_token_logprobs_val.extend(log_probs[row][:kept])
            request.logprob.output_token_logprobs_idx.extend(tokens[row][:kept])
        if request.finished():
            _release(scheduler, request)
    scheduler.output_streamer.stream_output(list(running.values()), bool(log_probs))
    scheduler.token_to_kv_pool_allocator.free_group_end()


def _append(request: Any, tokens: list[int]) -> int:
    """Adds the tokens up to the request's end, and returns their number."""
    before = len(request.output_ids)
    request.output_ids.extend(tokens)
    request.update_finish_state(len(tokens))
    del request.output_ids[request.finished_len or len(request.output_ids) :]
    return len(request.output_ids) - before


def _release(scheduler: Any, request: Any) -> None:
    """Frees the slots past its end, in this burst and the next. SGLang keeps the others as a prefix."""
    used = len(request.origin_input_ids) + len(request.output_ids) - 1
    slots = scheduler.req_to_token_pool.req_to_token[request.req_pool_idx]
    scheduler.token_to_kv_pool_allocator.free(slots[used : request.kv_committed_len])
    request.kv_committed_len = request.kv.kv_allocated_len = used
    release_kv_cache(request, scheduler.tree_cache)
