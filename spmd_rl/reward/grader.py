"""The built-in grader: 1 if the final answer equals the ground truth, else 0."""

import ast
import logging
import re
from typing import Any

from spmd_rl.compat.verl.rewards import verl_rule
from spmd_rl.reward.answers import (
    as_vote,
    expected_answer,
    literal_answer,
    stated_answers,
    stated_verdict,
    visible_text,
    with_json_marked,
)
from spmd_rl.reward.choices import expected_choice, names_another, stated_choice
from spmd_rl.reward.equality import is_equal, is_rounding, is_same_value
from spmd_rl.reward.gym import score_gym
from spmd_rl.reward.notation import canonical
from spmd_rl.reward.number_words import in_digits

logging.getLogger("math_verify").setLevel(logging.ERROR)
# A text in quotes, and any that follows it without a comma, as numpy prints a list.
_QUOTED = re.compile(r"""('(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+")(?=(\s++['"])?)""")


def compute_score(data_source: str, solution_str: str, ground_truth: Any, extra_info: Any) -> dict[str, Any]:
    """A list of ground truths accepts any of them. An empty one accepts nothing.

    `extra_info["starts_in_thought"]` says that the chat template opened a thought, which the response must close.
    """
    # After several turns only the model's last counts: a tool's reply or a hint is not its answer.
    said = [message["content"] for message in extra_info.get("messages", ()) if message["role"] == "assistant"]
    if stored := extra_info.get("reasoning_gym"):
        return score_gym(stored, said[-1] if said else solution_str, extra_info.get("starts_in_thought", False))
    text = visible_text(said[-1] if said else solution_str, extra_info.get("starts_in_thought", False))
    truths = [truth for truth in map(expected_answer, _accepted(ground_truth)) if truth]
    if not any('answer"' in truth for truth in truths):  # a ground truth in JSON is compared whole
        text = with_json_marked(text)
    choices = {expected_choice(truth) for truth in truths if not names_another(truth, text)}
    if any(choices) and (choice := stated_choice(text)):
        truths = [truth for truth in truths if not expected_choice(truth)]
        if choice in choices or not truths:
            return {"score": float(choice in choices), "pred": choice}
    answers = stated_answers(text)
    if any(_is_right(answers, truth) for truth in truths):
        return {"score": 1.0, "pred": as_vote(answers)}
    literal = literal_answer(text)
    if truths and literal == str(ground_truth).strip():  # the text of a list may itself be the answer
        return {"score": 1.0, "pred": literal}
    if (verdict := stated_verdict(text)) and verdict.casefold() in map(str.casefold, truths):
        return {"score": 1.0, "pred": verdict}
    # Case does not matter in words, but it does in units: 5 mW is not 5 MW.
    if literal.casefold() in (truth.casefold().rstrip(".") for truth in truths if not truth[0].isdigit()) and literal:
        return {"score": 1.0, "pred": literal}
    return {"score": float(literal in truths or in_digits(literal) in truths), "pred": as_vote(answers)}


def score_as_verl(data_source: str, solution_str: str, ground_truth: Any, extra_info: Any) -> dict[str, Any]:
    """verl's marks and scores for its maths sets, which ignore units, and `compute_score` for any other source."""
    if not (rule := verl_rule(data_source)):
        return compute_score(data_source, solution_str, ground_truth, extra_info)
    answer = rule.find(solution_str)
    truths = [canonical(expected_answer(truth, as_written=True)) for truth in _accepted(ground_truth)]
    if rule.is_literal or answer is None:
        is_right = answer in truths
    else:
        is_right = any(truth and is_same_value(truth, answer, drop_units=True) for truth in truths)
    return {"score": rule.score(is_right, solution_str), "pred": answer} | ({"acc": is_right} if rule.wrong else {})


def _accepted(ground_truth: Any) -> list[str]:
    truths = ground_truth if isinstance(ground_truth, list) else _listed(ground_truth)
    texts = [str(truth) for truth in truths if truth is not None and truth == truth]  # nor NaN
    return texts + [short for truth in truths if isinstance(truth, float) and (short := _as_float32(truth))]


def _as_float32(number: float) -> str | None:
    """0.1 for 0.10000000149011612, which is what a float32 column makes of it."""
    if number.is_integer() or len(repr(number)) < 13:
        return None
    import numpy as np  # which most reward workers never need

    return str(np.float32(number)) if abs(number) < 1e9 and float(np.float32(number)) == number else None


def _listed(truth: Any) -> list[Any]:
    """The entries of a list that a CSV cell holds as text. Without quotes, `[1, 2]` is an interval."""
    if not isinstance(truth, str) or not re.fullmatch(r"""\[[^"']*+["'].*\]""", truth.strip(), re.DOTALL):
        return [truth]
    # A lone backslash is LaTeX: \frac does not begin with a form feed.
    escaped = re.sub(r"""(\\(?:[\\"']|u[\da-fA-F]{4}))|\\""", lambda match: match[1] or "\\\\", truth.strip())
    try:
        entries = ast.literal_eval(_QUOTED.sub(lambda match: match[1] + "," * bool(match[2]), escaped))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return [truth]
    return entries if isinstance(entries, list) else [truth]


def _is_right(answers: list[str], truth: str) -> bool:
    """Several answers are right as one list, or if the others repeat or round the first: 90 minutes or 1.5 hours."""
    if 1 < len(answers) <= 3 and all(
        is_equal(answers[0], each) or is_rounding(answers[0], each) for each in answers[1:]
    ):
        answers = answers[:1] if is_equal(truth, answers[0]) else answers
    return bool(answers) and is_equal(truth, ", ".join(answers))
