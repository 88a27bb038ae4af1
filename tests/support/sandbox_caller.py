"""A process that runs a program for each line of its input, on a kernel that lacks the calls in its arguments."""

import asyncio
import dataclasses
import errno
import json
import os
import signal
import sys

from spmd_rl import UsageError, sandbox
from spmd_rl.sandbox import kernel, seccomp

NUMBERS = {"unshare": {"x86_64": 272, "aarch64": 97}[os.uname().machine], "landlock": 444}


def lack(name):
    code = seccomp._step(seccomp._LOAD, 0) + seccomp._step(seccomp._JUMP_IF_EQUAL, NUMBERS[name], skip_if_not=1)
    code += seccomp._return(seccomp._FAIL | errno.ENOSYS) + seccomp._return(seccomp._ALLOW)
    kernel.forbid_new_privileges()
    kernel.add_filter(code, seccomp.numbers()["seccomp"])


if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])  # as a rank's loop does
    for name in sys.argv[1:]:
        lack(name)
    for line in sys.stdin:
        try:
            answer = dataclasses.asdict(asyncio.run(sandbox.run(**json.loads(line))))
        except UsageError as error:
            answer = {"refusal": str(error)}
        print(json.dumps(answer), flush=True)
