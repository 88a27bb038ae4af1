"""adamw_8bit and muon on real ranks, against torchao's and torch's own optimizers on whole tensors."""

import math
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.tensor import distribute_tensor

from spmd_rl.config.schema import OptimConfig
from spmd_rl.engine.rules import AdamW8bit, choose_rules, moment_bytes
from spmd_rl.errors import UsageError
from tests.support.gradients import Rig
from tests.support.jobs import job_on, on_ranks, small_run, weights
from tests.support.models import make_model, plain_model
from tests.support.next_digit import NextDigit, rewards
from tests.test_layouts import OFFLOAD, share_process_groups

KEY = "actor.optim.optimizer"
OPTIMIZERS = ("adamw_8bit", "muon")
LAYOUTS = ("", f"rollout.ranks=1 {OFFLOAD}")  # on 3 ranks, which divide no matrix evenly
SHAPE = {"hidden_size": 64, "num_key_value_heads": 4, "num_experts": 2, "moe_intermediate_size": 64}
LR, STEPS = 1e-2, 3


def find_torchao():
    """`make install` keeps it in a folder of its own."""
    sys.path.append(str(Path(sys.prefix, "torchao")))


def gradient(parameter, step):
    return torch.randn(parameter.shape, generator=torch.Generator().manual_seed(step + parameter.numel()))


def our_steps(ranks, folder, settings):
    if not (rig := Rig(ranks, folder, settings)).updater:
        return None
    with rig.policy.on_device(is_training=True):
        for step in range(STEPS):
            for p in rig.policy.parameters.values():
                p.grad = distribute_tensor(gradient(p, step), p.device_mesh, p.placements, src_data_rank=None)
            rig.updater.actor.optimizer.step(LR, math.inf)
    moments = rig.updater.actor.optimizer.moments.values()
    size = sum(moment.numel() * moment.itemsize for kind in moments for moment in kind.values())
    return {name: rig.policy._gather(name) for name in rig.policy.parameters}, size


def their_steps(folder, optimizer):
    from torchao.optim import AdamW8bit as Theirs

    found = {}
    for name, parameter in plain_model(folder).named_parameters():
        parts = [parameter.detach()]
        if optimizer == "muon" and "_proj" in name:
            parts = list(parts[0].view(-1, *parameter.shape[-2:]))
            theirs = torch.optim.Muon(parts, LR, weight_decay=0.01, adjust_lr_fn="match_rms_adamw")
        elif optimizer == "adamw_8bit" and parameter.ndim > 1:
            theirs = Theirs(parts, LR, block_size=64)
            theirs._new_buffer = lambda p, signed: Theirs._subclass_zeros(p, signed, 64)  # however small it is
        else:
            theirs = torch.optim.AdamW(parts, LR)
        for step in range(STEPS):
            for part, grad in zip(parts, gradient(parameter, step).view(-1, *parts[0].shape), strict=True):
                part.grad = grad
            with torch.compiler.set_stance("force_eager"):
                theirs.step()
            if optimizer == "adamw_8bit" and parameter.ndim > 1:  # the one way in which ours departs from it
                theirs.state[parts[0]]["exp_avg_sq"].codes.clamp_(min=1)
        found[name] = parameter.detach()
    return found


def everything(ranks, folder, digits, root):
    find_torchao()
    share_process_groups()
    results = {}
    for name in OPTIMIZERS:
        results[name] = ranks.rank == 0 and their_steps(folder, name)
        results |= {(name, each): our_steps(ranks, folder, [f"{KEY}={name}", *each.split()]) for each in LAYOUTS}
        own = [f"{KEY}={name}", "trainer.total_training_steps=2", "trainer.save_freq=1", "reward.num_workers=1"]
        job_on(ranks, "train", [*small_run(folder, digits, root / name), *own])
        own += [f"trainer.resume_from_path={root / name}/checkpoints/step_1", *LAYOUTS[1].split()]
        job_on(ranks, "train", [*small_run(folder, digits, root / f"{name}-resumed"), *own])
    return results


