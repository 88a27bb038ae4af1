"""Goes in launch.sh's `--container`: torchrun checks in at its exit barrier, then stalls until $RELEASE_FILE exists."""

import os
import runpy
import sys
import time
from pathlib import Path

from torch.distributed.elastic.utils import store

check_in = store._barrier_nonblocking


def check_in_and_stall(**arguments):
    key = check_in(**arguments)
    while not Path(os.environ["RELEASE_FILE"]).exists():
        time.sleep(0.05)
    return key


if __name__ == "__main__":
    store._barrier_nonblocking = check_in_and_stall
    sys.argv = sys.argv[sys.argv.index("torch.distributed.run") :]
    runpy.run_module("torch.distributed.run", run_name="__main__")
