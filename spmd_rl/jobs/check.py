"""`spmd_rl check`: what `train` does before it loads weights, and then its plan."""

from spmd_rl.config.schema import Config
from spmd_rl.console import printable
from spmd_rl.jobs.train_plan import TrainPlan
from spmd_rl.parallel.ranks import Ranks


def check(config: Config, ranks: Ranks) -> None:
    plan = TrainPlan(config, ranks, dry_run=True)
    description = plan.describe(plan.find_start())
    if ranks.rank == 0:
        print(printable(description))
        print("The config, data and reward function are in order, and the model is on this machine.")
