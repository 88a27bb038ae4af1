"""Joins the other ranks: through torchrun's store, through the caller's own process group, or alone."""

import json
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import NamedTuple, cast

import torch
import torch.distributed as dist
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

from spmd_rl.console import warn
from spmd_rl.errors import RunError
from spmd_rl.parallel.network import GLOO_INTERFACE, address_towards, choose_gloo_interface
from spmd_rl.parallel.ranks import NO_TIMEOUT, Ranks
from spmd_rl.runtime.environment import node_name, ranks_on_node, spans_nodes
from spmd_rl.runtime.host_memory import mesh_on_host
from spmd_rl.runtime.status import Status

JOIN_SECONDS = 1800
GiveUp = Callable[[RunError], object]


class _Member(NamedTuple):
    """What ranks must know of each other before they can make a process group."""

    node: str
    has_gpu: bool
    address: str | None  # on the route to MASTER_ADDR, in a job of several nodes


@contextmanager
def join(
    status: Status,
    collective_timeout: float = 3600,
    seconds: float = JOIN_SECONDS,
    give_up: GiveUp = lambda error: None,
) -> Iterator[Ranks]:
    """Gives all ranks of the job, and afterwards destroys every process group that was made for it.

    Ranks have `seconds` to start, and as long to connect. Nothing interrupts that, so another thread calls `give_up`.
    """
    with _explaining(f"has no contact with rank 0's node, at {os.environ.get('MASTER_ADDR')}", "See that node's log"):
        store, rank, size = _open_store(seconds)
        store, members = _roll_call(store, rank, size, seconds)
    # Ranks with different backends would wait for each other for ever. On the CPU they can say what is wrong.
    device = _claim_device() if all(member.has_gpu for member in members) else torch.device("cpu")
    timeout = timedelta(seconds=collective_timeout)
    with _callers_group_unbound():
        with _connecting(seconds, give_up):
            _choose_interface(members, rank)
            compute = _compute_group(device, store, rank, size, timeout)
            control = dist.new_group(backend="gloo", timeout=NO_TIMEOUT)
        ranks = Ranks(device, compute, control, store, timeout, status, all_groups=[compute, control])
        try:
            yield ranks
        finally:
            _leave(ranks)


def ranks_per_gpu() -> int:
    return -(-ranks_on_node() // max(1, torch.cuda.device_count()))


@contextmanager
def _callers_group_unbound() -> Iterator[None]:
    """Hides the `device_id` of a caller's process group, with which `rollout.ranks` would hang.

    torch then has all ranks outside a new group wait in an NCCL split, even if the group is gloo's and makes none.
    """
    if (world := dist.group.WORLD) is None:
        yield
        return
    device, world.bound_device_id = world.bound_device_id, None
    try:
        yield
    finally:
        world.bound_device_id = device


def _compute_group(
    device: torch.device, store: dist.Store, rank: int, size: int, timeout: timedelta
) -> dist.ProcessGroup:
    backend = "nccl" if device.type == "cuda" else "gloo"
    if dist.is_initialized():
        return dist.new_group(backend=backend, timeout=timeout)
    groups = dist.PrefixStore("groups", store)
    dist.init_process_group(backend, store=groups, rank=rank, world_size=size, timeout=timeout)
    return cast(dist.ProcessGroup, dist.group.WORLD)


def _leave(ranks: Ranks) -> None:
    ranks.abort()
    while ranks.all_groups:
        dist.destroy_process_group(ranks.all_groups.pop())
    _clear_sharding_prop_cache()  # DTensor's, which would give a later job the meshes of this one
    mesh_on_host.cache_clear()


def _open_store(seconds: float) -> tuple[dist.Store, int, int]:
    """The store, this rank's number, and how many there are."""
    if dist.is_initialized():
        return dist.distributed_c10d._get_default_store(), dist.get_rank(), dist.get_world_size()
    if "RANK" not in os.environ or "MASTER_ADDR" not in os.environ:
        return dist.HashStore(), 0, 1
    store, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=seconds)))
    store.set_timeout(timedelta(seconds=JOIN_SECONDS))  # NCCL waits in it for ranks that are busy
    return store, rank, size