@pytest.fixture(scope="module")
def launched(digits, tmp_path_factory):
    root = tmp_path_factory.mktemp("optimizers")
    folder = make_model(root / "start", "qwen3-moe", **SHAPE)
    return on_ranks(3, everything, folder, digits, root)[0], root


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_steps_are_those_of_the_library_on_whole_tensors(launched, name, layout):
    torch.testing.assert_close(launched[0][name, layout][0], launched[0][name], rtol=0, atol=1e-6)


@pytest.mark.parametrize(("name", "per_parameter"), [("adamw_8bit", 2 + 8 / 64), ("muon", 4)])
def test_the_moments_are_small_and_the_estimate_knows_it(launched, name, per_parameter):
    model = plain_model(launched[1] / "start")
    assert launched[0][name, ""][1] == moment_bytes(model, name)
    assert moment_bytes(model, name) == pytest.approx(per_parameter * model.num_parameters(), rel=0.12)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_run_resumes_in_another_layout(launched, name):
    """Both round their moments or steps, so that the order of a sum shows more than it does with AdamW."""
    start, unbroken, resumed = (
        torch.cat([tensor.flatten() for _, tensor in sorted(weights(launched[1] / folder).items())])
        for folder in ("start", f"{name}/model", f"{name}-resumed/model")
    )
    assert (resumed - unbroken).norm() < 0.02 * (unbroken - start).norm()


def test_a_weight_with_a_small_gradient_and_then_none_moves_no_further_than_with_adamw(ranks):
    find_torchao()
    weight = torch.zeros(1, 256)
    moments = [torch.zeros(shape, dtype=dtype) for shape, dtype in AdamW8bit.moments(weight.shape).values()]
    for done, grad in enumerate([torch.logspace(-5, 0, 256)[None], torch.zeros(1, 256)]):
        step = SimpleNamespace(ranks=ranks, done=done, lr=LR, config=OptimConfig())
        AdamW8bit.apply([SimpleNamespace(weight=weight, grad=grad, moments=moments)], step)
    assert 1.5 * LR < weight.abs().max() < 2.5 * LR  # AdamW moves each by 1.67 times


@pytest.mark.parametrize(("family", "router"), [("llama4", "router.weight"), ("qwen3-next", "expert_gate.weight")])
def test_muon_leaves_routers_to_adamw(tmp_path, family, router):
    rules = choose_rules(plain_model(make_model(tmp_path, family)), "muon")
    assert {rule.__name__ for name, rule in rules.items() if name.endswith(router)} == {"AdamW"}


def test_a_checkpoint_of_another_optimizer_is_refused(launched, digits, here, tmp_path):
    origin = f"trainer.resume_from_path={launched[1]}/muon/checkpoints/step_1"
    with pytest.raises(UsageError, match=f"holds the moments of {KEY}=muon, which adamw cannot use"):
        here("train", *small_run(launched[1] / "start", digits, tmp_path), origin)


def test_without_torchao_the_message_says_how_to_get_it(model, digits, here, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao", None)
    with pytest.raises(UsageError, match=r"needs torchao.*\[8bit\]"):
        here("train", *small_run(model, digits, tmp_path), f"{KEY}=adamw_8bit")


def learn(ranks, task, root):
    find_torchao()
    for name in OPTIMIZERS:
        own = [f"{KEY}={name}", "reward.num_workers=1", "rollout.name=hf", "actor.use_torch_compile=false"]
        job_on(ranks, "train", [*task.settings("grpo", root / name, 30), *own])


@pytest.mark.chaos
@pytest.mark.gpu
def test_each_learns_on_two_ranks(tmp_path):
    on_ranks(2, learn, NextDigit(tmp_path), tmp_path)
    for name in OPTIMIZERS:
        curve = rewards(tmp_path / name)
        print(f"{name}: {curve[0]:.2f} to {sum(curve[-3:]) / 3:.2f}")
        assert curve[0] < 0.4 and sum(curve[-3:]) / 3 > 0.6
