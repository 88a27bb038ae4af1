"""Decodes with the attention of cascade.py, which reads a prefix that requests share once. For 0.5.17.

Prefill keeps SGLang's attention.
"""

from functools import partial
from typing import Any

import torch
import triton
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.mem_cache.radix_cache import RadixCache
from sglang.srt.model_executor.model_runner import ModelRunner

from spmd_rl.console import say
from spmd_rl.parallel.devices import is_hopper
from spmd_rl.rollout.backends.sglang.arguments import PLAIN_CACHES
from spmd_rl.rollout.backends.sglang.cascade import QUERIES, CascadeAttention

_UNKNOWN_SETTINGS = (
    *("speculative_algorithm", "enable_deterministic_inference", "enable_torch_compile"),
    *("enable_dp_attention", "enable_two_batch_overlap", "enable_pdmux"),
)


def install(burst: int) -> None:
    """Call it in the scheduler's process, before the scheduler starts."""
    start, prepare = ModelRunner.init_attention_backends, ScheduleBatch.prepare_for_decode

    def init_attention_backends(runner: Any) -> None:
        start(runner)
        if obstacle := _obstacle(runner):
            say(f"SGLang's own attention decodes, since {obstacle}")
            return
        [layer, *_], table = _layers(runner), runner.req_to_token_pool.req_to_token
        most = max(len(table), runner.max_decode_logits_rows())
        attention = CascadeAttention(layer.tp_q_head_num, layer.tp_k_head_num, most, table.device)
        runner.attn_backend.forward_decode = partial(_attend, attention, runner)
        runner.has_cascade_attention = True  # for burst_steps.py

        def prepare_for_decode(batch: Any) -> None:
            prepare(batch)
            is_tree = type(batch.tree_cache) is RadixCache
            nodes = [request.last_node if is_tree else None for request in batch.reqs]
            attention.plan(nodes, (batch.seq_lens_cpu + burst - 1).tolist())

        ScheduleBatch.prepare_for_decode = prepare_for_decode

    ModelRunner.init_attention_backends = init_attention_backends


def _obstacle(runner: Any) -> str | None:
    arguments, pool = runner.server_args, runner.token_to_kv_pool
    if not ((is_hopper(runner.device) and runner.dtype.itemsize == 2) or triton.knobs.runtime.interpret):
        return "ours needs Hopper and half precision"
    if name := next((name for name in _UNKNOWN_SETTINGS if getattr(arguments, name)), None):
        return f"{name} is set"
    backends = {runner.prefill_attention_backend_str, runner.decode_attention_backend_str}
    if backends not in ({"fa3"}, {"triton"}, {"torch_native"}):  # a pair of backends would pass ours by
        return f"its attention is {' and '.join(sorted(backends))}"
    if arguments.pp_size * arguments.dcp_size > 1 or not arguments.disable_overlap_schedule:
        return "ours needs each batch to be whole, and to end before the next is planned"
    if runner.model_config.hf_config.model_type not in PLAIN_CACHES or not all(map(_is_plain, _layers(runner))):
        return "this model's attention is not plain, or has unusual sizes"
    if type(pool) is not MHATokenToKVPool or pool.kv_cache_layout != "nhd" or pool.dtype != runner.dtype:
        return "its cache is quantised, or has another layout"
    return "its cache is in pages" if pool.page_size > 1 else None


def _layers(runner: Any) -> list[Any]:
    return [module for module in runner.model.modules() if isinstance(module, RadixAttention)]


def _is_plain(layer: Any) -> bool:
    has_usual_sizes = layer.head_dim in (32, 64, 128)
    has_usual_sizes &= layer.tp_q_head_num <= QUERIES * layer.tp_k_head_num
    return has_usual_sizes and layer.sliding_window_size < 0 and not layer.logit_cap


def _attend(
    attention: CascadeAttention, runner: Any, q: Any, k: Any, v: Any, layer: Any, batch: Any, save_kv_cache: bool = True
) -> torch.Tensor:
    pool = runner.token_to_kv_pool
    if save_kv_cache:
        pool.set_kv_buffer(layer, batch.out_cache_loc, k, v)
    queries, requests = q.view(len(q), -1, layer.head_dim), (batch.req_pool_indices, batch.seq_lens)
    table = runner.req_to_token_pool.req_to_token
    return attention(queries, pool.get_kv_buffer(layer.layer_id), table, requests, layer.scaling)
