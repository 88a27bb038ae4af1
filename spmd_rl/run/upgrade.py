"""What is said of a run that the first release began, which saved in format 1 and read some rows differently."""

from typing import Any

from spmd_rl.console import warn
from spmd_rl.run.checkpoint import Checkpoint
from spmd_rl.run.identity import TRAINING_TASKS, Identity

_OTHER_FILES = (
    "An earlier release began this run. From a folder or glob it read every split, where only train is read now, and "
    "no Arrow, .bz2, .xz or .zst file. To go on with the same rows, list the files that it read in the order of their "
    "paths, as in data.train_files=[data/test.jsonl,data/train.jsonl]."
)
_OTHER_TOKENS = (
    "It ignored a message's loss, weight, train, training and function_call, and the columns system, system_prompt, "
    "enable_thinking and chat_template_kwargs. They count now, so rows that have them train on other tokens from here "
    "on, as may tool calls and thoughts"
)
_OTHER_SCORES = "The built-in grader has changed since, so the same answer may get another score from here on"


def why_rows_differ(record: dict[str, Any], identity: Identity) -> list[str]:
    """A line for the refusal to resume, if the upgrade may be why the run's rows are no longer the same."""
    is_affected = (
        record.get("format_version") == 1 and record["identity"].get(TRAINING_TASKS) != identity[TRAINING_TASKS]
    )
    return [_OTHER_FILES] if is_affected else []


def warn_of_upgrade(checkpoint: Checkpoint, identity: Identity) -> None:
    """Says what changes for the run, although its settings and rows are the same."""
    if checkpoint.format_version > 1:
        return
    if identity["command"] == "sft":
        warn(f"an earlier release wrote {checkpoint.folder}. {_OTHER_TOKENS}")
    elif not identity["content of reward.custom_reward_function.path"] or identity["reward.weights"].get("grader"):
        warn(f"an earlier release wrote {checkpoint.folder}. {_OTHER_SCORES}")
