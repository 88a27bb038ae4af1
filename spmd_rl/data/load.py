"""Opens the tasks that a config names."""

from spmd_rl.config.schema import TrainerConfig
from spmd_rl.data.in_memory import UserSource
from spmd_rl.data.rows import TaskReader, Tokeniser
from spmd_rl.data.table import Table
from spmd_rl.data.tasks import TableSource
from spmd_rl.errors import UsageError
from spmd_rl.in_memory import InMemory
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.types import TaskSource


def open_tasks(
    files: list[str], key: str, reader: TaskReader, tokeniser: Tokeniser, ranks: Ranks, seed: int
) -> TableSource:
    return TableSource(Table(files, key, reader.config, ranks.status.progress), reader, tokeniser, ranks, seed)


def open_training_tasks(reader: TaskReader, tokeniser: Tokeniser, ranks: Ranks, seed: int) -> TableSource | UserSource:
    files = reader.config.train_files
    if isinstance(files[0], InMemory) and isinstance(files[0].value, TaskSource):
        return UserSource(files[0], reader, tokeniser, ranks)
    return open_tasks(files, "data.train_files", reader, tokeniser, ranks, seed)


def total_steps(config: TrainerConfig, tasks: int | None, batch_size: int) -> int:
    if not (config.total_training_steps or tasks):
        raise UsageError("a TaskSource without a length has no epochs: set trainer.total_training_steps")
    return config.total_training_steps or -(-config.total_epochs * (tasks or 0) // batch_size)
