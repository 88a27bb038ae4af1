"""Attention over a packed row, plugged into transformers through AttentionInterface."""

import inspect
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from spmd_rl.engine.packing import VarlenMetadata
from spmd_rl.engine.ulysses import Whole

PACKED_ATTENTION = "spmd_rl_packed"
_HANDLED = {"varlen_metadata", "token_split", "scaling", "sliding_window", "softcap", "s_aux"}
_IRRELEVANT = {"position_ids", "cache_position", "position_embeddings", "use_cache", "return_dict"}
# Grouped KV heads need this flag from torch 2.13 on; 2.11 takes them as they are, and rejects it.
_GROUPED_HEADS: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)


def unknown_arguments(arguments: Mapping[str, Any]) -> list[str]:
    """The arguments that would change the result, and that we do not implement."""
    return [
        name
        for name, value in arguments.items()
        if name not in _HANDLED and name not in _IRRELEVANT and not name.startswith("output_")
        if not (value is None or (name == "dropout" and value == 0) or (name == "is_causal" and value))
    ]


def packed_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    **arguments: Any,
) -> tuple[torch.Tensor, None]:
    """Takes (1, heads, tokens, head size) and returns (1, tokens, heads, head size)."""
    if unknown := unknown_arguments({**arguments, "attention_mask": attention_mask}):
        raise NotImplementedError(f"packed attention does not know the arguments {unknown}")
    # Using it as an index makes it a constant to the compiler. As a variable it slows the rotary kernels severalfold.
    operator.index(getattr(module, "head_dim", None) or 0)
    split: Whole = arguments["token_split"]
    varlen: VarlenMetadata = arguments["varlen_metadata"]
    scale = arguments.get("scaling")
    window = arguments.get("sliding_window")
    softcap = arguments.get("softcap")
    sinks = arguments.get("s_aux")
    query, key, value = split.by_heads(*(states.squeeze(0).transpose(0, 1) for states in (query, key, value)))
    query, key, value = query.contiguous(), *(states.index_select(0, varlen.key_index) for states in (key, value))
    output: Any
    if softcap is not None or sinks is not None or not _fits_flash(query, value):
        own_sinks = None if sinks is None else split.own_heads(sinks)
        output = _by_segment(query, key, value, varlen, scale, window, softcap, own_sinks)
    else:  # with fewer queries than keys the causal mask is aligned bottom-right, as a shared prefix needs
        output = varlen_attn(
            *(query, key, value, varlen.cu_seqlens_q, varlen.cu_seqlens_k, varlen.max_seqlen_q, varlen.max_seqlen_k),
            scale=scale,
            window_size=(-1 if window is None else window - 1, 0),
            **_GROUPED_HEADS,
        )
    return split.by_tokens(output)[None], None


def _fits_flash(query: torch.Tensor, value: torch.Tensor) -> bool:
    size = query.shape[-1]
    is_half = query.dtype in (torch.bfloat16, torch.float16)
    return query.is_cuda and is_half and size == value.shape[-1] and size % 8 == 0 and size <= 256


@torch.compiler.disable  # a Python loop over segments would be compiled again for every row
def _by_segment(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    varlen: VarlenMetadata,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    outputs = []
    parts = query.split(varlen.query_lengths), key.split(varlen.key_lengths), value.split(varlen.key_lengths)
    for segment in zip(*parts, strict=True):
        q, k, v = (states.transpose(0, 1)[None] for states in segment)
        visible = _visible(q.shape[2], k.shape[2], window, q.device)
        if softcap is None and sinks is None:
            output = scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)
        else:  # recomputed in backward, or every layer would keep a square of scores
            output = checkpoint(_eager, q, k, v, visible, scale, softcap, sinks, use_reentrant=False)
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


def _visible(queries: int, keys: int, window: int | None, device: torch.device) -> torch.Tensor:
    visible = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)
    return visible if window is None else visible.triu(keys - queries - window + 1)


def _eager(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    visible: torch.Tensor,
    scale: float | None,
    softcap: float | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    k, v = (states.repeat_interleave(q.shape[1] // states.shape[1], dim=1) for states in (k, v))
    scores = (q @ k.mT).float() * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is not None:  # a sink takes its share of attention, and gives nothing back
        scores = torch.cat([scores, sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], dim=-1)
    return scores.softmax(-1)[..., : k.shape[2]].to(v.dtype) @ v


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
