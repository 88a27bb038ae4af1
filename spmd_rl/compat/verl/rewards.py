"""The values of `data_source` that verl knows, and where its rules look for their answers."""

import re
from collections.abc import Callable
from typing import NamedTuple

from spmd_rl.reward.answers import last_box

_TAIL = 300  # characters at a response's end
_BOX_TAIL = 100
_MATH = ("lighteval/MATH", "DigitalLearningGmbH/MATH-lighteval", "HuggingFaceH4/MATH-500")
_DAPO = ("math", "math_dapo", "math_dapo_reasoning")
_CODE = ("codecontests", "apps", "codeforces", "taco")


class Rule(NamedTuple):
    summary: str
    find: Callable[[str], str | None]
    wrong: float = 0.0
    is_literal: bool = False
    has_form: Callable[[str], bool] | None = None  # worth a tenth of the score

    def score(self, is_right: bool, response: str) -> float:
        score = 1.0 if is_right else self.wrong
        return 0.9 * score + 0.1 * self.has_form(response) if self.has_form else score


def verl_rule(data_source: str) -> Rule | None:
    if data_source == "openai/gsm8k":
        return Rule("1 or 0, by the number after `#### `", _after_hashes, is_literal=True)
    if data_source in _MATH:
        return Rule("1 or 0, by the last box", last_box)
    if data_source in _DAPO or data_source.startswith("aime"):
        return Rule("1 or -1, by `Answer:` or else a box", _answer_line, wrong=-1.0)
    if data_source == "hiyouga/geometry3k":
        return Rule("0.9 by the last box, and 0.1 for a thought before a box", last_box, has_form=_thinks_then_boxes)
    return None


def is_maths(data_source: str) -> bool:
    """Whether verl grades the source as maths. Such rows often share a file with its code sources."""
    return bool(verl_rule(data_source)) or data_source.startswith("numina_")


def needs_own_reward(data_source: str) -> bool:
    return data_source in _CODE or data_source.startswith("searchR1_")


def _after_hashes(response: str) -> str | None:
    numbers = re.findall(r"(?<=#### )-?[\d.,]+", response[-_TAIL:], re.ASCII)
    return numbers[-1].replace(",", "") if numbers else None


def _thinks_then_boxes(response: str) -> bool:
    return response.startswith("<think>") and "}" in response.partition("</think>")[2].partition("\\boxed{")[2]


def _answer_line(response: str) -> str | None:
    lines = re.findall(r"answer\s*:\s*(.+)", response[-_TAIL:], re.IGNORECASE)
    if not lines:
        return last_box(response[-_BOX_TAIL:])
    result = lines[-1].rpartition("=")[2]
    return last_box(result) or (result.split("$")[1] if result.count("$") > 1 else result).strip()
