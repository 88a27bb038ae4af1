"""The marks that reasoning models put around a thought."""

import re

THOUGHT_START = re.compile(r"<(?:seed:)?think(?:ing)?>|\[THINK\]")
THOUGHT_END = re.compile(r"</(?:seed:)?think(?:ing)?>|\[/THINK\]")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")  # of a message; each template reads its own
OPENING_TOKENS = 32  # so many of a prompt's last tokens hold any mark


def opens_thought(prompt: str) -> bool:
    """Whether a rendered prompt ends by opening a thought, so that the response starts inside it."""
    return bool(re.search(rf"(?:{THOUGHT_START.pattern})$", prompt.rstrip()[-20:]))


def split_thought(text: str, starts_inside: bool) -> tuple[str, str]:
    """The thought that a turn begins with, and the rest. One that never ends leaves no rest."""
    start = THOUGHT_START.match(text.lstrip())
    if not (start or starts_inside):
        return "", text
    thought, *rest = THOUGHT_END.split(text.lstrip()[start.end() if start else 0 :], maxsplit=1)
    return thought.strip(), "".join(rest).lstrip("\n")


def is_thought_mark(token: str) -> bool:
    return bool(THOUGHT_START.fullmatch(token) or THOUGHT_END.fullmatch(token))
