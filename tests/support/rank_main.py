"""The program behind `on_ranks`."""

import pickle
import sys
from pathlib import Path

from spmd_rl.parallel.rendezvous import join
from spmd_rl.runtime.supervisor import Supervisor

if __name__ == "__main__":
    folder, ranks = Path(sys.argv[1]), join()
    function, arguments = pickle.loads((folder / "call").read_bytes())
    result = folder / str(ranks.rank)
    Supervisor(ranks, 600).run(lambda: result.write_bytes(pickle.dumps(function(ranks, *arguments))))
