"""Validation inside `train`: the figures of `eval`, under verl's metric names."""

from pathlib import Path

import numpy as np

from spmd_rl.console import say, warn
from spmd_rl.errors import RunError
from spmd_rl.jobs.train_plan import TrainPlan
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.run.samples import write_samples
from spmd_rl.run.tally import Tally
from spmd_rl.runtime.status import status

OVERALL = "val-aux/reward/mean"  # over the rows of all sources


def validate(plan: TrainPlan, step: int) -> tuple[dict[str, float], float]:
    prompts, folder = plan.val_prompts, plan.config.trainer.validation_data_dir
    assert prompts
    tally, kept = Tally(), []
    with status.phase("testing"):
        for group in plan.sampler.sweep(prompts, np.arange(len(prompts)), plan.val_recipe, version=step):
            tally.add(group.prompt.data_source, [sample.score for sample in group.samples])
            if folder:
                kept.append(group)
        plan.ranks.stop_if_asked()
        if folder:
            write_samples(Path(folder).expanduser() / f"{step}.jsonl", kept, plan.source.decode, plan.ranks)
        metrics = _named(combine_tallies(tally, plan.ranks), plan.val_recipe.n)
    shown = [f"{name.removeprefix('val-core/')} {value:.3f}" for name, value in metrics.items() if "val-core" in name]
    say(f"validation at step {step}: {', '.join(shown)}")
    return metrics, metrics[OVERALL]


def combine_tallies(own: Tally, ranks: Ranks) -> Tally:
    total = Tally()
    for tally in ranks.gather(own):
        total.merge(tally)
    if total.mean_score() is None:
        raise RunError(f"the reward failed for every sample. One cause:\n{total.first_failure}")
    if total.first_failure:
        warn(f"some rewards failed; those samples count only in `failed`. One cause:\n{total.first_failure}")
    return total


def _named(tally: Tally, n: int) -> dict[str, float]:
    metrics = {OVERALL: tally.mean_score() or 0.0}
    for source, figures in tally.figures().items():
        for figure, (mean, error) in figures.items():
            name = f"reward/mean@{n}" if figure == "score" else figure
            metrics[f"val-{'core' if '@' in name else 'aux'}/{source}/{name}"] = mean
            if error is not None:
                metrics[f"val-aux/{source}/{name}/stderr"] = error
    return metrics
