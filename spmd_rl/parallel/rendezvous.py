"""Joins the other ranks, through torchrun's store or alone."""

import os
import time
import uuid
from datetime import timedelta

import torch
import torch.distributed as dist

from spmd_rl.console import warn
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.runtime.environment import ranks_on_node

# Waits for a slow rank have no limit of their own: the supervisor ends the job when one is dead or stuck.
NO_TIMEOUT = timedelta(days=20)
_JOIN_SECONDS = 1800


def join(collective_timeout: float = 3600) -> Ranks:
    store, rank, size = _open_store()
    device, timeout = _claim_device(), timedelta(seconds=collective_timeout)
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=dist.PrefixStore("groups", store),
        rank=rank,
        world_size=size,
        timeout=timeout,
    )
    assert dist.group.WORLD is not None
    return Ranks(device, compute=dist.group.WORLD, control=new_host_group(), store=store, compute_timeout=timeout)


def new_host_group() -> dist.ProcessGroup:
    """A gloo group over all ranks. A thread that runs collectives needs one of its own."""
    return dist.new_group(backend="gloo", timeout=NO_TIMEOUT)


def ranks_per_gpu() -> int:
    return -(-ranks_on_node() // max(1, torch.cuda.device_count()))


def _open_store() -> tuple[dist.Store, int, int]:
    if "RANK" not in os.environ or "MASTER_ADDR" not in os.environ:
        return dist.HashStore(), 0, 1
    store, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=_JOIN_SECONDS)))
    return dist.PrefixStore(_agree_on_attempt(store, rank, size), store), rank, size


def _agree_on_attempt(store: dist.Store, rank: int, size: int) -> str:
    """A fresh key prefix. The store outlives torchrun's restarts, and nodes count restarts differently."""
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
