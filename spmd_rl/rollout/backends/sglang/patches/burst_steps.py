"""Queues a burst's steps on the device, without waiting for any. For 0.5.17."""

from operator import attrgetter
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.overlap_utils import RelayPayload, resolve_forward_inputs
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from torch import Tensor


class Burst(NamedTuple):
    requests: list[Any]
    tokens: Tensor  # (request, step), on its way to the host
    log_probs: Tensor  # empty if no request wants them
    arrived: Any  # an event

    def read(self) -> tuple[list[list[int]], list[list[float]]]:
        self.arrived.synchronize()
        return self.tokens.tolist(), self.log_probs.tolist()


def queue_burst(scheduler: Any, batch: Any, steps: int) -> Burst:
    """SGLang has prepared the batch for the first step. It is left as after the last."""
    runner = scheduler.tp_worker.model_runner
    scheduler.forward_ct += 1  # SGLang's watchdog reads it
    resolve_forward_inputs(batch, scheduler.future_map)
    inputs = ForwardBatch.init_new(batch, runner, return_hidden_states_before_norm=False)
    tokens, log_probs = _decode(runner, inputs, _reserve_slots(scheduler, batch, steps - 1))
    scheduler.future_map.stash(batch.req_pool_indices, RelayPayload(bonus_tokens=tokens[:, -1]))
    on_host = [each.to("cpu", non_blocking=True) for each in (tokens, log_probs)]
    arrived = scheduler.device_module.Event()
    arrived.record()
    _lengthen(batch, steps - 1)
    return Burst(list(batch.reqs), on_host[0], on_host[1], arrived)


def _reserve_slots(scheduler: Any, batch: Any, steps: int) -> Tensor:
    slots = scheduler.token_to_kv_pool_allocator.alloc(steps * len(batch.reqs)).view(steps, -1)
    positions = batch.seq_lens + torch.arange(steps, device=slots.device)[:, None]
    batch.req_to_token_pool.req_to_token[batch.req_pool_indices, positions] = slots.int()
    return slots


def _lengthen(batch: Any, steps: int) -> None:
    for name in ("seq_lens", "seq_lens_cpu", "orig_seq_lens"):
        setattr(batch, name, getattr(batch, name) + steps)
    batch.input_ids = batch.seq_lens_sum = None
    for request in batch.reqs:
        request.kv_committed_len += steps
        request.kv.kv_allocated_len += steps


def _decode(runner: Any, inputs: Any, slots: Tensor) -> tuple[Tensor, Tensor]:
    """`slots` has the KV slots of each step but the first."""
    output, is_graph = attrgetter("logits_output", "can_run_graph")(runner.forward(inputs))
    needs_no_planning = is_graph and runner.device == "cuda" and hasattr(runner, "has_cascade_attention")
    tokens: list[Tensor] = []
    log_probs = []
    for step in range(1 + len(slots)):
        if step:
            output = (_replay if needs_no_planning else _forward)(runner, inputs, tokens[-1], slots[step - 1])
        tokens.append(runner.sample(output, inputs).long())
        log_probs.append(output.next_token_logprobs)
    return torch.stack(tokens, 1), torch.stack(log_probs, 1) if inputs.return_logprob else torch.empty(0)


def _forward(runner: Any, inputs: Any, tokens: Tensor, slots: Tensor) -> Any:
    inputs.input_ids = tokens
    inputs.out_cache_loc = slots
    for name in ("positions", "seq_lens", "seq_lens_cpu"):
        setattr(inputs, name, getattr(inputs, name) + 1)  # not in place: the batch shares these
    if inputs.seq_lens_sum is not None:
        inputs.seq_lens_sum += len(tokens)
    return runner.forward(inputs).logits_output


def _replay(runner: Any, inputs: Any, tokens: Tensor, slots: Tensor) -> Any:
    """Runs the last step's CUDA graph again, with its inputs moved on in place: our attention's plan still holds."""
    graphs, size = runner.decode_cuda_graph_runner, len(tokens)
    held = graphs.buffers
    torch._foreach_copy_([held.input_ids[:size], held.out_cache_loc[:size]], [tokens, slots])
    held.positions[:size] += 1
    held.seq_lens[:size] += 1
    with graphs.backend.replay_session():
        return LogitsProcessorOutput(graphs.backend.replay(graphs._replay_graph_key, inputs).next_token_logits[:size])
