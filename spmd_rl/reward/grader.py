"""The built-in grader: 1 if the final answer equals the ground truth, else 0."""

import logging
import re
from typing import Any

import math_verify

from spmd_rl.compat.verl.rewards import verl_rule
from spmd_rl.reward.answers import as_number, expected_answer, final_answer, literal_answer

logging.getLogger("math_verify").setLevel(logging.ERROR)


def compute_score(data_source: str, solution_str: str, ground_truth: Any, extra_info: Any) -> dict[str, Any]:
    """A list of ground truths accepts any of them. An empty one accepts nothing."""
    # After several turns only the model's last counts: a tool's reply or a hint is not its answer.
    said = [message["content"] for message in extra_info.get("messages", ()) if message["role"] == "assistant"]
    response = said[-1] if said else solution_str
    expected = _expected(ground_truth)
    answer = final_answer(response)
    literal = literal_answer(response)
    if literal and literal.casefold() in (truth.casefold().rstrip(".") for truth in expected):
        return {"score": 1.0, "pred": literal}
    return {"score": float(_is_right(answer, expected)), "pred": answer}


def score_as_verl(data_source: str, solution_str: str, ground_truth: Any, extra_info: Any) -> dict[str, Any]:
    """verl's marks and scores for its maths sets, and `compute_score` for any other source."""
    if not (rule := verl_rule(data_source)):
        return compute_score(data_source, solution_str, ground_truth, extra_info)
    answer = rule.find(solution_str)
    expected = _expected(ground_truth)
    is_right = answer in expected if rule.is_literal else _is_right(answer, expected)
    return {"score": 1.0 if is_right else rule.wrong, "pred": answer} | ({"acc": is_right} if rule.wrong else {})


def _expected(ground_truth: Any) -> list[str]:
    truths = ground_truth if isinstance(ground_truth, list) else [ground_truth]
    return [expected_answer(str(truth)) for truth in truths if truth is not None and truth == truth]  # nor NaN


def _is_right(answer: str | None, expected: list[str]) -> bool:
    return answer is not None and any(truth and _equal(truth, answer) for truth in expected)


def _equal(truth: str, answer: str) -> bool:
    numbers = as_number(truth), as_number(answer)
    if None not in numbers:
        return numbers[0] == numbers[1]
    if _bare(truth) == _bare(answer):
        return True
    if re.fullmatch(r"[Nn]o|[^\W\d]{3,}[\w ]*", truth):  # as a product of letters, a word would equal its anagrams
        return truth.casefold() == _bare(answer, keep_spaces=True).casefold()
    return math_verify.verify(_parse(truth), _parse(answer))


def _bare(answer: str, keep_spaces: bool = False) -> str:
    text = re.sub(r"\\text(?:bf)?\{([^{}]*)\}", r"\1", answer).strip("$ ")
    return text if keep_spaces else re.sub(r"\s", "", text)


def _parse(answer: str) -> list[Any]:
    """Only as LaTeX: math-verify's other reader hands text to sympy's eval."""
    config = [math_verify.LatexExtractionConfig(boxed_match_priority=0)]
    return math_verify.parse(f"\\boxed{{{answer.strip('$')}}}", config, extraction_mode="first_match")
