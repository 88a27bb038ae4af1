"""Plain torch for the compiled CPU kernels that SGLang's gated delta layers call, and that no wheel has.

With these, SGLang's own model code, weight loader, scheduler and cache of states run a hybrid on the CPU.
"""

import sys
from itertools import pairwise
from pathlib import Path

exec((Path(__file__).parents[1] / "sglang_stand_ins/sitecustomize.py").read_text())

import sgl_kernel.mamba  # noqa: E402
import torch  # noqa: E402
from torch.nn.functional import conv1d, normalize, rms_norm, silu, softplus  # noqa: E402


def convolve(x, weight, bias, activation, conv_states, has_initial_state, cache_indices, query_start_loc, **_):
    """`x` is (channels, tokens)."""
    # That module is loaded by now, and the norm runs after the convolution.
    sys.modules["sglang.kernels.ops.attention.fla.layernorm_gated"].layernorm_fn = gated_norm
    outputs = []
    for slot, goes_on, (start, end) in zip(cache_indices, has_initial_state, pairwise(query_start_loc), strict=True):
        seen = torch.cat([conv_states[slot] * goes_on, x[:, start:end]], dim=1)
        conv_states[slot] = seen[:, end - start :]
        outputs.append(silu(conv1d(seen, weight[:, None], bias, groups=len(weight))))
    return torch.cat(outputs, dim=1)


def convolve_one(x, conv_states, weight, bias, activation, conv_state_indices):
    bounds = range(len(x) + 1)
    return convolve(x.T, weight, bias, activation, conv_states, [1] * len(x), conv_state_indices, bounds).T.contiguous()


def gating(a_log, a, b, dt_bias):
    return (-a_log.exp() * softplus(a + dt_bias))[None], b.sigmoid()[None]


def delta_rule(q, k, v, g, beta, initial_state, initial_state_indices, cu_seqlens, **_):
    """Token by token. It changes the states in place."""
    q, k = (normalize(each[0], dim=-1).repeat_interleave(v.shape[2] // each.shape[2], 1) for each in (q, k))
    output = torch.empty(v.shape)
    for slot, (start, end) in zip(initial_state_indices.tolist(), pairwise(cu_seqlens), strict=True):
        state = initial_state[slot]  # (heads, value size, key size)
        for token in range(start, end):
            state *= g[0, token, :, None, None].exp()
            error = v[0, token, :, :, None] - state @ k[token, :, :, None]
            state += beta[0, token, :, None, None] * error * k[token, :, None]
            output[0, token] = (state @ q[token, :, :, None])[..., 0] * q.shape[-1] ** -0.5
    return output, None, None


def delta_rule_one(A_log, dt_bias, q, k, v, a, b, initial_state_source, initial_state_indices, cu_seqlens, **_):
    return delta_rule(q, k, v, *gating(A_log, a, b, dt_bias), initial_state_source, initial_state_indices, cu_seqlens)[
        0
    ]


def gated_norm(x, weight, bias, z, eps, **_):
    return rms_norm(x, weight.shape, weight, eps) * silu(z)


def split_projections(qkvz, ba, key_heads, value_heads, key_size, value_size):
    width = value_heads * value_size
    return qkvz[:, :-width], qkvz[:, -width:].unflatten(1, (value_heads, -1)), *ba.chunk(2, dim=1)


def norm_queries_and_keys(q_and_gate, k, q_weight, k_weight, eps, size, heads):
    q, gate = q_and_gate.unflatten(1, (heads, -1)).chunk(2, dim=-1)
    return (
        rms_norm(q, [size], 1 + q_weight, eps),
        rms_norm(k.reshape(-1, size), [size], 1 + k_weight, eps),
        gate.clone(),
    )


sgl_kernel.mamba.causal_conv1d_fn_cpu = convolve
sgl_kernel.mamba.causal_conv1d_update_cpu = convolve_one
sgl_kernel.mamba.chunk_gated_delta_rule_cpu = delta_rule
operators = torch.ops.sgl_kernel
operators.fused_gdn_gating_cpu = gating
operators.fused_sigmoid_gating_delta_rule_update_cpu = delta_rule_one
operators.fused_qkvzba_split_reshape_cat_contiguous_cpu = split_projections
operators.fused_qk_gemma_rmsnorm_with_gate_cpu = norm_queries_and_keys
operators.fused_qk_gemma_rmsnorm_cpu = None  # only for attention without a gate
operators.fused_sigmoid_mul_cpu = lambda x, gate, inplace=True: x.mul_(gate.sigmoid().view_as(x))
