"""A training step's metrics for each data source, and those of the curriculum."""

from spmd_rl.data.curriculum import Curriculum
from spmd_rl.data.tasks import TableSource
from spmd_rl.metrics import Metrics
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.types import Rollout, Task, TaskSource


def task_metrics(rollout: Rollout, tasks: TaskSource, ranks: Ranks) -> dict[str, float]:
    """Counts the groups that the filter dropped too, since it drops more of an easy or a hard source."""
    groups = rollout.groups + rollout.dropped
    own = Metrics()
    for group in groups:
        scores = [each.score.value for each in group.trajectories if each.score.value is not None]
        for source in _names(group.task, tasks):
            own.add((source, "uniform_groups"), len(set(scores)) < 2)
            for score in scores:
                own.add((source, "reward/mean"), score)
            for trajectory in group.trajectories:
                own.add((source, "response_length/mean"), group.response_length(trajectory))
    total = sum(ranks.gather(len(groups)))
    metrics = tasks.metrics() if isinstance(tasks, Curriculum) else {}
    for (source, name), summary in sorted(own.reduce(ranks.gather).items()):
        metrics[f"train/{source}/{name}"] = summary.value
        if name == "uniform_groups":
            metrics[f"train/{source}/share"] = summary.count / total
    return metrics


def _names(task: Task, tasks: TaskSource) -> list[str]:
    """As in validation, a row without a source of its own also counts under default/{file}."""
    if task.data_source == "default" and isinstance(tasks, TableSource) and isinstance(task.id, int):
        file = tasks.table.file_label(task.id)
        return ["default", f"default/{file}"] if file else ["default"]
    return [task.data_source]
