"""Joins the other ranks: through torchrun's store, through the caller's own process group, or alone."""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

from spmd_rl.console import warn
from spmd_rl.parallel.ranks import NO_TIMEOUT, Ranks
from spmd_rl.runtime.environment import ranks_on_node
from spmd_rl.runtime.host_memory import mesh_on_host
from spmd_rl.runtime.status import Status

_JOIN_SECONDS = 1800


@contextmanager
def join(status: Status, collective_timeout: float = 3600) -> Iterator[Ranks]:
    """Gives all ranks of the job, and afterwards destroys every process group that was made for it."""
    store, rank, size = _open_store()
    store = dist.PrefixStore(_agree_on_attempt(store, rank, size), store)
    device = _claim_device()
    backend = "nccl" if device.type == "cuda" else "gloo"
    timeout = timedelta(seconds=collective_timeout)
    if dist.is_initialized():
        compute = dist.new_group(backend=backend, timeout=timeout)
    else:
        groups = dist.PrefixStore("groups", store)
        dist.init_process_group(backend, store=groups, rank=rank, world_size=size, timeout=timeout)
        compute = dist.group.WORLD
    control = dist.new_group(backend="gloo", timeout=NO_TIMEOUT)
    ranks = Ranks(device, compute, control, store, timeout, status, all_groups=[compute, control])
    try:
        yield ranks
    finally:
        ranks.abort()
        while ranks.all_groups:
            dist.destroy_process_group(ranks.all_groups.pop())
        _clear_sharding_prop_cache()  # DTensor's, which would give a later job the meshes of this one
        mesh_on_host.cache_clear()


def ranks_per_gpu() -> int:
    return -(-ranks_on_node() // max(1, torch.cuda.device_count()))


def _open_store() -> tuple[dist.Store, int, int]:
    """The store, this rank's number, and how many there are."""
    if dist.is_initialized():
        return dist.distributed_c10d._get_default_store(), dist.get_rank(), dist.get_world_size()
    if "RANK" not in os.environ or "MASTER_ADDR" not in os.environ:
        return dist.HashStore(), 0, 1
    return next(dist.rendezvous("env://", timeout=timedelta(seconds=_JOIN_SECONDS)))


def _agree_on_attempt(store: dist.Store, rank: int, size: int) -> str:
    """A fresh key prefix. The store outlives a job and torchrun's restarts, and nodes count restarts differently."""
    token = uuid.uuid4().hex
    if rank > 0:
        store.set(f"spmd_rl/hello/{rank}", token)
        attempt = store.get(f"spmd_rl/attempt/{token}").decode()
        store.add(f"{attempt}/joined", 1)
        return attempt
    deadline = time.monotonic() + _JOIN_SECONDS
    while store.add(f"{token}/joined", 0) < size - 1:
        if time.monotonic() > deadline:
            raise TimeoutError(f"not all {size} ranks started within {_JOIN_SECONDS} s")
        for hello in store.multi_get([f"spmd_rl/hello/{other}" for other in range(1, size)]):
            store.set(f"spmd_rl/attempt/{hello.decode()}", token)
        time.sleep(0.05)
    return token


def _claim_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if ranks_per_gpu() > 1:
        warn(f"{ranks_on_node()} ranks share {torch.cuda.device_count()} GPU(s): good for tests, but slow")
        # NCCL refuses two ranks on one GPU unless they seem to be on different hosts.
        os.environ.setdefault("NCCL_HOSTID", f"spmd_rl-{os.environ['RANK']}")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")
        if int(os.environ["WORLD_SIZE"]) == ranks_on_node():
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device
