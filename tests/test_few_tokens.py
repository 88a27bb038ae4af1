"""Our kernels for small batches: compiled on a GPU, and in Triton's interpreter on a CPU."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.functional import rms_norm, silu

from tests.support.engines import PLATFORMS, SGLANG_ON_CPU, SGLANG_ON_GPU
from tests.support.jobs import on_ranks, read_jsonl, run
from tests.support.models import GPU_SHAPE, INTERPRETED_SHAPE, make_model, plain_log_probs, plain_model


def products(ranks, count, dtype, size=320, head=64, heads=3):
    """Each kernel's result, beside torch's in float32. The size is no multiple of a tile."""
    from spmd_rl.rollout.backends.sglang import thin

    torch.manual_seed(count)
    torch.set_default_device(ranks.device)
    hidden, inputs = (30 * torch.randn(2, count, size)).to(dtype)
    before, linear = (nn.Linear(size, width, dtype=dtype) for width in (size, (heads + 2) * head))
    norm = SimpleNamespace(weight=torch.rand(size).to(dtype), variance_epsilon=50)
    total = hidden + inputs.float() @ before.weight.float().T + before.bias
    normed = rms_norm(total, [size], norm.weight.float(), 50) @ linear.weight.float().T + linear.bias
    ours = thin.add_product(inputs, before, hidden, norm)
    found = {"add": (hidden, total), "plain": (thin.plain_product(ours, linear), normed)}
    found["gate"] = thin.gated_product(ours, linear), silu(normed.chunk(2, 1)[0]) * normed.chunk(2, 1)[1]

    angles, positions, slots = torch.randn(40, head // 2), torch.randperm(40)[:count], torch.randperm(20)[:count]
    cache = torch.zeros(2, 20, 1, head, dtype=dtype)
    turns = torch.cat([angles.cos(), angles.sin()], 1)
    queries = thin.rotated_product(ours, linear, turns, positions, (*cache, slots))
    turned = torch.complex(*normed.view(count, -1, head).chunk(2, -1)) * (1j * angles[positions, None]).exp()
    rotated, expected = torch.cat([turned.real, turned.imag], -1), torch.zeros(cache.shape)
    expected[0, slots, 0], expected[1, slots, 0] = rotated[:, heads], normed[:, -head:]
    found |= {"queries": (queries, rotated[:, :heads].flatten(1)), "cache": (cache, expected)}
    return {(name, count): ((a - b).norm() / b.norm()).item() for name, (a, b) in found.items()}


def all_products(ranks):
    dtype = torch.bfloat16 if ranks.device.type == "cuda" else torch.float32
    return {name: error for count in (1, 5, 16) for name, error in products(ranks, count, dtype).items()}


@pytest.mark.parametrize("is_gpu", PLATFORMS)
def test_each_kernel_equals_torch(monkeypatch, is_gpu):
    monkeypatch.setenv("TRITON_INTERPRET", str(int(not is_gpu)))
    errors = on_ranks(1, all_products, is_cold=True)[0]
    assert all(error < (0.01 if is_gpu else 1e-5) for error in errors.values()), errors


def compile_for_hopper(ranks):
    """Returns each kernel's shared memory. SGLang comes first, since it replaces functions of Triton's."""
    import sglang.srt.model_executor.model_runner  # noqa: F401
    import triton
    from triton.backends.compiler import GPUTarget

    from spmd_rl.rollout.backends.sglang import thin

    hopper = {"get_current_target.return_value": GPUTarget("cuda", 90, 32), "get_current_device.return_value": 0}
    triton.runtime.driver.set_active(mock.Mock(**hopper))
    run_kernel, kernels = thin._product.run, []
    thin._product.run = lambda *args, **options: kernels.append(run_kernel(*args, **options | {"warmup": True}))
    with mock.patch.object(torch.Tensor, "is_cuda", True):
        products(ranks, 16, torch.bfloat16, size=1536)
    return [kernel.metadata.shared for kernel in kernels]


@pytest.mark.sglang
def test_each_kernel_compiles_for_hopper_and_fits_it():
    sizes = on_ranks(1, compile_for_hopper, is_cold=True)[0]
    assert len(sizes) == 4 and max(sizes) <= 227 << 10


@pytest.mark.parametrize("name", ["qwen2", "qwen3", "llama"])
@pytest.mark.parametrize("is_gpu", PLATFORMS)
def test_sglang_with_them_gives_transformers_log_probs(tmp_path, digits, name, is_gpu):
    shape = GPU_SHAPE | {"head_dim": 128, "initializer_range": 0.06} if is_gpu else INTERPRETED_SHAPE
    model = make_model(tmp_path / "start", name, **shape)
    own = [
        f"model.path={model}",
        f"data.path={digits}",
        f"data.output_path={tmp_path}/out.jsonl",
        "rollout.ignore_eos=true",
    ]
    own += [f"data.max_response_length={24 if is_gpu else 3}", "data.output_fields=[token_ids,log_probs]"]
    env = {"TRITON_INTERPRET": str(int(not is_gpu))}
    job = run("generate", *own, *(SGLANG_ON_GPU if is_gpu else SGLANG_ON_CPU), env=env, is_cold=False)
    assert "SGLang's own kernels" not in job.stderr
    reference = plain_model(model)
    for row in read_jsonl(tmp_path / "out.jsonl"):
        [ids], [log_probs] = row["token_ids"], row["log_probs"]
        expected = plain_log_probs(reference, [1, 3, 5 + int(row["question"]), 4], ids)[range(len(ids)), ids]
        assert log_probs == pytest.approx(expected.tolist(), abs=0.15 if is_gpu else 1e-4)
