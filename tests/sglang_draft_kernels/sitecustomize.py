"""Plain torch for the compiled CPU kernels that SGLang speculates with, and that no wheel has. Drafts must be chains.

With these, SGLang's own draft model, verification, scheduler and cache run on the CPU, where it verifies greedily.
"""

from pathlib import Path

exec((Path(__file__).parents[1] / "sglang_stand_ins/sitecustomize.py").read_text())

import sgl_kernel  # noqa: E402
import torch  # noqa: E402
from torch.nn.functional import scaled_dot_product_attention  # noqa: E402


def attend(q, keys, values, scale):
    visible = torch.ones(len(q), len(keys), dtype=torch.bool).tril(len(keys) - len(q))
    inputs = (each.transpose(0, 1) for each in (q, keys, values))
    return scaled_dot_product_attention(*inputs, visible, scale=scale, enable_gqa=True).transpose(0, 1)


def extend(q, k, v, output, keys, values, slots, requests, lengths, added, starts, most, scale, *_):
    for request, length, count, start in zip(requests, lengths, added, starts, strict=True):
        own = slots[request, :length]
        output[start : start + count] = attend(q[start : start + count], keys[own], values[own], scale)


def decode(q, keys, values, output, k, v, places, buffer, slots, requests, lengths, scale, *_):
    keys[places], values[places] = k, v
    extend(q, k, v, output, keys, values, slots, requests, lengths, [1] * len(q), range(len(q)), 1, scale)


def build_chains(parents, scores, lengths, mask, positions, index, following, siblings, topk, steps, count, mode):
    positions[:] = (lengths[:, None] + torch.arange(count)).flatten()
    index[:] = torch.arange(index.numel()).view_as(index)
    following[:, :-1] = torch.arange(1, count)


def verify(predicts, accept_index, accept_token_num, candidates, retrive_index, target_predict, **_):
    accept_token_num[:] = (candidates[:, 1:] == target_predict[:, :-1]).cumprod(1).sum(1)
    accept_index[:] = retrive_index.where(torch.arange(candidates.shape[1]) <= accept_token_num[:, None], -1)
    predicts[:] = target_predict.flatten()


def spans(requests, starts, ends):
    places = [torch.arange(start, end) for start, end in zip(starts, ends, strict=True)]
    return requests.repeat_interleave(ends - starts), torch.cat(places)


def read_slots(requests, slots, starts, ends, output, width):
    output[:] = slots[spans(requests, starts, ends)]


def write_slots(requests, slots, starts, ends, new, width):
    slots[spans(requests, starts, ends)] = new.to(slots.dtype)


def read_draft_slots(requests, slots, lengths, output, width, topk, steps):
    read_slots(requests, slots, lengths, lengths + steps, output, width)


def last_accepted(tokens, counts, output, width):
    output[:] = tokens.view(-1, width)[range(len(counts)), counts - 1]


# Only its AMX backend can speculate on a CPU, and that overwrites the lengths which it has worked out for a draft.
EDITS["sglang.srt.arg_groups.overrides"] = "not cpu_has_amx_support()", "False"  # noqa: F821
EDITS["sglang.srt.layers.attention.intel_amx_backend"] = "seq_lens = forward_batch.seq_lens\n        if", "if"  # noqa: F821
torch.ops.sgl_kernel.extend_attention_cpu = extend
torch.ops.sgl_kernel.decode_attention_cpu = decode
sgl_kernel.build_draft_decode_metadata_cpu = lambda slots, requests, *_: slots[requests]
sgl_kernel.build_tree_kernel_efficient_cpu = build_chains
sgl_kernel.verify_tree_greedy_cpu = verify
sgl_kernel.assign_extend_cache_locs_cpu = read_slots
sgl_kernel.assign_req_to_token_pool_cpu = write_slots
sgl_kernel.assign_draft_cache_locs_contiguous_cpu = read_draft_slots
sgl_kernel.fill_bonus_tokens_cpu = last_accepted
sgl_kernel.copy_all_layer_kv_cache_cpu = lambda *_: None  # only to warm up: a chain moves nothing
