"""`rank_main` on an edited copy of the package: `python -m tests.support.other_package FOLDER PARENT_OF_THE_COPY`."""

import runpy
import sys

if __name__ == "__main__":
    for name in [name for name in sys.modules if name.partition(".")[0] == "spmd_rl"]:  # a forked rank has them
        del sys.modules[name]
    sys.path.insert(0, sys.argv.pop())
    runpy.run_module("tests.support.rank_main", run_name="__main__")
