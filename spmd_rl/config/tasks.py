"""Refuses settings of where tasks come from that make no sense together."""

from collections.abc import Iterator

from spmd_rl.config.schema import Config


def task_problems(config: Config, command: str) -> Iterator[str]:
    data = config.data
    weights = data.train_weights
    if data.source.path and data.train_files:
        yield "data.source replaces data.train_files: set only one of them"
    if weights and len(weights) != len(data.train_files):
        counts = f"{len(weights)} weight(s) for {len(data.train_files)}"
        yield f"data.train_weights needs one weight for each entry of data.train_files, not {counts}"
    elif len(weights) == 1:
        yield "data.train_weights would do nothing: data.train_files has one entry. List the files to be mixed"
    elif weights and not any(weights):
        yield "data.train_weights are all 0, so there is nothing to draw"
    if data.curriculum.enable and command not in ("train", "check"):
        yield f"data.curriculum has no place in {command}, which scores no samples"
    if data.curriculum.enable and config.rollout.n == 1 and not data.curriculum.decay:
        yield "data.curriculum.decay=0 needs rollout.n above 1: the pass rate of one sample is always 0 or 1"
