"""`spmd_rl eval`."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from spmd_rl.config.schema import Config
from spmd_rl.jobs.offline import OfflineJob
from spmd_rl.parallel.ranks import Ranks


def evaluate(config: Config, ranks: Ranks) -> None:
    with _output_to_stderr():
        figures = OfflineJob(config, ranks, is_graded=True).run()
    if ranks.rank == 0:
        print(json.dumps(figures))


@contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Standard output is for the figures alone, whatever the engine's or the reward's processes print."""
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)
