"""Attention over a packed row, plugged into transformers through AttentionInterface."""

import inspect
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from spmd_rl.engine.packing import VarlenMetadata
from spmd_rl.engine.split_attention import split_attention
from spmd_rl.engine.tower import attend_within_images
from spmd_rl.engine.ulysses import Whole

PACKED_ATTENTION = "spmd_rl_packed"
_HANDLED = {"varlen_metadata", "token_split", "scaling", "sliding_window", "softcap", "s_aux"}
_IRRELEVANT = {"position_ids", "cache_position", "position_embeddings", "use_cache", "return_dict", "pieces"}
_MOST_SCORES = 1 << 26  # at once, where no fused kernel applies; a long segment's queries go in blocks
# Grouped KV heads need this flag from torch 2.13 on; 2.11 takes them as they are, and rejects it.
_HAS_GQA_FLAG = "enable_gqa" in inspect.signature(varlen_attn).parameters
_GROUPED_HEADS: dict[str, Any] = {"enable_gqa": True} if _HAS_GQA_FLAG else {}


def unknown_arguments(arguments: Mapping[str, Any]) -> list[str]:
    """The arguments that would change the result, and that we do not implement."""
    return [
        name
        for name, value in arguments.items()
        if name not in _HANDLED and name not in _IRRELEVANT and not name.startswith("output_")
        if not (value is None or (name == "dropout" and value == 0) or (name == "is_causal" and value))
    ]


def packed_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **arguments: Any
) -> tuple[Tensor, None]:
    """Takes (1, heads, tokens, head size) and returns (1, tokens, heads, head size)."""
    if unknown := unknown_arguments({**arguments, "attention_mask": attention_mask}):
        raise NotImplementedError(f"packed attention does not know the arguments {unknown}")
    # This makes the head size a constant to the compiler. As a variable it slows the rotary kernels severalfold.
    operator.index(getattr(module, "head_dim", None) or 0)
    split: Whole = arguments["token_split"]
    varlen: VarlenMetadata = arguments["varlen_metadata"]
    query, key, value = split.by_heads(*(states.squeeze(0).transpose(0, 1) for states in (query, key, value)))
    query = query.contiguous()
    if varlen.ancestors and _fits_cudnn(query, value, arguments):
        scale = arguments.get("scaling") or query.shape[-1] ** -0.5
        longest = varlen.max_seqlen_q, varlen.max_seqlen_k
        return split.by_tokens(split_attention(query, key, value, *varlen.ancestors, *longest, scale)[0])[None], None
    key, value = (_along_paths(states, varlen.key_index) for states in (key, value))
    output: Any
    if _needs_scores(arguments) or not _fits_flash(query, value):
        output = _by_segment(query, key, value, arguments)
    else:  # with fewer queries than keys the causal mask is aligned bottom-right, as a shared prefix needs
        bounds = varlen.cu_seqlens_q, varlen.cu_seqlens_k, varlen.max_seqlen_q, varlen.max_seqlen_k
        window = arguments.get("sliding_window")
        reach = (-1 if window is None else window - 1, 0)
        scale = arguments.get("scaling")
        output = varlen_attn(query, key, value, *bounds, scale=scale, window_size=reach, **_GROUPED_HEADS)
    if varlen.image_blocks:
        output = attend_within_images(output, query, key, value, arguments)
    return split.by_tokens(output)[None], None


def _along_paths(states: Tensor, key_index: Tensor) -> Tensor:
    """Each segment's keys or values, side by side. Compiled code copies them again in backward, and keeps no copy."""
    if torch.compiler.is_compiling():
        return checkpoint(_rows, states, key_index, use_reentrant=False)
    return _rows(states, key_index)


def _rows(states: Tensor, index: Tensor) -> Tensor:
    return states.index_select(0, index)


def _needs_scores(arguments: dict[str, Any]) -> bool:
    """Whether there is a soft cap or sinks, which no fused kernel here takes."""
    return arguments.get("softcap") is not None or arguments.get("s_aux") is not None


def _fits_flash(query: Tensor, value: Tensor) -> bool:
    size = query.shape[-1]
    is_half = query.dtype in (torch.bfloat16, torch.float16)
    return query.is_cuda and is_half and size == value.shape[-1] and size % 8 == 0 and size <= 256


def _fits_cudnn(query: Tensor, value: Tensor, arguments: dict[str, Any]) -> bool:
    is_causal = arguments.get("sliding_window") is None and not arguments["varlen_metadata"].image_blocks
    is_usual = query.dtype == torch.bfloat16 and query.shape[-1] == value.shape[-1] in (64, 128, 256)
    return is_causal and is_usual and not _needs_scores(arguments)


@torch.compiler.disable  # a Python loop over segments would be compiled again for every row
def _by_segment(query: Tensor, key: Tensor, value: Tensor, arguments: dict[str, Any]) -> Tensor:
    varlen: VarlenMetadata = arguments["varlen_metadata"]
    outputs = []
    parts = query.split(varlen.query_lengths), key.split(varlen.key_lengths), value.split(varlen.key_lengths)
    for segment in zip(*parts, strict=True):
        q, k, v = (states.transpose(0, 1)[None] for states in segment)
        blocks = q.split(max(1, _MOST_SCORES // (q.shape[1] * k.shape[2])), dim=2)
        end = k.shape[2] - q.shape[2]
        for block in blocks:
            end += block.shape[2]
            inputs = block, k[:, :, :end], v[:, :, :end], arguments
            if _needs_scores(arguments) or len(blocks) > 1:  # or every layer would keep a square for backward
                outputs.append(checkpoint(_attend, *inputs, use_reentrant=False))
            else:
                outputs.append(_attend(*inputs))
    return torch.cat([output[0].transpose(0, 1) for output in outputs])


def _attend(q: Tensor, k: Tensor, v: Tensor, arguments: dict[str, Any]) -> Tensor:
    visible = _visible(q.shape[2], k.shape[2], arguments.get("sliding_window"), q.device)
    if _needs_scores(arguments):
        return _eager(q, k, v, visible, arguments)
    return scaled_dot_product_attention(q, k, v, visible, scale=arguments.get("scaling"), enable_gqa=True)


def _visible(queries: int, keys: int, window: int | None, device: torch.device) -> Tensor:
    visible = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)
    return visible if window is None else visible.triu(keys - queries - window + 1)


def _eager(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, arguments: dict[str, Any]) -> Tensor:
    scale = arguments.get("scaling")
    k, v = (states.repeat_interleave(q.shape[1] // states.shape[1], dim=1) for states in (k, v))
    scores = (q @ k.mT).float() * (q.shape[-1] ** -0.5 if scale is None else scale)
    if (softcap := arguments.get("softcap")) is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~visible, -torch.inf)
    if arguments.get("s_aux") is not None:  # a sink takes its share of attention, and gives nothing back
        sinks = arguments["token_split"].own_heads(arguments["s_aux"])
        scores = torch.cat([scores, sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], dim=-1)
    return scores.softmax(-1)[..., : k.shape[2]].to(v.dtype) @ v


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
