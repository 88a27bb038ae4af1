"""Runs a job as one rank of a supervised whole. The commands and the Python API all come through here."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pkgutil import resolve_name
from typing import Any, NoReturn

from spmd_rl.config.arguments import Argument
from spmd_rl.config.load import dump_config, load_translated
from spmd_rl.config.schema import Config
from spmd_rl.console import say, say_here, show
from spmd_rl.errors import RunError, UsageError
from spmd_rl.in_memory import noting_changes
from spmd_rl.run.snapshots import with_run_settings
from spmd_rl.runtime.cleanup import leaving_nothing_behind
from spmd_rl.runtime.environment import prepare_environment
from spmd_rl.runtime.signals import caught_signals
from spmd_rl.runtime.status import Status

Job = Callable[..., Any]  # takes the config, the ranks and the event loop
_JOBS = {"train": "train:train", "sft": "sft:sft", "dpo": "dpo:dpo", "check": "check:check"}
_JOBS |= {"generate": "offline:generate", "eval": "offline:evaluate", "doctor": "doctor:doctor"}


def launch(
    command: str,
    settings: Sequence[Argument],
    given: Mapping[str, Any] | None = None,
    job: Job | None = None,
    exit: Callable[[int], NoReturn] | None = None,
    **options: Any,
) -> Any:
    """Returns the job's result. `given` sets keys to Python objects, and `job` replaces the command's own.

    The command line passes `exit`, with which the supervisor ends the process on a failure or a stop.
    """
    if threading.current_thread() is not threading.main_thread():
        raise UsageError("a job needs the process's signals, so it must be started from the main thread")
    try:
        settings = with_run_settings(settings) if command == "eval" else settings
        config, translation = load_translated(settings, "check" if command == "doctor" else command, given)
    except UsageError as error:
        if not (exit and "RANK" in os.environ):
            raise
        return _supervised(Config(), partial(_raise, error), exit)  # all ranks have it, and one shows it
    if notice := translation.notice():
        say(notice)
        if command == "check":
            show(f"# The same, as a config of our own:\n{dump_config(config, only_changes=True)}")
    with leaving_nothing_behind(), noting_changes(given or {}):
        prepare_environment()  # before torch is imported
        job = partial(job or resolve_name(f"spmd_rl.jobs.{_JOBS[command]}"), **options)
        if command == "doctor":
            from spmd_rl.doctor.report import patience

            return _supervised(config, job, exit, seconds=patience(config.trainer))
        if command != "check" and (config.model.path or config.reward.reward_model.model_path):
            job = partial(_unless_gpus_idle, job)
        return _supervised(config, job, exit)


def _supervised(config: Config, job: Job, exit: Callable[[int], NoReturn] | None, **joining: Any) -> Any:
    from spmd_rl.parallel.rendezvous import join
    from spmd_rl.runtime.event_loop import BackgroundLoop
    from spmd_rl.runtime.supervisor import Supervisor

    def give_up(error: RunError) -> None:
        """Ends a command whose ranks have not joined, and so have no supervisor yet."""
        if exit:
            say_here(f"error: {error}")
            exit(1)

    stall_timeout = config.trainer.stall_timeout
    with ExitStack() as stack:
        try:
            # Collectives wait longer than the stall timeout, whose report says much more than NCCL's.
            ranks = stack.enter_context(join(Status(), 2 * stall_timeout + 10, give_up=give_up, **joining))
        except RunError as error:
            give_up(error)
            raise
        supervisor = Supervisor(ranks, ranks.status, stall_timeout, exit)
        with caught_signals(supervisor.interrupt_if_failed) as signals, closing(BackgroundLoop(ranks.device)) as loop:
            return supervisor.run(partial(job, config, ranks, loop), signals)


def _unless_gpus_idle(job: Job, config: Config, ranks: Any, loop: Any) -> Any:
    from spmd_rl.parallel.devices import first_gpu_problem

    if problem := first_gpu_problem(ranks):
        raise UsageError(problem)
    return job(config, ranks, loop)


def _raise(error: Exception, *arguments: Any) -> None:
    raise error
