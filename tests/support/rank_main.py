"""The program behind `on_ranks`."""

import os
import pickle
import sys
from pathlib import Path

from spmd_rl.parallel.rendezvous import join
from spmd_rl.runtime.signals import caught_signals
from spmd_rl.runtime.status import Status
from spmd_rl.runtime.supervisor import Supervisor

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    function, arguments = pickle.loads((folder / "call").read_bytes())
    with join(Status(), collective_timeout=600) as ranks:
        result = folder / str(ranks.rank)
        supervisor = Supervisor(ranks, ranks.status, 600, os._exit)
        with caught_signals(supervisor.interrupt_if_failed) as signals:
            supervisor.run(lambda: result.write_bytes(pickle.dumps(function(ranks, *arguments))), signals)
