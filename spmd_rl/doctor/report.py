"""Runs each check on all ranks, within a time limit, and prints what the nodes found."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from spmd_rl.config.schema import TrainerConfig
from spmd_rl.console import show
from spmd_rl.errors import RunError, UsageError
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.runtime.diagnosis import describe_failure
from spmd_rl.runtime.environment import node_name


class Fault(Exception):
    """What a check found wrong on this rank, and the cure. The other checks still run."""


def patience(trainer: TrainerConfig) -> float:
    """The seconds that ranks get to join, and for each check but the tiny run."""
    return trainer.stall_timeout / 10


class Report:
    def __init__(self, ranks: Ranks, seconds: float) -> None:
        self._ranks = ranks
        self._seconds = seconds
        self.failed: list[str] = []

    def check(self, name: str, function: Callable[[], str], advice: str, is_timed: bool = True) -> None:
        """Prints a line for each distinct result. If `function` hangs or breaks, the job ends with `advice`."""
        status = self._ranks.status
        status.enter(name)
        hang = RunError(f"{node_name()} did not finish this check within {self._seconds:g} s. {advice}")
        with self._time_limit(hang, is_timed):
            try:
                result = "ok", function()
            except Fault as fault:
                result = "FAIL", str(fault)
            except Exception as error:  # other ranks may be in a collective, so there is no going on
                is_explained = isinstance(error, RunError | UsageError)
                cause = error if is_explained else describe_failure(error, self._ranks.rank, status.phase_name)
                raise RunError(f"{cause}\nThat was on {node_name()}. {advice}") from error
        self._print(name, self._ranks.gather((result, node_name())))

    @contextmanager
    def _time_limit(self, error: RunError, is_timed: bool) -> Iterator[None]:
        status = self._ranks.status
        # A rank that waits for another leaves the report to that one.
        timer = threading.Timer(self._seconds, lambda: status.is_waiting or status.fail(error))
        if is_timed:
            timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def _print(self, name: str, results: list[tuple[tuple[str, str], str]]) -> None:
        alike = defaultdict(list)
        for result, node in dict.fromkeys(results):
            alike[result].append(node)
        for (verdict, text), nodes in alike.items():
            where = f"{', '.join(nodes)}: " if verdict == "FAIL" or len(alike) > 1 else ""
            show(f"{verdict:5}{name:11}{where}{text}")
        if any(verdict == "FAIL" for verdict, _ in alike):
            self.failed.append(name)
        self._ranks.barrier()  # so that no rank ends the job before the lines are out
