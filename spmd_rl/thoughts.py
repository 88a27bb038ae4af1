"""The marks that reasoning models put around a thought."""

import re

THOUGHT_START = re.compile(r"<(?:seed:)?think(?:ing)?>|\[THINK\]")
THOUGHT_END = re.compile(r"</(?:seed:)?think(?:ing)?>|\[/THINK\]")


def opens_thought(prompt: str) -> bool:
    """Whether a rendered prompt ends by opening a thought, so that the response starts inside it."""
    return bool(re.search(rf"(?:{THOUGHT_START.pattern})$", prompt.rstrip()[-20:]))


def is_thought_mark(token: str) -> bool:
    return bool(THOUGHT_START.fullmatch(token) or THOUGHT_END.fullmatch(token))
