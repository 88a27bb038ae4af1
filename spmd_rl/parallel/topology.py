"""The process groups of a job's parallel dimensions, as one rank sees them."""

from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from spmd_rl.parallel.dims import ParallelDims
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.parallel.rendezvous import NO_TIMEOUT


@dataclass(frozen=True)
class Trainers:
    """The ranks that train, divided in two ways: `shards` by `replicas`, and `sp_group` by `dp_group`."""

    everyone: Ranks
    shards: Ranks  # together hold one copy of the weights
    replicas: Ranks  # hold the same shard
    sp_group: Ranks  # split the tokens of the same micro-batches
    dp_group: Ranks  # one rank of each sp_group, so a sum over them counts a sample once

    @cached_property
    def mesh(self) -> DeviceMesh:
        device = self.everyone.device.type
        if self.replicas.size == 1:
            return DeviceMesh.from_group(self.shards.compute, device)
        grid = np.arange(self.everyone.size).reshape(-1, self.shards.size).tolist()
        groups = [self.replicas.compute, self.shards.compute]
        return DeviceMesh.from_group(groups, device, grid, mesh_dim_names=("replicas", "shards"))


class Topology:
    """This rank's groups. `trainers` is None if it only samples, and `tp_group` if it only trains."""

    def __init__(self, world: Ranks, dims: ParallelDims) -> None:
        dims.check_ranks()
        self.world = world
        self.dims = dims
        trainers = np.arange(dims.trainers)
        copies = trainers.reshape(-1, dims.shards)
        sp_groups = trainers.reshape(-1, dims.sp_size)
        found = [_own_row(world, grid) for grid in (trainers[None], copies, copies.T, sp_groups, sp_groups.T)]
        self.trainers = Trainers(*filter(None, found)) if all(found) else None
        self.tp_group = _own_row(world, np.array(dims.rollout_ranks).reshape(-1, dims.tp_size))

    @property
    def engine_number(self) -> int:
        return self.dims.rollout_ranks.index(self.world.rank) // self.dims.tp_size

    @property
    def takes_prompts(self) -> bool:
        """Whether this is an engine's first rank, which runs its episodes. The others only lend it their GPUs."""
        return self.tp_group is not None and self.tp_group.rank == 0


def _own_row(world: Ranks, grid: np.ndarray) -> Ranks | None:
    return world if grid.shape == (1, world.size) else _new_groups(world, tuple(map(tuple, grid.tolist())))


@cache
def _new_groups(world: Ranks, rows: tuple[tuple[int, ...], ...]) -> Ranks | None:
    compute, _ = dist.new_subgroups_by_enumeration(rows, timeout=world.compute_timeout)
    control, _ = dist.new_subgroups_by_enumeration(rows, timeout=NO_TIMEOUT, backend="gloo")
    return replace(world, compute=compute, control=control) if any(world.rank in row for row in rows) else None
