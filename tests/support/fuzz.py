"""Seeded inputs for fuzz tests. `make fuzz` sets SPMD_RL_FUZZ_SCALE, which multiplies their number."""

import os

SCALE = int(os.environ.get("SPMD_RL_FUZZ_SCALE", 1))


def mutated(rng, text, fragments):
    """The text or bytes, with a few stretches cut, repeated or replaced by fragments."""
    for _ in range(rng.randint(1, 3)):
        start = rng.randint(0, len(text))
        end = min(len(text), start + rng.choice((0, 1, 1, 5, 40)))
        text = text[:start] + rng.choice((text[:0], text[start:end] * 2, rng.choice(fragments))) + text[end:]
    return text
