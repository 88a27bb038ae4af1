"""Runs a job as one rank of a supervised whole."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import NoReturn

from spmd_rl.config.load import load_config
from spmd_rl.config.schema import Config, TrainerConfig
from spmd_rl.errors import UsageError
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.parallel.rendezvous import join
from spmd_rl.parallel.supervisor import Supervisor

Job = Callable[[Config, Ranks], None]
_JOBS = {"train": "train", "sft": "sft", "check": "check", "generate": "generate", "eval": "evaluate"}


def launch(command: str, arguments: Sequence[str], job: Job | None = None) -> NoReturn:
    """Exits the process. `job` replaces the command's own, for benchmarks and tests."""
    try:
        config = load_config(arguments, command)
    except UsageError as error:  # every rank has it, and the supervisor shows it once
        Supervisor(join(), TrainerConfig().stall_timeout).run(partial(_raise, error))
    chosen = job or find_job(command)
    stall_timeout = config.trainer.stall_timeout
    # Longer than the stall timeout, whose report says much more than NCCL's.
    ranks = join(collective_timeout=2 * stall_timeout + 10)
    Supervisor(ranks, stall_timeout).run(partial(chosen, config, ranks))


def find_job(command: str) -> Job:
    return getattr(import_module(f"spmd_rl.jobs.{_JOBS[command]}"), _JOBS[command])


def _raise(error: Exception) -> None:
    raise error
