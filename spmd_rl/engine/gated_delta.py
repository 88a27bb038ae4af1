"""The gated delta layers of Qwen3.5 and Qwen3-Next on a packed row. transformers' own forward knows no branches."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, rms_norm, silu, softplus

from spmd_rl.engine.delta_rule import Inputs, delta_rule
from spmd_rl.engine.pieces import Pieces


def accept_pieces(layer: Any) -> None:
    """Lets the layer take the argument `pieces`. Without it, the layer runs as before."""
    layer.forward = partial(_forward, layer, layer.forward)


def _forward(
    layer: Any, plain: Callable[..., Tensor], hidden_states: Tensor, pieces: Pieces | None = None, **arguments: Any
) -> Tensor:
    if pieces is None:
        return plain(hidden_states, **arguments)
    # The projections have no bias, so a row of zeros stays the convolution's padding.
    hidden = pad(hidden_states, (0, 0, 1, 0)).index_select(1, pieces.tokens)
    mixed, gate, b, a = _project(layer, hidden)
    mixed = silu(_convolve(mixed, layer.conv1d.weight[:, 0])).to(hidden.dtype)
    query, key, value = mixed.split([layer.key_dim, layer.key_dim, layer.value_dim], dim=-1)
    copies = layer.num_v_heads // layer.num_k_heads
    query, key = (each.unflatten(-1, (-1, layer.head_k_dim)).repeat_interleave(copies, 2) for each in (query, key))
    value = value.unflatten(-1, (-1, layer.head_v_dim))
    is_own = pieces.is_own[:, None]  # a row of context neither decays the state nor writes to it
    log_decay = -layer.A_log.float().exp() * softplus(a.float() + layer.dt_bias) * is_own
    output = delta_rule(Inputs(query, key, value, log_decay, b.sigmoid() * is_own), pieces)
    # Not `layer.norm` itself: where fla is installed, that is a kernel which the compiler cannot fuse.
    normed = rms_norm(output.float(), [layer.head_v_dim], layer.norm.weight.float(), layer.layer_norm_epsilon)
    gated = normed.flatten(2) * silu(gate.float())
    return layer.out_proj(gated.to(hidden.dtype)).index_select(1, pieces.rows)


def _project(layer: Any, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The convolution's input, the output's gate, and the raw strengths of writing and of decay."""
    if hasattr(layer, "in_proj_qkv"):
        return layer.in_proj_qkv(hidden), layer.in_proj_z(hidden), layer.in_proj_b(hidden), layer.in_proj_a(hidden)
    *mixed, gate, b, a = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(hidden), layer.in_proj_ba(hidden))
    return torch.cat([each.flatten(2) for each in mixed], dim=-1), gate.flatten(2), b, a


def _convolve(rows: Tensor, weight: Tensor) -> Tensor:
    """A causal convolution of each channel, as a sum of shifts, which compiles to one kernel without a transpose."""
    width = weight.shape[1]
    padded = pad(rows, (0, 0, width - 1, 0))
    shifts = [padded.narrow(1, shift, rows.shape[1]) * weight[:, shift].float() for shift in range(width)]
    return sum(shifts[1:], shifts[0])
