"""`spmd_rl check`: what `train` does before it loads weights, and then its plan."""

from spmd_rl.config.schema import Config
from spmd_rl.console import printable
from spmd_rl.engine.memory.sizing import Sizing
from spmd_rl.errors import UsageError
from spmd_rl.jobs.train_plan import TrainPlan
from spmd_rl.parallel.ranks import Ranks


def check(config: Config, ranks: Ranks, gpus: int = 0, gpu_gib: float = 0) -> None:
    """With `gpus` it first estimates memory, for which it needs neither data nor weights."""

    def show(text: str) -> None:
        if ranks.rank == 0:
            print(printable(text), flush=True)

    if gpus:
        show(Sizing(config, gpu_gib).describe(gpus))
    if config.data.train_files:
        plan = TrainPlan(config, ranks, dry_run=True)
        show(plan.describe(plan.find_start()))
        show("The config, data and reward function are in order, and the model is on this machine.")
    elif not gpus:
        raise UsageError("data.train_files is required, unless --gpus asks only for an estimate of memory")
