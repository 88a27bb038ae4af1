"""An ordinary agent that knows nothing of training. It keeps no history, only a note of what is left to search."""

import re

import openai

RULES = "Guess a whole number. Reply with the number alone."


async def find_number(client: openai.AsyncOpenAI, secret: int) -> int | None:
    """How many guesses it took, or None after four wrong ones."""
    low, high = 1, 20
    for guesses in range(1, 5):
        note = f"The number is between {low} and {high}."
        messages = [{"role": "system", "content": RULES}, {"role": "user", "content": note}]
        reply = await client.chat.completions.create(model="policy", messages=messages, max_tokens=16)
        if not (found := re.search(r"\d+", reply.choices[0].message.content)):
            continue
        if (guess := int(found[0])) == secret:
            return guesses
        low, high = (max(low, guess + 1), high) if guess < secret else (low, min(high, guess - 1))
    return None


async def run_episode(episode) -> float:
    async with openai.AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key) as client:
        guesses = await find_number(client, int(episode.row["secret"]))
    return 1 / guesses if guesses else 0.0
