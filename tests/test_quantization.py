"""`rollout.quantization` on real SGLang, against transformers with rounded weights."""

from contextlib import closing
from importlib import metadata

import pytest
import torch

from spmd_rl.config.load import load_config
from spmd_rl.errors import RunError, UsageError
from spmd_rl.models.source import ModelSource
from spmd_rl.parallel.dims import ParallelDims
from spmd_rl.parallel.topology import Topology
from spmd_rl.rollout.backends.choice import start_engine
from spmd_rl.rollout.backends.protocol import EngineLimits, Request, SamplingParams
from spmd_rl.rollout.weight_sync import WeightSync
from spmd_rl.runtime.cleanup import leaving_nothing_behind
from spmd_rl.runtime.event_loop import BackgroundLoop
from tests.support.engines import FP8_KERNELS, PLATFORMS, SGLANG_ON_CPU, SGLANG_ON_GPU
from tests.support.jobs import on_ranks, small_run, weights
from tests.support.models import GPU_SHAPE, make_model, plain_log_probs, plain_model

PROMPT = [1, 3, 9, 20, 31, 12, 4]
FP8 = "rollout.quantization=fp8"


def rounded(model):
    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight"):
            scales = weight.data.abs().amax(1, keepdim=True) / 448
            weight.data = (weight.data / scales).to(torch.float8_e4m3fn).float() * scales
    return model


def gaps_after_syncs(ranks, folders, settings):
    """For each model in turn: from itself with rounded weights, and without. Last, a sync leaves a tensor out."""
    config = load_config([f"model.path={folders[0]}", "data.train_files=unused", FP8, *settings])
    with leaving_nothing_behind(), closing(BackgroundLoop(ranks.device)) as loop:
        start = "sglang", config.rollout, ModelSource(config.model), ranks, EngineLimits(2, 200), 0, False
        loop.closers.append((engine := loop.run(start_engine(*start))).close)
        sync, gaps = WeightSync(engine, loop, config.rollout, Topology(ranks, ParallelDims(1))), []
        for folder in folders:
            tensors = {name: tensor.to(ranks.device) for name, tensor in weights(folder).items()}
            sync.sleep()
            sync.sync(tensors.items(), 0)
            tokens = loop.run(engine.generate(Request(PROMPT, 150, SamplingParams(), 0))).tokens
            for model in (rounded(plain_model(folder)), plain_model(folder)):
                expected = plain_log_probs(model, PROMPT, tokens.token_ids)[range(150), tokens.token_ids]
                gaps.append((expected - torch.tensor(tokens.log_probs)).abs().mean().item())
        del tensors["model.layers.1.self_attn.k_proj.weight"]
        with pytest.raises(RunError, match=r"did not reach 2 tensors.*qkv_proj\.weight_scale"):
            sync.sync(tensors.items(), 0)
    return gaps


@pytest.mark.parametrize("name", ["qwen2", "qwen3", "llama"])
@pytest.mark.parametrize("is_gpu", PLATFORMS)
def test_each_sync_casts_the_weights_anew_and_is_audited(tmp_path, monkeypatch, name, is_gpu):
    if metadata.version("sglang") != "0.5.17":
        pytest.skip("this is a patch of 0.5.17")
    for variable, value in () if is_gpu else FP8_KERNELS.items():
        monkeypatch.setenv(variable, value)
    shape = GPU_SHAPE | {"head_dim": 128, "initializer_range": 0.04}
    folders = [make_model(tmp_path / str(seed), name, seed, **shape) for seed in range(2)]
    gaps = on_ranks(1, gaps_after_syncs, folders, SGLANG_ON_GPU if is_gpu else SGLANG_ON_CPU)[0]
    print(gaps)
    for from_rounded, from_plain in (gaps[:2], gaps[2:]):
        assert from_rounded < min(from_plain, 0.1 if is_gpu else 1e-4)  # a GPU rounds the activations too


@pytest.mark.parametrize(
    ("command", "name", "settings", "reason"),
    [
        ("train", "llama", [], "needs a GPU .* this is a CPU"),
        ("check", "llama", ["rollout.name=hf"], "needs SGLang as the engine"),
        ("check", "llama", ["rollout.tensor_model_parallel_size=2"], "needs rollout.tensor_model_parallel_size=1"),
        ("check", "llama", ["rollout.dtype=float32"], "needs a rollout.dtype of half"),
        ("check", "qwen3-moe", [], "needs a model of the types llama"),
    ],
)
def test_it_is_refused_at_the_start_where_it_cannot_work(tmp_path, digits, here, command, name, settings, reason):
    model = make_model(tmp_path / "start", name)
    with pytest.raises(UsageError, match=f"rollout.quantization {reason}"):
        here(command, *small_run(model, digits, tmp_path), "rollout.name=auto", FP8, *settings)
