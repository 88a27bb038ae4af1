"""Decodes a small batch of Qwen2, Qwen3 or Llama with the kernels of thin.py. For 0.5.17.

The end of a rollout is a few long responses. SGLang's attention stays, and so does all of its code for larger batches.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
from sglang.srt.model_executor.forward_context import get_token_to_kv_pool
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.models.utils import apply_qk_norm

from spmd_rl.console import say
from spmd_rl.parallel.devices import is_hopper
from spmd_rl.rollout.backends.sglang import thin

MODELS = "Qwen2ForCausalLM", "Qwen3ForCausalLM", "LlamaForCausalLM"
_ROTARIES = "RotaryEmbedding", "Llama3RotaryEmbedding", "YaRNScalingRotaryEmbedding"
_UNKNOWN_SETTINGS = "speculative_algorithm", "enable_deterministic_inference", "enable_torch_compile", "cpu_offload_gb"


def install() -> None:
    """Call it in the scheduler's process, before the scheduler starts."""
    load = ModelRunner.load_model

    def load_model(runner: Any) -> None:
        load(runner)
        if runner.is_draft_worker or not (runner.device == "cuda" or triton.knobs.runtime.interpret):
            return
        if obstacle := _obstacle(runner):
            say(f"small batches are decoded by SGLang's own kernels, since {obstacle}")
        else:
            decoder = runner.model.model
            decoder.forward = partial(_forward, decoder, decoder.forward)

    ModelRunner.load_model = load_model


def _obstacle(runner: Any) -> str | None:
    arguments = runner.server_args
    if type(runner.model).__name__ not in MODELS:
        return "ours are for Qwen2, Qwen3 and Llama"
    if arguments.tp_size * arguments.pp_size > 1:
        return "the engine has several shards"
    if runner.model_config.quantization or arguments.kv_cache_dtype != "auto":
        return "it is quantised"
    if name := next((name for name in _UNKNOWN_SETTINGS if getattr(arguments, name)), None):
        return f"{name} is set"
    backend = arguments.decode_attention_backend or arguments.attention_backend
    if backend not in ("fa3", "triton", "torch_native"):
        return f"its attention is {backend}"
    suits = is_hopper(runner.device) and runner.dtype == torch.bfloat16 and not arguments.disable_cuda_graph
    if runner.device == "cuda" and not suits:
        return "ours need Hopper, CUDA graphs and bfloat16"
    return None if _has_usual_shape(runner.model.model) else "this model has unusual sizes or rotary positions"


def _has_usual_shape(decoder: Any) -> bool:
    attention = decoder.layers[0].self_attn
    rotary = attention.rotary_emb
    sizes = [size for weight in decoder.layers[0].parameters() if weight.ndim == 2 for size in weight.shape]
    is_known = type(rotary).__name__ in _ROTARIES and rotary.is_neox_style and rotary.rotary_dim == attention.head_dim
    return is_known and all(size % 64 == 0 for size in sizes) and not hasattr(decoder.config, "scale_emb")


def _forward(
    decoder: Any, stock: Callable[..., Any], ids: Any, positions: Any, batch: Any, *others: Any, **named: Any
) -> Any:
    if not batch.forward_mode.is_decode() or len(ids) > thin.MOST_TOKENS:
        return stock(ids, positions, batch, *others, **named)
    hidden = decoder.embed_tokens(ids)
    first, *norms = (*(layer.input_layernorm for layer in decoder.layers), decoder.norm)
    normed = thin.Normed(first(hidden))
    for layer, next_norm in zip(decoder.layers, norms, strict=True):
        attended = _attend(layer.self_attn, normed, positions, batch)
        normed = thin.add_product(attended, layer.self_attn.o_proj, hidden, layer.post_attention_layernorm)
        gated = thin.gated_product(normed, layer.mlp.gate_up_proj)
        normed = thin.add_product(gated, layer.mlp.down_proj, hidden, next_norm)
    return decoder.norm(hidden)


def _attend(attention: Any, normed: thin.Normed, positions: torch.Tensor, batch: Any) -> torch.Tensor:
    inputs = normed, attention.qkv_proj
    cache = get_token_to_kv_pool().get_kv_buffer(attention.attn.layer_id)
    has_norms = hasattr(attention, "q_norm")  # which need a whole head, and no one program has that
    if not has_norms and all(each.ndim == 3 and each.is_contiguous() for each in cache):
        turns = attention.rotary_emb.cos_sin_cache
        q = thin.rotated_product(*inputs, turns, positions, (*cache, batch.out_cache_loc))
        return attention.attn(q, None, None, batch, save_kv_cache=False)
    q, k, v = thin.plain_product(*inputs).split([attention.q_size, attention.kv_size, attention.kv_size], dim=-1)
    if has_norms:
        q, k = apply_qk_norm(q, k, attention.q_norm, attention.k_norm, attention.head_dim)
    return attention.attn(*attention.rotary_emb(positions, q, k), v, batch)
