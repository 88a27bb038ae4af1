"""Runs a job as one rank of a supervised whole."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import NoReturn

from spmd_rl.config.load import dump_config, load_translated
from spmd_rl.config.schema import Config, TrainerConfig
from spmd_rl.console import say
from spmd_rl.errors import UsageError
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.parallel.rendezvous import join
from spmd_rl.runtime.supervisor import Supervisor

Job = Callable[[Config, Ranks], None]
_JOBS = {"train": "train", "sft": "sft", "check": "check", "generate": "generate", "eval": "evaluate"}


def launch(command: str, arguments: Sequence[str], job: Job | None = None, **options: float) -> NoReturn:
    """Exits the process. `job` replaces the command's own, for benchmarks and tests. `options` go to it."""
    try:
        config, translation = load_translated(arguments, command)
    except UsageError as error:  # every rank has it, and the supervisor shows it once
        Supervisor(join(), TrainerConfig().stall_timeout).run(partial(_raise, error))
    if notice := translation.notice():
        say(notice)
    chosen = job or find_job(command)
    stall_timeout = config.trainer.stall_timeout
    # Longer than the stall timeout, whose report says much more than NCCL's.
    ranks = join(collective_timeout=2 * stall_timeout + 10)
    if command == "check" and notice and ranks.rank == 0:
        print(f"# The same, as a config of our own:\n{dump_config(config, only_changes=True)}", flush=True)
    Supervisor(ranks, stall_timeout).run(partial(chosen, config, ranks, **options))


def find_job(command: str) -> Job:
    return getattr(import_module(f"spmd_rl.jobs.{_JOBS[command]}"), _JOBS[command])


def _raise(error: Exception) -> None:
    raise error
