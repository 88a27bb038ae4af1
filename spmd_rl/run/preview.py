"""What `check` shows of the tasks and the rewards, so that a wrong template or reward is seen before training."""

import textwrap
from collections.abc import Callable
from statistics import fmean

import numpy as np

from spmd_rl.data.rows import is_empty_truth
from spmd_rl.types import Score, Task, Trajectory

ALL_FAILED = "The reward FAILED on every one, with the cause shown above. So it probably will in training."
_SCORED_TASKS = 8
_NO_ANSWER = "I do not know."
_LONGEST_SHOWN = 4000  # characters


def describe_prompts(prompts: list[list[int]], decode: Callable[[list[int]], str], limit: int) -> list[str]:
    if not (prompts := list(filter(None, prompts))):
        return ["The episodes write their own prompts."]
    text = decode(prompts[0])
    if len(text) > _LONGEST_SHOWN:
        half = _LONGEST_SHOWN // 2
        text = f"{text[:half]}\n[... {len(text) - 2 * half} characters ...]\n{text[-half:]}"
    shortest, median, high, longest = np.percentile(list(map(len, prompts)), [0, 50, 90, 100], method="higher")
    return [
        f"The first prompt, as the model will see it ({len(prompts[0])} tokens):",
        *(f"  | {line}" for line in text.split("\n")),
        f"Tokens in the first {len(prompts)} prompts: at least {shortest}, median {median}, "
        f"90% up to {high}, at most {longest}. The limit is {limit}.",
    ]


def describe_scores(tasks: list[Task], score: Callable[[Task, Trajectory], Score], source: str | None) -> list[str]:
    """Scores made-up responses to the first tasks, those with a plain answer if any has one."""
    answered = [task for task in tasks if _own_answer(task) is not None]
    tasks = (answered or tasks)[:_SCORED_TASKS]
    forms = {"the row's own answer": "{}", "the same in a box": "\\boxed{{{}}}"} if answered else {}
    forms["no answer"] = _NO_ANSWER
    lines = [f"Mean reward on {len(tasks)} rows{f' of {source}' if source else ''}, for a response that is:"]
    means = []
    for name, form in forms.items():
        responses = [form.format(_own_answer(task)) for task in tasks]
        scores = [
            score(task, Trajectory(finish_reason="stop", text=text))
            for task, text in zip(tasks, responses, strict=True)
        ]
        values = [each.value for each in scores if each.value is not None]
        means.append(fmean(values) if values else -np.inf)
        shown = f"{means[-1]:.3g}" if values else "none"
        failures = f" (the reward failed on {len(tasks) - len(values)})" if len(values) < len(tasks) else ""
        lines.append(f"  {name}, such as {textwrap.shorten(responses[0], 60)!r}: {shown}{failures}")
    if max(means) == -np.inf:
        lines.append(ALL_FAILED)
    elif not answered:
        lines.append("No right answer was tried, since these rows hold none. data.answer_key can name its column.")
    elif max(means[:-1]) <= means[-1]:
        lines.append(
            "A row's own answer earns no more than no answer. Unless the reward wants a form of its own, check it, "
            "and data.answer_key."
        )
    return lines


def _own_answer(task: Task) -> str | None:
    truth = task.ground_truth
    if isinstance(truth, list) and truth:  # any of several answers
        truth = truth[0]
    return str(truth) if isinstance(truth, str | int | float) and not is_empty_truth(truth) else None
