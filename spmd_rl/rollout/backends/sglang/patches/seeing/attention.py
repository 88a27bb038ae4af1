"""Lets an image's tokens see each other, on any of SGLang's attention backends."""

from typing import Any, NamedTuple

import torch
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.forward_context import get_req_to_token_pool, get_token_to_kv_pool
from torch import nn
from torch.nn.functional import scaled_dot_product_attention


class _Span(NamedTuple):
    rows: slice  # of the batch's tokens: the image's, less any that the prefix cache had
    start: int  # the position of the image's first token
    slots: torch.Tensor  # where the KV cache has the sequence, up to the image's last token


class WholeImages:
    """The backend attends causally and fills the KV cache. The images' rows are then computed again from it."""

    def __init__(self, model: nn.Module) -> None:
        self._spans: list[_Span] = []
        for module in model.modules():
            if isinstance(module, RadixAttention):
                module.register_forward_hook(self._attend_again)

    def find(self, batch: Any) -> None:
        """Call it before each forward. A prompt must not be cut into chunks, which could end inside an image."""
        self._spans = []
        if not (batch.forward_mode.is_extend() and batch.contains_image_inputs()):
            return
        first_row = 0
        requests = batch.req_pool_indices.tolist(), batch.extend_prefix_lens_cpu, batch.extend_seq_lens_cpu
        for images, request, cached, new in zip(batch.mm_inputs, *requests, strict=True):
            for start, last in (tile.offsets[0] for tile in (images.mm_items if images else ())):
                if last >= cached:
                    rows = slice(first_row + max(0, start - cached), first_row + last + 1 - cached)
                    self._spans.append(_Span(rows, start, get_req_to_token_pool().req_to_token[request, : last + 1]))
            first_row += new

    def _attend_again(self, layer: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
        if not self._spans:
            return output
        queries = inputs[0].reshape(-1, layer.tp_q_head_num, layer.qk_head_dim)
        results = output.reshape(queries.shape)
        cache = get_token_to_kv_pool().get_kv_buffer(layer.layer_id)
        for span in self._spans:
            tensors = queries[span.rows], *(each[span.slots].to(queries.dtype) for each in cache)
            query, key, value = (each.transpose(0, 1)[None] for each in tensors)
            mask = _mask(span, layer.sliding_window_size)
            result = scaled_dot_product_attention(query, key, value, mask, scale=layer.scaling, enable_gqa=True)
            results[span.rows] = result[0].transpose(0, 1)
        return results.reshape(output.shape)


def _mask(span: _Span, window: int) -> torch.Tensor | None:
    """SGLang's window counts the earlier tokens that a query sees, and is -1 in a layer that sees all."""
    if window < 0:
        return None
    keys = torch.arange(len(span.slots), device=span.slots.device)
    queries = keys[span.rows.start - span.rows.stop :, None]
    return keys >= (queries - window).clamp(max=span.start)
