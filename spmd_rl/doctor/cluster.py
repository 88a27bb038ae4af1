"""Checks of what lies between nodes. All ranks call each together."""

import os
import platform
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import torch
import torch.distributed as dist

from spmd_rl.doctor.report import Fault
from spmd_rl.parallel.network import GLOO_INTERFACE, address_towards
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.runtime.environment import spans_nodes
from spmd_rl.storage import fingerprint

_PACKAGES = ("torch", "transformers", "sglang", "triton", "flashinfer-python", "tensordict", "pyarrow")
_MESSAGE_BYTES = {"cuda": 2**28, "cpu": 2**22}
_REPEATS = 3
SHARE_IT = "Set trainer.default_local_dir to a folder that every node has mounted, and can write"
_NFS = "If it is on NFS, have it mounted with lookupcache=positive"


def versions(ranks: Ranks) -> str:
    own = {
        "Python": platform.python_version(),
        "spmd_rl": fingerprint(*sorted(Path(__file__).parents[1].rglob("*.py"))),
    }
    own |= {name: next((each.version for each in metadata.distributions(name=name)), "") for name in _PACKAGES}
    first = ranks.gather(own)[0]
    if names := [name for name in own if own[name] != first[name]]:
        differences = (
            f"{name} is {own[name] or 'missing'}, but {first[name] or 'missing'} on rank 0" for name in names
        )
        raise Fault(f"{'; '.join(differences)}. Use one environment or image on all nodes")
    return ", ".join(f"{name} {version}" for name, version in own.items() if version)


def shared_folder(scratch: Path, ranks: Ranks, seconds: float) -> str:
    """Rank 0 makes the folder, each rank writes a file in it, and all read all."""
    where = scratch.parent.absolute()
    os.path.lexists(scratch)  # as `train` looks for its folder. NFS remembers for a while that it was not there
    ranks.barrier()
    began = time.monotonic()
    files = [scratch / str(rank) for rank in range(ranks.size)]

    def soon(condition: Callable[[], bool]) -> bool:
        while not condition() and time.monotonic() - began < seconds:
            time.sleep(0.1)
        return condition()

    problem = None
    try:
        if ranks.rank == 0:
            scratch.mkdir()
        if soon(scratch.exists):
            files[ranks.rank].write_text(str(ranks.rank))
        else:
            problem = f"does not see what rank 0 made in {where}, after {seconds:g} s. {SHARE_IT}. {_NFS}"
    except OSError as error:
        problem = f"cannot write in {where}: {error.strerror}. {SHARE_IT}"
    if not any(ranks.gather(problem)) and not soon(lambda: all(map(_is_written, files))):
        problem = f"cannot read all that others wrote in {where}, after {seconds:g} s. {SHARE_IT}. {_NFS}"
    delays = ranks.gather(None if problem else time.monotonic() - began)
    if problem:
        raise Fault(problem)
    if None in delays:
        return f"can write in {where}"
    return f"every rank read every rank's file in {where} within {max(filter(None, delays)):.1f} s"


def network() -> str:
    """Ranks that got here have connected, so this only says how."""
    if not spans_nodes():
        return "one node"
    master = os.environ["MASTER_ADDR"]
    nccl = os.environ.get("NCCL_SOCKET_IFNAME", "its own choice")
    return f"reaches {master} from {address_towards(master)}; gloo on {os.environ.get(GLOO_INTERFACE)}, NCCL on {nccl}"


def bandwidth(ranks: Ranks) -> str:
    """Bus bandwidth, as nccl-tests defines it: what a rank must send, over the time."""
    size = ranks.size
    if size == 1:
        return "one rank"
    shape = size, _MESSAGE_BYTES[ranks.device.type] // 4 // size
    sent = torch.full(shape, float(ranks.rank), device=ranks.device)
    received = torch.empty_like(sent)
    exchanging = _seconds(lambda: dist.all_to_all_single(received, sent, group=ranks.compute), ranks)
    reducing = _seconds(lambda: dist.all_reduce(sent, dist.ReduceOp.MAX, group=ranks.compute), ranks)
    senders = torch.arange(size, device=ranks.device)[:, None]
    if not ((received == senders).all() and (sent == size - 1).all()):
        raise Fault("a collective gave wrong values. Leave this node out, and tell the cluster's administrator")
    gigabytes = sent.nbytes * (size - 1) / size / 1e9
    rates = f"all-reduce {2 * gigabytes / reducing:.3g} GB/s, all-to-all {gigabytes / exchanging:.3g} GB/s"
    return f"{rates} ({dist.get_backend(ranks.compute)}, {sent.nbytes / 2**20:.0f} MiB)"


def _seconds(collective: Callable[[], object], ranks: Ranks) -> float:
    """The slowest rank's best time. The first call also connects."""
    times = []
    for _ in range(1 + _REPEATS):
        ranks.barrier()
        began = time.perf_counter()
        collective()
        if ranks.device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return max(ranks.gather(min(times)))


def _is_written(file: Path) -> bool:
    try:
        return file.read_text() == file.name
    except OSError:
        return False
