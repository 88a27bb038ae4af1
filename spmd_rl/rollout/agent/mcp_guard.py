"""A program that runs an MCP server, and ends it and all that it started once the rank hangs up or is killed.

The SDK alone leaves a stuck server behind when the rank is killed, and a server's children whenever it exits.
"""

import json
import os
import select
import signal
import sys
import threading
import time
from pathlib import Path

from spmd_rl.runtime.children import fork_under_guard
from spmd_rl.runtime.signals import STOP_SIGNALS

SERVER_VARIABLE = "SPMD_RL_MCP_SERVER"  # command, environment and folder as JSON; any user could read arguments
_GRACE_SECONDS = 3  # the SDK sends SIGTERM 2 s after it hangs up, and would kill this guard 2 s later


def _cut_after_hang_up(requests: int, lifeline: int) -> None:
    poll = select.poll()
    poll.register(requests, select.POLLHUP)
    poll.poll()
    time.sleep(_GRACE_SECONDS)
    os.write(lifeline, b"\n")


def main() -> None:
    command, environment, folder = json.loads(os.environ[SERVER_VARIABLE])
    for number in (*STOP_SIGNALS, signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, lambda *_: None)  # the guard outlasts them, and `exec` gives the server the defaults
    requests = os.dup(0)
    reader, writer = os.pipe()
    os.dup2(reader, 0)  # where the guard listens
    threading.Thread(target=_cut_after_hang_up, args=(os.dup(requests), writer), daemon=True).start()
    group = os.getpgrp()
    fork_under_guard(requests)
    os.setpgid(0, group)  # the one that the SDK signals
    os.dup2(requests, 0)
    try:
        os.chdir(Path(folder).expanduser())
        os.execvpe(os.path.expanduser(command[0]), command, environment)  # noqa: PTH111 (Path would drop a "./")
    except OSError as error:
        sys.exit(f"cannot run {command[0]!r} in {folder!r}: {error.strerror}")


if __name__ == "__main__":
    main()
