"""`actor.fp8` against plain transformers. The commands refuse a CPU, where these run in Triton's interpreter."""

from unittest import mock

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.nn.functional import silu

from spmd_rl.engine.fp8 import fp8_candidates, use_fp8
from spmd_rl.errors import UsageError
from tests.support.engines import PLATFORMS
from tests.support.gradients import Rig, make_groups, plain_gradient, relative_error
from tests.support.jobs import on_ranks, small_run
from tests.support.listed_experts import ListedConfig, ListedForCausalLM
from tests.support.models import GPU_SHAPE, make_model, plain_model


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("wide"), "qwen2", initializer_range=0.02, **GPU_SHAPE)


def convert_with_torch(values, source, target, rounding):
    """The interpreter's own conversion loses the carry when it rounds up to a power of two."""
    dtypes = {"fp32": torch.float32, "fp8e4nv": torch.float8_e4m3fn}
    converted = torch.from_numpy(np.ascontiguousarray(values)).view(dtypes[source.name]).to(dtypes[target.name])
    return converted.view(torch.uint8).numpy()


def in_fp8(rows):
    """Rounded by hand to 3 bits after the first, for rows whose values lie within a factor of 1,000."""
    fraction, exponent = torch.frexp(rows)
    return torch.ldexp((16 * fraction).round() / 16, exponent)


def rounded_weight(layer):
    unit = layer.weight.detach().abs().max() / 448
    return in_fp8(layer.weight.detach() / unit) * unit


def linear_pairs(layer, tokens):
    inputs, by_outputs = (0.1 + torch.rand(tokens, size) for size in (layer.in_features, layer.out_features))
    layer.weight.data, layer.weight.grad = 0.1 + torch.rand(layer.weight.shape), None
    sizes, weight = torch.logspace(-8, 8, tokens)[:, None], rounded_weight(layer)
    yield (layer(inputs * sizes) - layer.bias) / sizes, in_fp8(inputs * sizes) @ weight.T / sizes
    inputs, by_outputs = inputs * sizes**0.2, by_outputs / sizes**0.1
    layer(inputs.requires_grad_()).backward(by_outputs)
    yield inputs.grad, in_fp8(by_outputs) @ weight
    yield layer.weight.grad, in_fp8(by_outputs).T @ in_fp8(inputs.detach())


def mlp_pairs(mlp, tokens):
    inputs, by_outputs = (torch.randn(tokens, 256) * torch.logspace(0, 1, tokens)[:, None] for _ in range(2))
    layers = mlp.gate_proj, mlp.up_proj, mlp.down_proj
    gate, up, down = map(rounded_weight, layers)
    halves = [(in_fp8(inputs) @ weight.T).requires_grad_() for weight in (gate, up)]
    gated = silu(halves[0]) * halves[1]
    by_gate, by_up = map(in_fp8, torch.autograd.grad(gated, halves, in_fp8(by_outputs) @ down))
    expected = [in_fp8(gated.detach()) @ down.T, by_gate @ gate + by_up @ up]
    expected += [by_gate.T @ in_fp8(inputs), by_up.T @ in_fp8(inputs), in_fp8(by_outputs).T @ in_fp8(gated.detach())]
    outputs = mlp(inputs.requires_grad_())
    found = outputs, *torch.autograd.grad(outputs, [inputs, *(layer.weight for layer in layers)], by_outputs)
    return zip(found, expected, strict=True)


def product_errors(ranks, folder):
    """All products are those of rounded factors, whatever the size of a token. An overflow stays visible."""
    use_fp8(model := plain_model(folder).to(ranks.device))
    layer = model.model.layers[0]
    torch.manual_seed(0)
    with torch.device(ranks.device):
        layer.self_attn.k_proj.bias.data.zero_()
        pairs = [pair for tokens in (1, 16, 21) for pair in linear_pairs(layer.self_attn.k_proj, tokens)]
        pairs += [pair for tokens in (1, 150) for pair in mlp_pairs(layer.mlp, tokens)]
        broken = torch.zeros(3, 256).index_put((torch.arange(2),) * 2, torch.tensor([torch.inf, torch.nan]))
        for part in (layer.self_attn.k_proj, layer.mlp):
            assert part(broken).isfinite().all(1).tolist() == [False, False, True]
    return [((found - expected).norm() / expected.norm()).item() for found, expected in pairs]


def gradient_errors(ranks, folder):
    """The KL starts at 0, and no length recompiles."""
    rig = Rig(ranks, folder, ["actor.fp8=true", "actor.use_kl_loss=true"])
    expected = plain_gradient(folder, make_groups())
    errors = [relative_error(rig.gradient(make_groups(), 4096), expected)]
    with torch.compiler.set_stance("fail_on_recompile"):
        errors.append(relative_error(rig.gradient(make_groups(), 104), expected))
    assert rig.metrics["actor/kl_loss"] < 1e-4
    return errors


def converted_under_adapters(ranks, folder):
    rig = Rig(ranks, folder, ["actor.fp8=true", "model.lora_rank=128"])
    assert any(grad.any() for grad in rig.gradient(make_groups(), 4096).values())
    return [name for name, module in rig.policy.model.named_modules() if "fp8" in type(module).__module__]


def compiled_graphs(ranks, folder):
    """Each takes seconds, so all layers must share one."""
    use_fp8(model := plain_model(folder).to(ranks.device))
    counter = CompileCounter()
    for layer in model.model.layers:
        layer.forward = torch.compile(layer.forward, backend=counter)
    model(torch.zeros(1, 9, dtype=torch.long, device=ranks.device), use_cache=False)
    return counter.frame_count


def all_checks(ranks, folder):
    checks = compiled_graphs, product_errors, gradient_errors, converted_under_adapters
    with mock.patch("triton.runtime.interpreter._convert_float", convert_with_torch):
        return [check(ranks, folder) for check in checks]


@pytest.mark.parametrize("is_gpu", PLATFORMS)
def test_products_are_exact_the_gradient_is_near_and_adapters_keep_their_precision(monkeypatch, wide, is_gpu):
    monkeypatch.setenv("TRITON_INTERPRET", str(int(not is_gpu)))
    monkeypatch.delenv("TORCHDYNAMO_DISABLE", raising=False)
    graphs, products, gradients, converted = on_ranks(1, all_checks, wide, is_cold=True)[0]
    print(products, gradients)
    assert graphs == 1
    assert max(products) < (0.01 if is_gpu else 0.002)  # a value near a tie may round the other way
    assert min(gradients) > 0.01 and max(gradients) < 0.2
    assert len(converted) == len(fp8_candidates(plain_model(wide))) == 14
    assert all("base_layer" in name for name in converted)


def test_listed_experts_keep_their_precision():
    model = ListedForCausalLM(ListedConfig(**GPU_SHAPE, num_hidden_layers=1, vocab_size=8, only_infers=False))
    assert fp8_candidates(model) == list(model.model.layers[0].self_attn.children())


def test_it_is_refused_without_the_hardware_or_a_layer_that_suits_it(wide, model, digits, here, tmp_path):
    with pytest.raises(UsageError, match=r"actor\.fp8 needs a GPU .* this is a CPU"):
        here("train", *small_run(wide, digits, tmp_path), "actor.fp8=true")
    with pytest.raises(UsageError, match=r"actor\.fp8 would do nothing"):
        here("check", *small_run(model, digits, tmp_path), "actor.fp8=true")
