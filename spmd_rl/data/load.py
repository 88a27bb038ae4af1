"""Opens the tasks that a config names."""

from spmd_rl.config.schema import SourceConfig, TrainerConfig
from spmd_rl.data.curriculum import Curriculum
from spmd_rl.data.in_memory import UserSource
from spmd_rl.data.mixture import Mixture
from spmd_rl.data.rows import TaskReader, Tokeniser
from spmd_rl.data.table import Table
from spmd_rl.data.tasks import TableSource
from spmd_rl.errors import UsageError
from spmd_rl.in_memory import InMemory
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.types import TaskSource
from spmd_rl.usercode import describe_failure, load_function


def open_tasks(
    files: list[str],
    key: str,
    reader: TaskReader,
    tokeniser: Tokeniser,
    ranks: Ranks,
    seed: int,
    kind: type[TableSource] = TableSource,
) -> TableSource:
    table = Table(files, key, reader.config, ranks.status.progress, gather=ranks.gather)
    return kind(table, reader, tokeniser, ranks, seed)


def open_training_tasks(reader: TaskReader, tokeniser: Tokeniser, ranks: Ranks, seed: int) -> TableSource | UserSource:
    config = reader.config
    first = _make_source(config.source) if config.source.path else config.train_files[0]
    if not (isinstance(first, InMemory) and isinstance(first.value, TaskSource)):
        kind = Curriculum if config.curriculum.enable else Mixture
        return open_tasks(config.train_files, "data.train_files", reader, tokeniser, ranks, seed, kind)
    if config.curriculum.enable:
        raise UsageError("data.curriculum draws from rows. A TaskSource chooses its own tasks, in `get` and `update`")
    return UserSource(first, reader, tokeniser, ranks)


def _make_source(config: SourceConfig) -> InMemory:
    assert config.path
    make = load_function(config.path, config.name, "data.source", list(config.kwargs))
    try:
        source = make(**config.kwargs)
    except Exception as error:
        raise UsageError(f"data.source: {config.name} in {config.path} raised {describe_failure(error)}") from error
    if not isinstance(source, TaskSource):
        raise UsageError(f"data.source: {config.name} must give a spmd_rl.TaskSource, not a {type(source).__name__}")
    return InMemory(config.name, source)


def total_steps(config: TrainerConfig, tasks: int | None, batch_size: int) -> int:
    if not (config.total_training_steps or tasks):
        raise UsageError("a TaskSource without a length has no epochs: set trainer.total_training_steps")
    return config.total_training_steps or -(-config.total_epochs * (tasks or 0) // batch_size)
