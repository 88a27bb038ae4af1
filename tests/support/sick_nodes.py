"""The command line, with each of torchrun's ranks as a node of its own. The first argument has each one's faults."""

import json
import os
import resource
import sys
import time

import torch


def environment(changes):
    os.environ.update(changes)


def folder(path):
    os.chdir(path)


def open_files(limit):
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))


def packages(path):
    sys.path.insert(0, path)


def late(seconds):
    time.sleep(seconds)


def gpu(is_available):
    torch.cuda.is_available = lambda: is_available


def late_to_connect(seconds):
    """Leaves the others waiting inside gloo, as a firewall does."""
    torch.distributed.init_process_group = lambda *arguments, **options: time.sleep(seconds)


def syncs(count):
    """The engine keeps its weights after so many syncs."""
    from spmd_rl.rollout.weight_sync import WeightSync

    load = WeightSync._load
    first = []

    def stale(self, engine, weights):
        first.append([(name, tensor.clone()) for name, tensor in weights])
        load(self, engine, first[:count][-1])

    WeightSync._load = stale


if __name__ == "__main__":
    from spmd_rl.cli import app

    rank = os.environ.get("RANK", "0")
    os.environ.update(GROUP_RANK=rank, LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    for name, argument in json.loads(sys.argv.pop(1))[int(rank)].items():
        globals()[name](argument)
    app(prog_name="spmd_rl")
