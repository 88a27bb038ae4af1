"""How many samples the curriculum needs for the held-out score of uniform draws, on tasks of mixed difficulty.

A prompt is a kind, a letter that means nothing, and a digit. A two-layer model starts out able to do one kind (repeat
the digit), right a quarter of the time on another (the next digit), and with no chance on the third (a random code).
Held-out tasks have other letters, and a third of them are of each kind.
"""

import os
import random
import tempfile
from pathlib import Path

import numpy as np
import torch

import spmd_rl
from tests.support.models import BOS, EOS, SYMBOLS, make_model, plain_model

STEPS, EVERY, SEEDS = 90, 10, 3
TRAINED_LETTERS, HELD_OUT_LETTERS = "abcdefg", "xy"
MIXES = {"an eighth": (7, 2, 7), "a third": (4, 4, 4)}  # by the share that can be learned: the letters of each kind


def rows(letters: str, mix: tuple[int, ...]) -> list[dict[str, str]]:
    code = random.Random(letters).randrange
    answers = {"=": lambda digit: digit, "+": lambda digit: (digit + 1) % 10, "?": lambda _: code(1000, 10000)}
    return [
        {"question": f"{kind}{letter}{digit}", "answer": str(answers[kind](digit))}
        for kind, count in zip(answers, mix, strict=True)
        for letter in letters[:count]
        for digit in range(10)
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


def held_out_scores(model: str, mix: str, seed: int, has_curriculum: bool) -> list[float]:
    folder = Path(model).with_name(f"{mix} {seed} {has_curriculum}")
    settings = {"model.path": model, "trainer.default_local_dir": folder, "trainer.seed": seed, "trainer.logger": []}
    settings |= {"trainer.total_training_steps": STEPS, "trainer.test_freq": EVERY, "actor.optim.lr": 3e-4}
    settings |= {"data.train_batch_size": 8, "data.max_response_length": 2, "data.curriculum.enable": has_curriculum}
    settings |= {"rollout.val_kwargs": {"n": 16, "temperature": 1}, "rollout.max_num_seqs": 256}
    run = spmd_rl.train(settings, data=rows(TRAINED_LETTERS, MIXES[mix]), val_data=rows(HELD_OUT_LETTERS, (2, 2, 2)))
    return [row[name] for row in run.metrics if (name := "val-core/default/reward/mean@16") in row]


def compare(model: str, mix: str) -> None:
    uniform, curriculum = (
        np.array([held_out_scores(model, mix, seed, is_on) for seed in range(SEEDS)]) for is_on in (False, True)
    )
    print(f"{mix} of the tasks can be learned. Held-out scores every {EVERY} steps, the mean of {SEEDS} seeds:")
    print(f"  uniform    {uniform.mean(0).round(3)}\n  curriculum {curriculum.mean(0).round(3)}")
    for seed, (plain, own) in enumerate(zip(uniform, curriculum, strict=True)):
        step = next((EVERY * n for n, score in enumerate(own) if score >= plain[-1]), None)
        print(
            f"  seed {seed}: uniform ends at {plain[-1]:.3f}, which the curriculum reaches at step {step}", flush=True
        )


def main() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as scratch:
        model = start_model(Path(scratch, "start"))
        for mix in MIXES:
            compare(model, mix)


if __name__ == "__main__":
    main()
