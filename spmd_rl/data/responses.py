"""The responses that a row holds already, which `eval` scores."""

from typing import Any

from spmd_rl.config.schema import DataConfig
from spmd_rl.console import say
from spmd_rl.data.columns import MISSING, lookup, structured
from spmd_rl.data.limits import RowError
from spmd_rl.data.messages import without_nulls
from spmd_rl.errors import UsageError
from spmd_rl.types import Score, Sequence, Task, Trajectory


def has_responses(row: dict[str, Any]) -> bool:
    return lookup(row, "responses") is not MISSING


def stored_responses(task: Task, stored: dict[str, Any]) -> list[str]:
    """The responses that data.transform made, or else those of the row as it is stored."""
    texts = lookup(task.row if has_responses(task.row) else stored, "responses")
    if texts is MISSING:
        raise RowError("no column 'responses' to score")
    if isinstance(texts, str):
        is_list = texts.lstrip().replace(" ", "").startswith(('["', "['", "[]", '[\n"'))
        texts = structured(texts, "responses") if is_list else [texts]
    if texts is not None and not (isinstance(texts, list) and all(isinstance(text, str) for text in texts)):
        raise RowError(f"field responses must be a list of texts, not {texts!r:.80}")
    return texts or []


def stored_trajectories(task: Task, stored: dict[str, Any]) -> list[Trajectory]:
    """The responses with what else `generate` wrote about them, so that a reward sees what it would have seen then."""
    in_thought = bool(task.extra_info.get("starts_in_thought"))
    trajectories = [Trajectory(text=text, starts_in_thought=in_thought) for text in stored_responses(task, stored)]
    names = "finish_reasons", "starts_in_thought", "transcripts", "given_turns", "turn_details", "token_ids"
    lists = {name: structured(lookup(stored, name), name) for name in names}
    lists = {name: values for name, values in lists.items() if isinstance(values, list)}
    for trajectory, reason in zip(trajectories, lists.get("finish_reasons", ()), strict=False):
        trajectory.finish_reason = reason
        if reason == "error":
            trajectory.score = Score(failure="error", detail="its episode had failed when it was sampled")
    for trajectory, in_thought in zip(trajectories, lists.get("starts_in_thought", ()), strict=False):
        trajectory.starts_in_thought = bool(in_thought)
    for trajectory, transcript in zip(trajectories, lists.get("transcripts", ()), strict=False):
        trajectory.messages = transcript[len(task.messages) :]
        if not task.is_answered_in(transcript):
            trajectory.messages = transcript  # the episode wrote its own prompt
            trajectory.prompt_length = 0
    for trajectory, places in zip(trajectories, lists.get("given_turns", ()), strict=False):
        trajectory.given_turns = places or []
    for trajectory, details in zip(trajectories, lists.get("turn_details", ()), strict=False):
        trajectory.extra_info = without_nulls(details)
    for trajectory, ids in zip(trajectories, lists.get("token_ids", ()), strict=False):
        trajectory.sequences = [Sequence(ids)] if isinstance(ids, list) else []
    return trajectories


def needs_sampling(first_row: dict[str, Any], config: DataConfig, model: str | None, is_graded: bool) -> bool:
    """Whether a job must sample responses, rather than score those that the rows hold."""
    is_answered = has_responses(first_row)
    if is_answered and not is_graded and not config.overwrite:
        raise UsageError("data.path has a `responses` column already. Set data.overwrite=true to replace it")
    if not model and config.transform.path:
        return False  # the transform may make the column
    if not is_answered and not model:
        columns = ", ".join(map(repr, first_row))
        raise UsageError(f"data.path has no `responses` column (it has {columns}), so model.path is required")
    if is_answered and is_graded and model:
        say("data.path has `responses`, so those are scored, and model.path is not used")
    return not (is_answered and is_graded)
