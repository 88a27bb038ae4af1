"""Trains each example algorithm on a small task with three seeds, and draws docs/algorithms.png."""

import os
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from tests.support.jobs import ROOT, run
from tests.support.next_digit import EXAMPLES, NextDigit, rewards

STEPS, SEEDS = 60, 3


def curves(task: NextDigit, example: str, folder: Path) -> np.ndarray:
    found = []
    for seed in range(SEEDS):
        run("train", *task.settings(example, folder / str(seed), STEPS), f"trainer.seed={seed}", "rollout.name=hf")
        found.append(rewards(folder / str(seed)))
    return np.array(found)


def main() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    figure, panels = plt.subplots(2, 4, figsize=(10, 4.6), sharex=True, sharey=True, layout="constrained")
    with tempfile.TemporaryDirectory() as scratch:
        task = NextDigit(Path(scratch))
        for example, panel in zip(EXAMPLES, panels.flat, strict=True):
            seeds = curves(task, example, Path(scratch, example))
            print(f"{example}: from {seeds[:, :3].mean(1).round(2)} to {seeds[:, -5:].mean(1).round(2)}", flush=True)
            panel.plot(range(1, STEPS + 1), seeds.T, color="tab:blue", alpha=0.3, linewidth=0.8)
            panel.plot(range(1, STEPS + 1), seeds.mean(0), color="tab:blue", linewidth=1.8)
            panel.set(title=example, ylim=(0, 1.02))
            panel.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(f"Step (thin: each of {SEEDS} seeds; thick: their mean)")
    figure.supylabel("Share of right answers")
    figure.savefig(ROOT / "docs/algorithms.png", dpi=90)


if __name__ == "__main__":
    main()
