"""Formulas against values worked by hand."""

import math

import pytest
import torch

from spmd_rl.algorithms import advantages, losses
from spmd_rl.algorithms.correction import importance_weights
from spmd_rl.algorithms.kl import adapted_kl_coef, kl_estimate
from spmd_rl.algorithms.sequences import discounted_sums, on_last_tokens
from spmd_rl.config.schema import ActorConfig, CorrectionConfig, OptimConfig
from spmd_rl.engine.optimizer import learning_rate

CLIPS = ActorConfig(clip_ratio_high=0.28)


def floats(*values):
    return torch.tensor(values, dtype=torch.float32)


def loss_and_gradient(name, ratios, gains, lengths):
    """The old log-probs are -1."""
    new = torch.tensor([math.log(ratio) - 1 for ratio in ratios], requires_grad=True)
    found, _ = losses.POLICY_LOSSES[name](new, -torch.ones(len(new)), floats(*gains), torch.tensor(lengths), CLIPS)
    found.sum().backward()
    return pytest.approx(found.tolist() + new.grad.tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("estimator", "expected"),
    [
        (advantages.grpo, [1.5, -0.5, -0.5, -0.5]),
        (advantages.centred, [0.75, -0.25, -0.25, -0.25]),
        (advantages.rloo, [1, -1 / 3, -1 / 3, -1 / 3]),
        (advantages.opo, [0.6, -0.4, -0.4, -0.4]),
        (advantages.lead, [1, 0, 0, 0]),
        (advantages.passk, [2, 0, 0, 0]),
    ],
)
def test_group_estimators(estimator, expected):
    """Then come a group of one, and one whose rewards are equal."""
    rewards, groups = floats(1, 0, 0, 0, 3, 0.1, 0.1, 0.1), torch.tensor([7, 7, 7, 7, 2, 5, 5, 5])
    found = advantages.by_group(estimator, rewards, torch.tensor([4, 1, 2, 3, 9, 3, 7, 11]), groups).tolist()
    assert found[:5] == pytest.approx([*expected, 3], abs=1e-5) and found[5:] == [0, 0, 0]


def test_rewards_flow_back_only_within_their_sequence():
    lengths = torch.tensor([3, 1, 2])
    rewards = on_last_tokens(floats(8, 5, -2), lengths)
    assert discounted_sums(rewards, lengths, 0.5).tolist() == [2, 4, 8, 5, -1, -2]
    assert discounted_sums(torch.ones(1000), torch.tensor([999, 1]), 1).tolist() == [*range(999, 0, -1), 1]


def test_gae():
    """The deltas are 0, 0, 4 and 3."""
    assert advantages.gae(floats(0, 0, 8, 5), floats(1, 2, 4, 2), torch.tensor([3, 1]), 0.5, 0.5).tolist() == [
        0.25,
        1,
        4,
        3,
    ]


def test_whitening_spans_the_parts_of_a_batch():
    overall = advantages.moments(floats(1, 3)) + advantages.moments(floats()) + advantages.moments(floats(5))
    assert advantages.whiten(floats(1, 3, 5), overall).tolist() == [-1, 0, 1]
    for equal in (floats(0.1), floats(0.1, 0.1, 0.1)):
        assert not advantages.whiten(equal, advantages.moments(equal)).any()


def test_overlong_penalty():
    assert advantages.overlong_penalty(torch.tensor([1, 80, 85, 100]), 100, 20, 2).tolist() == [0, 0, -0.5, -2]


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
    assert loss_and_gradient("vanilla", [ratio], [advantage], [1]) == [loss, gradient]


def test_gspo_clips_whole_sequences():
    """Their ratios are 1.1 and 2."""
    found = loss_and_gradient("gspo", [2.2, 0.55, 4, 1], [2, 2, 1, 1], [2, 2])
    assert found == [-2.2, -2.2, -1.28, -1.28, -2.2, -2.2, 0, 0]


def test_cispo_keeps_a_clipped_tokens_gradient():
    assert loss_and_gradient("cispo", [1, math.e**2], [2, 1], [2]) == [2, -1.28, -2, -1.28]


def test_sapo():
    ratio = 1 + math.log(3)  # its gate is 3/4, with slope 3/16
    assert loss_and_gradient("sapo", [ratio, 1], [1, -1], [2]) == [-3, 2 / 1.05, -0.75 * ratio, 1]


def test_value_loss():
    found, clipped = losses.value_loss(floats(0.2, 2, -2), floats(0, 0, 0), floats(1.2, 2.5, 1), 0.5)
    assert found.tolist() == pytest.approx([0.5, 2, 4.5]) and clipped.tolist() == [False, True, False]


@pytest.mark.parametrize(("level", "expected"), [("token", [2, 0.5, 1.5, 1.5]), ("sequence", [1.5, 1.5, 2, 2])])
def test_importance_weights(level, expected):
    found = importance_weights(floats(3, 0.5, 1.5, 1.5).log(), torch.tensor([2, 2]), CorrectionConfig(level))
    assert found.tolist() == pytest.approx(expected)


def test_kl_controller():
    assert [adapted_kl_coef(2, kl, 0.1, 50, 100) for kl in (0, 0.11, 5)] == pytest.approx([1.8, 2.1, 2.2])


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
