"""`actor.fp8` against plain transformers. torch has FP8 products on a CPU too, though the commands refuse them."""

import pytest
import torch

from spmd_rl.engine.fp8 import fp8_candidates, use_fp8
from spmd_rl.errors import UsageError
from tests.support.gradients import Rig, make_groups, plain_gradient, relative_error
from tests.support.jobs import small_run
from tests.support.models import GPU_SHAPE, make_model, plain_model


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("wide"), "qwen2", initializer_range=0.02, **GPU_SHAPE)


def in_fp8(rows):
    """Rounded by hand to 3 bits after the first, for rows whose values lie within a factor of 1,000."""
    fraction, exponent = torch.frexp(rows)
    return torch.ldexp((16 * fraction).round() / 16, exponent)


@pytest.mark.parametrize("tokens", [1, 16, 21])
def test_all_three_products_are_those_of_rounded_factors_whatever_the_size_of_a_token(wide, tokens):
    use_fp8(model := plain_model(wide))
    layer = model.model.layers[0].self_attn.k_proj
    torch.manual_seed(0)
    inputs, weight, by_outputs = (0.1 + torch.rand(shape) for shape in ((tokens, 256), (128, 256), (tokens, 128)))
    sizes = torch.logspace(-8, 8, tokens)[:, None]
    layer.weight.data = weight
    torch.testing.assert_close(layer(inputs * sizes), in_fp8(inputs * sizes) @ in_fp8(weight).T + layer.bias)
    layer(inputs.requires_grad_()).backward(by_outputs)
    torch.testing.assert_close(inputs.grad, in_fp8(by_outputs) @ in_fp8(weight))
    torch.testing.assert_close(layer.weight.grad, in_fp8(by_outputs).T @ in_fp8(inputs.detach()))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_gradient_is_near_the_plain_one_the_kl_starts_at_0_and_no_length_recompiles(ranks, wide, device):
    torch._dynamo.reset()
    rig = Rig(ranks, wide, ["actor.fp8=true", "actor.use_kl_loss=true"])
    expected = plain_gradient(wide, make_groups())
    errors = [relative_error(rig.gradient(make_groups(), 4096), expected)]
    with torch.compiler.set_stance("fail_on_recompile"):
        errors.append(relative_error(rig.gradient(make_groups(), 104), expected))
    print(errors)
    assert min(errors) > 0.01 and max(errors) < 0.2
    assert rig.metrics["actor/kl_loss"] < 1e-4


def test_adapters_keep_their_precision(ranks, wide):
    rig = Rig(ranks, wide, ["actor.fp8=true", "model.lora_rank=128"])
    names = [name for name, module in rig.policy.model.named_modules() if type(module).__module__ == use_fp8.__module__]
    assert len(names) == len(fp8_candidates(plain_model(wide))) == 14 and all("base_layer" in name for name in names)
    assert any(grad.any() for grad in rig.gradient(make_groups(), 4096).values())


def test_it_is_refused_without_the_hardware_or_a_layer_that_suits_it(wide, model, digits, here, tmp_path):
    with pytest.raises(UsageError, match=r"actor\.fp8 needs a GPU .* this is a CPU"):
        here("train", *small_run(wide, digits, tmp_path), "actor.fp8=true")
    with pytest.raises(UsageError, match=r"actor\.fp8 would do nothing"):
        here("check", *small_run(model, digits, tmp_path), "actor.fp8=true")
