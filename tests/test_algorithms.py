"""Formulas against values worked by hand."""

import math

import pytest
import torch

from spmd_rl.algorithms.advantages import grpo_advantages
from spmd_rl.algorithms.losses import clipped_policy_loss, kl_estimate
from spmd_rl.config.schema import OptimConfig
from spmd_rl.engine.optimizer import learning_rate


def test_grpo():
    rewards, groups = torch.tensor([1, 3, 0, 0, 0, 0.1, 0.1, 0.1]), torch.tensor([7, 2, 7, 7, 7, 5, 5, 5])
    assert grpo_advantages(rewards, groups)[:5].tolist() == pytest.approx([1.5, 3, -0.5, -0.5, -0.5], abs=1e-5)
    assert grpo_advantages(rewards, groups)[5:].tolist() == [0, 0, 0]
    assert grpo_advantages(rewards, groups, divide_by_std=False)[:3].tolist() == [0.75, 3, -0.25]


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "gradient"),
    [
        (1.1, 2, -2.2, -2.2),
        (1.5, 2, -2.56, 0),
        (0.5, 2, -1, -1),
        (0.5, -2, 1.6, 0),
        (2, -2, 4, 4),
        (5, -2, 6, 0),
        (math.exp(200), -2, 6, 0),
        (math.exp(200), 0, 0, 0),
    ],
)
def test_clipped_loss(ratio, advantage, loss, gradient):
    log_prob = torch.tensor([math.log(ratio)], requires_grad=True)
    found, _ = clipped_policy_loss(log_prob, torch.zeros(1), torch.tensor([float(advantage)]), 0.2, 0.28, 3)
    found.backward()
    assert (found.item(), log_prob.grad.item()) == pytest.approx((loss, gradient))


@pytest.mark.parametrize(
    ("kinds", "expected"),
    [
        ("k1 kl", [0.5, -200]),
        ("abs", [0.5, 200]),
        ("k2 mse", [0.125, 20_000]),
        ("k3 low_var_kl", [math.exp(-0.5) - 0.5, 10]),
    ],
)
def test_kl(kinds, expected):
    for kind in kinds.split():
        found = kl_estimate(torch.tensor([-1.0, -201]), torch.tensor([-1.5, -1]), kind)
        assert found.tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [8] * 6),
        ({"lr_warmup_steps_ratio": 0.5}, [8 / 3, 16 / 3, 8, 8, 8, 8]),
        ({"lr_warmup_steps": 2, "lr_scheduler_type": "linear"}, [4, 8, 8, 6, 4, 2]),
        ({"lr_warmup_steps": 3, "lr_scheduler_type": "cosine", "min_lr_ratio": 0.5}, [8 / 3, 16 / 3, 8, 8, 7, 5]),
    ],
)
def test_schedules(settings, expected):
    assert [learning_rate(OptimConfig(lr=8, **settings), step, 6) for step in range(1, 7)] == pytest.approx(expected)