def _roll_call(store: dist.Store, rank: int, size: int, seconds: float) -> tuple[dist.Store, list[_Member]]:
    """A fresh part of the store, and all ranks. The store outlives a job and torchrun's restarts."""
    attempt = _ask_for_attempt(store, rank, seconds) if rank > 0 else uuid.uuid4().hex
    fresh = dist.PrefixStore(attempt, store)
    keys = [f"member/{other}" for other in range(size)]
    master = os.environ.get("MASTER_ADDR") if spans_nodes() else None
    own = _Member(node_name(), torch.cuda.is_available(), master and address_towards(master))
    fresh.set(keys[rank], json.dumps(own))
    if rank == 0:
        _announce_attempt(store, attempt, size, seconds)
    else:
        with suppress(dist.DistStoreError):
            fresh.wait(keys, timedelta(seconds=seconds))
    if not fresh.check(keys):
        raise _absence([other for other in range(size) if not fresh.check([keys[other]])], seconds)
    return fresh, [_Member(*json.loads(member)) for member in fresh.multi_get(keys)]


def _ask_for_attempt(store: dist.Store, rank: int, seconds: float) -> str:
    """Rank 0's key prefix. Nodes count restarts differently, so it answers each rank's own token."""
    token = uuid.uuid4().hex
    store.set(f"spmd_rl/hello/{rank}", token)
    try:
        store.wait([f"spmd_rl/attempt/{token}"], timedelta(seconds=seconds))
    except dist.DistStoreError:
        raise _absence([0], seconds) from None
    return store.get(f"spmd_rl/attempt/{token}").decode()


def _announce_attempt(store: dist.Store, attempt: str, size: int, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    absent = list(range(1, size))
    while absent and time.monotonic() < deadline:
        for hello in (f"spmd_rl/hello/{other}" for other in absent):
            if store.check([hello]):
                store.set(f"spmd_rl/attempt/{store.get(hello).decode()}", attempt)
        time.sleep(0.05)
        absent = [other for other in absent if not store.check([f"{attempt}/member/{other}"])]


def _absence(ranks: list[int], seconds: float) -> RunError:
    named = ", ".join(f"rank {rank} (node {rank // ranks_on_node()})" for rank in ranks[:8])
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    advice = "See that node's log: Python may have failed there, or still be importing from a slow file system"
    return RunError(f"{named}{more} did not join within {seconds:g} s. {advice}")


def _choose_interface(members: list[_Member], rank: int) -> None:
    """By the route to MASTER_ADDR. On its own node that name may resolve to loopback, so there by that to another."""
    if not members[rank].address:
        return
    others = [member.address for member in members if member.address and member.node != members[0].node]
    is_master = members[rank].node == members[0].node
    choose_gloo_interface(others[0] if is_master and others else os.environ["MASTER_ADDR"])


@contextmanager
def _connecting(seconds: float, give_up: GiveUp) -> Iterator[None]:
    """Explains a block in which gloo fails or hangs."""
    failure = "cannot connect to the other ranks"
    advice = f"Set {GLOO_INTERFACE} to an interface (see `ip addr`) on which all nodes reach each other, on any port"
    timer = threading.Timer(seconds, give_up, [RunError(f"{node_name()} {failure} within {seconds:g} s. {advice}")])
    timer.start()
    try:
        with _explaining(failure, advice):
            yield
    finally:
        timer.cancel()
        timer.join()


@contextmanager
def _explaining(failure: str, advice: str) -> Iterator[None]:
    try:
        yield
    except RunError:
        raise
    except (RuntimeError, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise RunError(f"{node_name()} {failure}: {cause}. {advice}") from error


def _claim_device() -> torch.device:
    if ranks_per_gpu() > 1:
        advice = "If each has a GPU of its own, let all see all of the node's, with the same CUDA_VISIBLE_DEVICES"
        warn(f"{ranks_on_node()} ranks share {torch.cuda.device_count()} GPU(s): good for tests, but slow. {advice}")
        # NCCL refuses two ranks on one GPU unless they seem to be on different hosts.
        os.environ.setdefault("NCCL_HOSTID", f"spmd_rl-{os.environ['RANK']}")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")
        if int(os.environ["WORLD_SIZE"]) == ranks_on_node():
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    number = int(os.environ.get("LOCAL_RANK") or torch.cuda.current_device())  # a caller may have chosen its own
    device = torch.device("cuda", number % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device
