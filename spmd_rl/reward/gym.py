"""Scores a response to a row of reasoning_gym:// with that data set's own scorer."""

import ast
import asyncio
import inspect
import json
import re
from functools import cache
from typing import Any

from spmd_rl import sandbox
from spmd_rl.errors import RunError
from spmd_rl.reward.answers import last_box
from spmd_rl.thoughts import THOUGHT_END, THOUGHT_START

_RUNS_TEXT = re.compile(r"\b(eval|exec|parse_expr|sympify)\(")
# These two run nothing but the answer, so plain arithmetic need not wait for a sandbox. A power may never end.
_ARITHMETIC_GAMES = ("countdown", "puzzle24")
_ARITHMETIC = re.compile(r"(?!.*\*\*)[0-9 +\-*/()]{0,200}")
_SECONDS = 15
# It imports one module without the packages above it, which take seconds to import every data set.
_CONFINED = """
import ast, importlib, importlib.util, itertools, json, sys
module, stored, answer = json.loads(input())
for package in itertools.accumulate(module.split(".")[:-1], "{}.{}".format):
    sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
importlib.import_module(module)
from reasoning_gym.factory import create_dataset
task = ast.literal_eval(stored)
dataset = create_dataset(task["name"], **task["config"], size=1, seed=0)
print("ready", flush=True)
print("\\nscore", float(dataset.score_answer(answer, task["entry"])))
"""


def score_gym(stored: str, response: str, starts_in_thought: bool) -> dict[str, Any]:
    """The answer is in the last <answer> tags, else in the last box, else it is all that follows any thought."""
    from reasoning_gym.utils import extract_answer

    *thoughts, text = THOUGHT_END.split(response)
    is_unfinished = THOUGHT_START.search(text) or (starts_in_thought and not thoughts)
    if is_unfinished or not (answer := extract_answer(text) or last_box(text) or text.strip()):
        return {"score": 0.0, "pred": None}
    task = ast.literal_eval(stored)
    dataset, runs_text = _scorer(task["name"], repr(task["config"]))
    if runs_text and not (task["name"] in _ARITHMETIC_GAMES and _ARITHMETIC.fullmatch(answer)):
        return {"score": _score_confined(type(dataset).__module__, stored, answer), "pred": answer}
    return {"score": dataset.score_answer(answer, task["entry"]), "pred": answer}


@cache
def _scorer(name: str, config: str) -> tuple[Any, bool]:
    """The data set, and whether its scorer may run an answer as Python, as several do."""
    import reasoning_gym

    dataset = reasoning_gym.create_dataset(name, **ast.literal_eval(config), size=1, seed=0)
    source = inspect.getsource(inspect.getmodule(dataset.score_answer) or dataset.score_answer)
    return dataset, any(f"def {function}(" not in source for function in _RUNS_TEXT.findall(source))


def _score_confined(module: str, stored: str, answer: str) -> float:
    """An answer that loops or crashes scores 0, as a program does with the code grader."""
    result = asyncio.run(sandbox.run(_CONFINED, json.dumps([module, stored, answer]), _SECONDS))
    if "ready\n" not in result.stdout:
        raise RunError(f"reasoning_gym did not start in the sandbox: {result.stderr[-500:] or 'it ran out of time'}")
    found = re.search(r"\nscore (0\.\d+|1\.0)\n\Z", result.stdout)
    return float(found[1]) if found else 0.0
