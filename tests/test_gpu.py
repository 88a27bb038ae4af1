"""What only a GPU can show: learning through SGLang, the compiled varlen path, and NCCL."""

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from spmd_rl.engine import packing
from spmd_rl.engine.attention import packed_attention
from spmd_rl.engine.ulysses import Whole
from tests.support.engines import SGLANG_ON_GPU
from tests.support.gradients import Rig, make_groups, plain_gradient, relative_error
from tests.support.jobs import digit_rows, on_ranks, read_jsonl, run, small_run, write_jsonl
from tests.support.models import GPU_SHAPE, make_model, plain_greedy, plain_model

pytestmark = pytest.mark.gpu
STEPS = 130


def edit_distance(first, second):
    row = list(range(len(second) + 1))
    for i, a in enumerate(first, 1):
        above, row = row, [i]
        for j, b in enumerate(second, 1):
            row.append(min(above[j] + 1, row[-1] + 1, above[j - 1] + (a != b)))
    return row[-1]


@pytest.mark.parametrize("setting", ["rollout.max_staleness=0", "rollout.max_staleness=2", "actor.fp8=true"])
def test_reward_rises_and_the_synced_engine_writes_what_transformers_does(tmp_path, setting):
    model = make_model(tmp_path / "start", "qwen2", initializer_range=0.02, tie_word_embeddings=False, **GPU_SHAPE)
    data = write_jsonl(tmp_path / "digits.jsonl", digit_rows(10))
    settings = [
        "reward.custom_reward_function.name=counts_on",
        "data.train_batch_size=10",
        "data.max_response_length=4",
        "rollout.n=32",
        setting,
        "rollout.val_kwargs.max_response_length=12",
        "actor.optim.lr=3e-4",
        "actor.entropy_coeff=0.1",
        f"trainer.total_training_steps={STEPS}",
        f"data.val_files={data}",
        f"trainer.validation_data_dir={tmp_path / 'val'}",
    ]
    usage_file = tmp_path / "usage.jsonl"
    command = ["train", *small_run(model, data, tmp_path), *SGLANG_ON_GPU, *settings]
    run(*command, ranks=1, fault=("record_resources", str(usage_file)))

    steps = read_jsonl(tmp_path / "metrics.jsonl")[1:]
    rewards, gaps = (
        [row[name] for row in steps if name in row] for name in ("critic/score/mean", "rollout/logprob_gap")
    )
    trained, samples = plain_model(tmp_path / "model"), read_jsonl(tmp_path / "val" / f"{STEPS}.jsonl")
    edits = sum(
        edit_distance(s["response_ids"], plain_greedy(trained, s["prompt_ids"], len(s["response_ids"])))
        for s in samples
    )
    tokens, usage = sum(len(s["response_ids"]) for s in samples), read_jsonl(usage_file)
    early, late = usage[30], usage[-2]
    print(
        f"reward {rewards[0]:.3f} to {sum(rewards[-5:]) / 5:.3f}; {edits} edits in {tokens} tokens; {early} to {late}"
    )
    print(
        [round(sum(rewards[step : step + 10]) / 10, 2) for step in range(0, STEPS, 10)],
        f"gap {sum(gaps) / len(gaps):.4f}",
    )
    assert rewards[0] < 0.1 and sum(rewards[-5:]) / 5 > 0.75  # some seeds settle on a wrong digit in one place
    assert edits <= 0.1 * tokens
    assert late["rss"] < 1.03 * early["rss"] and late["files"] <= early["files"] + 4


@pytest.mark.parametrize("name", ["qwen2", "qwen2-window", "gemma2", "qwen2 cudnn"])
def test_compiled_bfloat16_gradient_is_close_and_no_length_recompiles(ranks, tmp_path, monkeypatch, name):
    name, *as_long = name.split()
    if as_long:
        assert packing.has_cudnn(ranks.device)
        monkeypatch.setattr(packing, "_LONG_SEGMENT", 0)
    torch._dynamo.reset()
    folder = make_model(tmp_path, name, dtype=torch.bfloat16, initializer_range=0.06, **GPU_SHAPE)
    rig = Rig(ranks, folder, [f"model.enable_gradient_checkpointing={name == 'qwen2-window'}"])
    expected = plain_gradient(folder, make_groups())
    assert rig.policy.packing_obstacle is None
    errors = [relative_error(rig.gradient(make_groups(), 4096), expected)]
    with torch.compiler.set_stance("fail_on_recompile"):
        for budget, share_prefix in ((104, True), (150, False), (200, True)):
            errors.append(relative_error(rig.gradient(make_groups(), budget, share_prefix), expected))
        rig.gradient(make_groups([(14, [90] * 16)] * 16), 32768)  # large enough for the compiler to fuse otherwise
    print(name, errors)
    assert max(errors) < 0.06


@pytest.mark.parametrize("size", [64, 128, 256])
def test_attention_over_long_segments_equals_torchs_on_each_sequence(size):
    shapes = (300, 5000, 0), (300, 0, 3500), (300, 0, 2), (300, 4000, 700), (0, 70, 0)
    sequences = [np.repeat([0, 1, 2], lengths) for lengths in shapes]
    varlen = packing.pack(sequences, [np.arange(len(ids)) > 0 for ids in sequences], torch.device("cuda", 0)).varlen
    assert varlen.ancestors
    torch.manual_seed(0)
    weights, *inputs = (torch.randn(1, n, sum(varlen.query_lengths), size).cuda().bfloat16() for n in (4, 4, 2, 2))
    inputs = [each.requires_grad_() for each in inputs]
    ours = packed_attention(None, *inputs, varlen_metadata=varlen, token_split=Whole(), scaling=0.2)[0].transpose(1, 2)
    parts = []
    for row, added in varlen.tree.segments:
        q, k, v = (each[:, :, varlen.tree.paths[row]].float() for each in inputs)
        k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        parts.append(scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.2)[:, :, -added:])
    found, expected = ([each, *torch.autograd.grad(each, inputs, weights)] for each in (ours, torch.cat(parts, 2)))
    errors = [((a.float() - b).norm() / b.norm()).item() for a, b in zip(found, expected, strict=True)]
    print(errors)
    assert all(error < 0.015 for error in errors)


def gradients_in_layout(ranks, folder, layout):
    rig = Rig(ranks, folder, layout.split())
    return [rig.gradient(make_groups(), budget) for budget in (4096, 104)]


@pytest.mark.parametrize(
    ("count", "layout"),
    [
        (2, "actor.ulysses_sequence_parallel_size=2 model.enable_gradient_checkpointing=true"),
        (4, "actor.fsdp_config.fsdp_size=2 actor.fsdp_config.param_offload=true actor.use_torch_compile=false"),
    ],
    ids=["sequence-parallel", "hybrid"],
)
def test_nccl_ranks_that_share_the_card_give_the_plain_gradient(tmp_path, count, layout):
    folder = make_model(tmp_path, "qwen2", dtype=torch.bfloat16, initializer_range=0.06, **GPU_SHAPE)
    expected = plain_gradient(folder, make_groups())
    errors = [relative_error(found, expected) for found in on_ranks(count, gradients_in_layout, folder, layout)[0]]
    print(layout, errors)
    assert max(errors) < 0.06
