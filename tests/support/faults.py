"""Runs the real command line with one fault injected: `python -m tests.support.faults FAULT_JSON train ...`."""

import asyncio
import errno
import functools
import importlib
import json
import os
import signal
import sys
import time
from pathlib import Path

PLACES = {
    "rollout": "spmd_rl.rollout.backends.hf.engine:_decode",
    "reward": "spmd_rl.reward.scorer:Scorer.score",
    "backward": "spmd_rl.engine.learner:Learner._backward",
    "optimizer": "spmd_rl.engine.optimizer:Optimizer.step",
    "shard": "torch.distributed.checkpoint.filesystem:_write_files_from_queue",
    "validation": "spmd_rl.jobs.train:validate",
    "journal": "spmd_rl.run.journal:Journal.append",
    "output": "spmd_rl.run.output_file:publish",
    "sync": "spmd_rl.rollout.weight_sync:WeightSync.sync",
    "send": "spmd_rl.rollout.weight_sync:WeightSync._load",
    "step": "spmd_rl.jobs.train:Trainer.step",
}


def _wrap(place, replacement, rank=None):
    """`replacement(call number from 1, original, *arguments)`. It holds only on torchrun's first attempt."""
    if rank not in (None, int(os.environ.get("RANK", 0))) or int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)):
        return
    module, _, path = PLACES[place].partition(":")
    *owners, name = path.split(".")
    owner = functools.reduce(getattr, owners, importlib.import_module(module))
    original, calls = getattr(owner, name), iter(range(1, 10**9))
    setattr(owner, name, lambda *args, **kwargs: replacement(next(calls), original, *args, **kwargs))


def _act(action):
    print(f"FAULT at {time.time()}", file=sys.stderr, flush=True)
    if action == "raise":
        raise ZeroDivisionError("injected fault")
    if action == "full":
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    if action == "oom":
        import torch

        torch.empty(1 << 50)
    if action == "hang":
        time.sleep(3600)
    os.kill(os.getpid(), signal.Signals[action])
    time.sleep(1)  # until the supervisors have passed it on


def at(place, call, action, rank=None):
    """Before that call, raise, fill the disk, run out of memory, hang, or send ourselves a signal."""

    def replacement(number, original, *args, **kwargs):
        if number == call:
            _act(action)
        return original(*args, **kwargs)

    _wrap(place, replacement, rank)


def slow(place, seconds, rank=None):
    _wrap(place, lambda _, original, *args, **kwargs: time.sleep(seconds) or original(*args, **kwargs), rank)


def slow_rewards(seconds, rank):
    """The nth sample's reward arrives after n times that long."""

    async def replacement(number, original, *args):
        await asyncio.sleep(number * seconds)
        return await original(*args)

    _wrap("reward", replacement, rank)


def skip_sync(call):
    _wrap("sync", lambda number, original, *a, **k: None if number == call else original(*a, **k))


def alter_sync(call, name, factor):
    """Scales one tensor of a sync, or leaves it out if `factor` is None."""

    def replacement(number, original, weight_sync, engine, weights):
        if number == call:
            weights = ((n, t * factor if n == name else t) for n, t in weights if n != name or factor is not None)
        original(weight_sync, engine, weights)

    _wrap("send", replacement)


def infinite_gradient(calls, rank):
    def replacement(number, original, optimizer, *args):
        if number in calls:
            next(iter(optimizer._parameters.values())).grad.to_local()[0] = float("inf")
        return original(optimizer, *args)

    _wrap("optimizer", replacement, rank)


def record_resources(path):
    """No fault: after each step, appends what the rank and its children hold."""
    import psutil

    def replacement(number, original, *args):
        metrics = original(*args)
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        usage = {
            "rss": sum(process.memory_info().rss for process in family),
            "files": sum(process.num_fds() for process in family),
            "shm": len(list(Path("/dev/shm").iterdir())),
        }
        with Path(path).open("a") as file:
            file.write(json.dumps(usage) + "\n")
        return metrics

    _wrap("step", replacement, rank=0)


if __name__ == "__main__":
    from spmd_rl.cli import app
    from spmd_rl.runtime.environment import prepare_environment

    prepare_environment()
    name, *arguments = json.loads(sys.argv.pop(1))
    globals()[name](*arguments)
    app(prog_name="spmd_rl")
