"""Trains each example and each variant on a small task with three seeds, and draws docs/algorithms.png."""

import os
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch

from spmd_rl.jobs.launch import launch
from tests.support.jobs import ROOT
from tests.support.next_digit import EXAMPLES, NextDigit, rewards

STEPS = 20
SEEDS = 3
COLUMNS = 6
_REWARD = ROOT / "benchmarks/right_and_short.py"
_ESTIMATOR = "algorithm.adv_estimator="
_CORRECTION = "algorithm.rollout_correction."
_TWO_UPDATES = "actor.ppo_mini_batch_size=5"  # with one, all ratios are 1
_LOSS = f"{_TWO_UPDATES} actor.policy_loss.loss_mode="
_BYPASS = f"{_CORRECTION}bypass_mode=true"
# Each goes on top of the grpo example. Shares and bounds are set so that they bite in updates of 80 tokens.
VARIANTS = {
    "gdpo": f"{_ESTIMATOR}gdpo algorithm.gdpo_reward_keys=[score,short] custom_reward_function.path={{own}}",
    "gpg": f"{_ESTIMATOR}gpg actor.policy_loss.loss_mode=gpg",
    "grpo_passk": f"{_ESTIMATOR}grpo_passk rollout.n=2 data.train_batch_size=40",
    "token baseline": f"{_ESTIMATOR}optimal_token_baseline",
    "tir token baseline": f"{_ESTIMATOR}tir_optimal_token_baseline",
    "dppo_tv": f"{_LOSS}dppo_tv actor.clip_ratio=0.05",
    "dppo_kl": f"{_LOSS}dppo_kl actor.clip_ratio=0.005",
    "geo_mean": f"{_LOSS}geo_mean",
    "clip_cov": f"{_LOSS}clip_cov actor.policy_loss.clip_cov_ratio=0.03 actor.policy_loss.clip_cov_lb=0.1",
    "kl_cov": f"{_LOSS}kl_cov actor.policy_loss.kl_cov_ratio=0.03",
    "bypass": f"{_TWO_UPDATES} {_BYPASS}",
    "weighted bypass": f"{_LOSS}gpg {_BYPASS} {_CORRECTION}rollout_is=sequence "
    f"{_CORRECTION}rollout_is_batch_normalize=true",
    "rejection": f"{_TWO_UPDATES} {_BYPASS} {_CORRECTION}rollout_rs=token_k1 {_CORRECTION}rollout_rs_threshold=1.2",
    "weight mask": f"rollout.max_staleness=1 {_CORRECTION}rollout_is=token {_CORRECTION}rollout_is_lower=0.8 "
    f"{_CORRECTION}rollout_is_threshold=1.25",
    "renormalize": "rollout.top_p=0.9 rollout.renormalize=true",
    "grpo + teacher's k3": "distillation.teacher_path={teacher} distillation.distillation_loss_coef=0.1 "
    "distillation.loss_mode=k3 distillation.use_policy_gradient=false",
}


def curves(task: NextDigit, name: str, folder: Path) -> np.ndarray:
    found = []
    for seed in range(SEEDS):
        settings = task.settings("grpo" if name in VARIANTS else name, folder / str(seed), STEPS)
        settings += [each.format(teacher=task.teacher, own=_REWARD) for each in VARIANTS.get(name, "").split()]
        with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
            launch("train", [*settings, f"trainer.seed={seed}", "rollout.name=hf", "reward.num_workers=1"])
        found.append(rewards(folder / str(seed)))
    return np.array(found)


def draw(results: dict[str, np.ndarray]) -> None:
    rows = -(-len(results) // COLUMNS)
    figure, panels = plt.subplots(rows, COLUMNS, figsize=(12, 2 * rows), sharex=True, sharey=True, layout="constrained")
    for (name, seeds), panel in zip(results.items(), panels.flat, strict=False):
        panel.plot(range(1, STEPS + 1), seeds.T, color="tab:blue", alpha=0.3, linewidth=0.8)
        panel.plot(range(1, STEPS + 1), seeds.mean(0), color="tab:blue", linewidth=1.8)
        panel.set(title=name, ylim=(0, 1.02))
        panel.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(f"Step (thin: each of {SEEDS} seeds; thick: their mean)")
    figure.supylabel("Share of right answers")
    figure.savefig(ROOT / "docs/algorithms.png", dpi=80)


def main(names: list[str]) -> None:
    """With names, it runs only those, and draws nothing."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        task = NextDigit(Path(scratch))
        for number, name in enumerate(names or (*EXAMPLES, *VARIANTS)):
            seeds = curves(task, name, Path(scratch, str(number)))
            print(f"{name}: from {seeds[:, :3].mean(1).round(2)} to {seeds[:, -5:].mean(1).round(2)}", flush=True)
            results[name] = seeds
    if not names:
        draw(results)


if __name__ == "__main__":
    main(sys.argv[1:])
