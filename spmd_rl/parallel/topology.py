"""The process groups of a layout, as one rank sees them."""

from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from spmd_rl.config.layout import Layout
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.parallel.rendezvous import NO_TIMEOUT


@dataclass(frozen=True)
class Trainers:
    """Two ways to cut the ranks that train: `shards` across `replicas`, and `team` across `data`."""

    everyone: Ranks
    shards: Ranks  # together hold one copy of the weights
    replicas: Ranks  # hold the same shard
    team: Ranks  # work on the same samples
    data: Ranks  # one of each team, so sums over them count a sample once

    @cached_property
    def mesh(self) -> DeviceMesh:
        device = self.everyone.device.type
        if self.replicas.size == 1:
            return DeviceMesh.from_group(self.shards.compute, device)
        grid = np.arange(self.everyone.size).reshape(-1, self.shards.size).tolist()
        groups = [self.replicas.compute, self.shards.compute]
        return DeviceMesh.from_group(groups, device, grid, mesh_dim_names=("replicas", "shards"))


class Topology:
    """All ranks make it together. `trainers` is None on a rank that only samples, `engine` on one that only trains."""

    def __init__(self, world: Ranks, layout: Layout) -> None:
        layout.check_ranks()
        self.world, self.layout = world, layout
        trainers = np.arange(layout.trainers)
        copies, teams = trainers.reshape(-1, layout.shards), trainers.reshape(-1, layout.sequence_size)
        found = [_own_row(world, grid) for grid in (trainers[None], copies, copies.T, teams, teams.T)]
        self.trainers = Trainers(*filter(None, found)) if all(found) else None
        self.engine = _own_row(world, np.array(layout.samplers).reshape(-1, layout.engine_size))

    @property
    def engine_number(self) -> int:
        return self.layout.samplers.index(self.world.rank) // self.layout.engine_size

    @property
    def takes_prompts(self) -> bool:
        """An engine's first rank runs its episodes. The others only lend it their GPUs."""
        return self.engine is not None and self.engine.rank == 0


def _own_row(world: Ranks, grid: np.ndarray) -> Ranks | None:
    return world if grid.shape == (1, world.size) else _new_groups(world, tuple(map(tuple, grid.tolist())))


@cache
def _new_groups(world: Ranks, rows: tuple[tuple[int, ...], ...]) -> Ranks | None:
    compute, _ = dist.new_subgroups_by_enumeration(rows, timeout=world.compute_timeout)
    control, _ = dist.new_subgroups_by_enumeration(rows, timeout=NO_TIMEOUT, backend="gloo")
    return replace(world, compute=compute, control=control) if any(world.rank in row for row in rows) else None
