"""Builds the CUDA kernels of SGLang's layers side by side, and says so. For 0.5.17.

SGLang builds each on its first call, one after the other, and each takes 10 to 40 s unless it is in the cache.
"""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from typing import Any

import torch
from sglang.kernels.jit.utils.compile import _jit_compile_context
from sglang.srt.model_executor import forward_batch_info
from sglang.srt.model_executor.model_runner import ModelRunner

from spmd_rl.console import say
from spmd_rl.rollout.backends.sglang.patches.few_tokens import MODELS

_CACHED_SECONDS = 3


def install() -> None:
    """Call it in the scheduler's process, before the scheduler starts."""
    capture = ModelRunner.init_cuda_graphs

    def init_cuda_graphs(runner: Any, *others: Any, **named: Any) -> None:
        if runner.device == "cuda" and type(runner.model).__name__ in MODELS:
            _build(_first_calls(runner))
        capture(runner, *others, **named)

    ModelRunner.init_cuda_graphs = init_cuda_graphs


def _first_calls(runner: Any) -> dict[str, Callable[[], Any]]:
    """On one token, which takes the cache's slot for padding."""
    layer = runner.model.model.layers[runner.model.model.start_layer]
    attention, zeros = layer.self_attn, partial(torch.zeros, 1, device="cuda", dtype=runner.dtype)
    zero, keys = zeros(dtype=torch.long), zeros(attention.num_kv_heads, attention.head_dim)
    return {
        "norm": partial(layer.input_layernorm, zeros(runner.model_config.hidden_size)),
        "activation": partial(layer.mlp.act_fn, zeros(256)),
        "rotation": partial(attention.rotary_emb, zero, zeros(attention.q_size), zeros(attention.kv_size)),
        "KV cache": partial(runner.token_to_kv_pool.set_kv_buffer, attention.attn, zero, keys, keys),
        "positions": partial(forward_batch_info.clamp_position, zero),
    }


def _build(calls: dict[str, Callable[[], Any]]) -> None:
    """A call that fails is left to SGLang, which makes it again if it needs it, and then reports the cause."""
    began = time.perf_counter()
    pool = ThreadPoolExecutor(len(calls), initializer=partial(torch.cuda.set_device, torch.cuda.current_device()))
    with _jit_compile_context(), pool:  # each build enters that too, and would unset its variable under the others
        builds = {pool.submit(torch.no_grad()(call)): name for name, call in calls.items()}
        if slow := sorted(map(builds.__getitem__, wait(builds, _CACHED_SECONDS).not_done)):
            say(f"compiling SGLang's kernels ({', '.join(slow)}), which later runs find in the cache")
    torch.cuda.synchronize()
    if slow:
        say(f"compiling SGLang's kernels took {time.perf_counter() - began:.0f} s")
