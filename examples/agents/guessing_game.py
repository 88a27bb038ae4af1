"""A custom episode: find a number by its hints. Each row's answer is the secret number."""

import re
from typing import Any

GUESSES = 4


async def run_episode(episode: Any) -> float:
    secret = int(episode.ground_truth)
    for used in range(GUESSES):
        turn = await episode.generate(max_tokens=12)
        guesses = [int(digits) for digits in re.findall(r"\d{1,6}", turn.text)]
        if guesses == [secret]:
            return 1 - used / (2 * GUESSES)
        hint = "Say one number." if len(guesses) != 1 else "Higher." if guesses[0] < secret else "Lower."
        if used + 1 < GUESSES:
            episode.add_messages({"role": "user", "content": hint})
    return 0.0
