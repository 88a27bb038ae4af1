"""Validation inside `train`: the figures of `eval`, under verl's metric names."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from spmd_rl.console import say, warn
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.run.samples import Decode, sample_rows, write_samples
from spmd_rl.run.tally import Tally, every_sample_failed
from spmd_rl.types import Group


def validate(
    sweep: Callable[[int], Iterator[Group]],
    n: int,
    folder: Path | None,
    decode: Decode,
    ranks: Ranks,
    step: int,
    file_label: Callable[[int], str | None],
) -> tuple[dict[str, float], float | None]:
    """The metrics, and the mean score over the rows of all sources, which is None unless every sample has a score.

    `sweep` samples this rank's share at a step. Failed rewards and unwritten samples only lead to a warning.
    """
    tally = Tally()
    kept = []
    with ranks.status.phase("testing"):
        for group in sweep(step):
            tally.add(
                group.task.data_source, [trajectory.score for trajectory in group.trajectories], file_label(group.draw)
            )
            if folder:
                kept.append(group)
        ranks.stop_if_asked()
        if folder:
            try:
                write_samples(
                    folder / f"{step}.jsonl", kept, partial(sample_rows, decode=decode, is_trained=False), ranks
                )
            except OSError as error:
                warn(f"the samples of the validation at step {step} could not be written: {error}")
        tally.reduce(ranks)
    overall = tally.mean_score()
    metrics = {} if overall is None else {"val-aux/reward/mean": overall}
    if (error_of_mean := tally.scores().standard_error) is not None:
        metrics["val-aux/reward/mean/stderr"] = error_of_mean
    for source, figure, summary in tally.figures():
        name = f"reward/mean@{n}" if figure == "score" else figure
        metrics[f"val-{'core' if '@' in name else 'aux'}/{source}/{name}"] = summary.value
        if summary.standard_error is not None:
            metrics[f"val-aux/{source}/{name}/stderr"] = summary.standard_error
    if overall is None:
        warn(f"validation at step {step}: " + every_sample_failed("", tally.first_failure))
        return metrics, None
    shown = [f"{name.removeprefix('val-core/')} {value:.3f}" for name, value in metrics.items() if "val-core" in name]
    say(f"validation at step {step}: {', '.join(shown)}")
    return metrics, overall if tally.is_whole() else None
