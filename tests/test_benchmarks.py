"""What keeps the comparison with the peer fair."""

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.workloads import WORKLOADS
from tests.support.gradients import make_groups, relative_error
from tests.support.models import GPU_SHAPE, make_model, plain_log_probs, plain_model


@pytest.mark.parametrize("size", [1, 2, 4, 8, 16, 32, 64])
@pytest.mark.parametrize("name", WORKLOADS)
def test_the_peers_trial_stands_for_the_tokens_of_a_measured_step(name, size):
    workload = WORKLOADS[name]
    lengths, trial = sorted(workload.lengths(2)), workload.trial_micro_batches(size)
    widths = [max(lengths[start : start + size]) for start in range(0, len(lengths), size)]
    assert sum(count for _, count in trial) == pytest.approx(len(widths))
    assert sum(width * count for width, count in trial) == pytest.approx(sum(widths), rel=0.15)
    assert trial[-1][0] >= max(widths)


def varlen_on_cpu(query, key, value, query_bounds, key_bounds, *longest, scale, **others):
    """torch's own runs only on a GPU."""
    sizes = query_bounds.diff().tolist(), key_bounds.diff().tolist(), key_bounds.diff().tolist()
    parts = (each.transpose(0, 1).split(size, dim=1) for each, size in zip((query, key, value), sizes, strict=True))
    outputs = [
        scaled_dot_product_attention(q, k, v, causal_lower_right(q.shape[1], k.shape[1]), scale=scale, enable_gqa=True)
        for q, k, v in zip(*parts, strict=True)
    ]
    return torch.cat(outputs, dim=1).transpose(0, 1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_peer_on_trees_trains_every_token_as_plain_transformers_does(tmp_path, monkeypatch, device):
    from benchmarks import tree_peer

    if device == "cpu":
        monkeypatch.setattr(tree_peer, "varlen_attn", varlen_on_cpu)
    folder = make_model(tmp_path, "qwen2", initializer_range=0.06, **GPU_SHAPE)
    groups = make_groups([(9, range(1, 9)), (14, range(5, 45, 5))])
    prompts = [group.prompt_ids for group in groups for _ in group.trajectories]
    responses = [each.sequences[0].token_ids[len(g.prompt_ids) :] for g in groups for each in g.trajectories]
    rewards, advantages = [0.0, 1.0] * 8, [-((7 / 8) ** 0.5), (7 / 8) ** 0.5] * 8
    plain, model = plain_model(folder), plain_model(folder).to(device)
    for prompt, response, advantage in zip(prompts, responses, advantages, strict=True):
        chosen = plain_log_probs(plain, prompt, response)[range(len(response)), response]
        (-advantage * chosen.sum() / sum(map(len, responses))).backward()
    tree_peer.TreeTrainer(model, 100).backward(prompts, responses, rewards)
    found, expected = ({name: p.grad.cpu() for name, p in each.named_parameters()} for each in (model, plain))
    assert relative_error(found, expected) < (1e-4 if device == "cpu" else 0.06)


def test_a_steps_profile_charges_overlapping_kernels_once():
    from benchmarks.decoding import _step_times

    step = [("_product", 0, 500), ("_attend", 400, 300), ("copy", 750, 50), ("_draw", 800, 100)]  # name, start, length
    events = [
        {"cat": "kernel", "name": name, "ts": 1000 * number + start, "dur": length}
        for number in range(81)
        for name, start, length in step
    ]
    assert _step_times(events) == {"products": 0.5, "attention": 0.2, "idle": 0.15, "sampling": 0.1, "others": 0.05}
