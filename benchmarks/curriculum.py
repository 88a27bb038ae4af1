"""How many samples the curriculum needs for the held-out score of uniform draws, on tasks of mixed difficulty.

A prompt is a kind, a letter that means nothing, and a digit. A two-layer model starts out able to do one kind (repeat
the digit), right a quarter of the time on another (the next digit), and with no chance on the third (a random code).
Each kind is a third of the tasks, and held-out tasks have other letters.
"""

import os
import random
import tempfile
from pathlib import Path

import numpy as np
import torch

import spmd_rl
from tests.support.models import BOS, EOS, SYMBOLS, make_model, plain_model

STEPS, EVERY, SEEDS = 150, 10, 3
TRAINED_LETTERS, HELD_OUT_LETTERS = "abcd", "xy"


def rows(letters: str) -> list[dict[str, str]]:
    code = random.Random(letters).randrange
    return [
        {"question": f"{kind}{letter}{digit}", "answer": str(answer)}
        for letter in letters
        for digit in range(10)
        for kind, answer in (("=", digit), ("+", (digit + 1) % 10), ("?", code(1000, 10000)))
    ]


def start_model(folder: Path) -> str:
    model = plain_model(make_model(folder, "qwen2", initializer_range=0.1, tie_word_embeddings=False))
    optimizer = torch.optim.Adam(model.parameters(), 4e-3)
    draw = random.Random(0)

    def example() -> list[int]:
        kind = draw.choice("=+?")
        digit = draw.randrange(10)
        knows = kind == "=" or (kind == "+" and draw.random() < 1 / 6)
        answer = (digit + (kind == "+")) % 10 if knows else draw.randrange(10)
        text = ["<u>", kind, draw.choice(TRAINED_LETTERS + HELD_OUT_LETTERS), str(digit), "<a>", str(answer)]
        return [BOS, *map(SYMBOLS.index, text), EOS]

    for _ in range(500):
        ids = torch.tensor([example() for _ in range(256)])
        model(ids, labels=ids.masked_fill(torch.arange(8) < 6, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return str(folder)


def held_out_scores(model: str, folder: Path, seed: int, has_curriculum: bool) -> list[float]:
    settings = {"model.path": model, "trainer.default_local_dir": folder, "trainer.seed": seed, "trainer.logger": []}
    settings |= {"trainer.total_training_steps": STEPS, "trainer.test_freq": EVERY, "actor.optim.lr": 3e-4}
    settings |= {"data.train_batch_size": 8, "data.max_response_length": 2, "data.curriculum.enable": has_curriculum}
    settings |= {"rollout.val_kwargs": {"n": 16, "temperature": 1}, "rollout.max_num_seqs": 256}
    run = spmd_rl.train(settings, data=rows(TRAINED_LETTERS), val_data=rows(HELD_OUT_LETTERS))
    return [row[name] for row in run.metrics if (name := "val-core/default/reward/mean@16") in row]


def main() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as scratch:
        model = start_model(Path(scratch, "start"))
        uniform, curriculum = (
            np.array([held_out_scores(model, Path(scratch, f"{on}{seed}"), seed, on) for seed in range(SEEDS)])
            for on in (False, True)
        )
    for name, scores in (("uniform", uniform), ("curriculum", curriculum)):
        print(f"{name}, every {EVERY} steps, mean of {SEEDS} seeds: {scores.mean(0).round(3).tolist()}")
    for seed, (plain, own) in enumerate(zip(uniform, curriculum, strict=True)):
        step = next((EVERY * n for n, score in enumerate(own) if score >= plain[-1]), None)
        print(f"seed {seed}: uniform ends at {plain[-1]:.3f} after {STEPS} steps; the curriculum is there at {step}")


if __name__ == "__main__":
    main()
