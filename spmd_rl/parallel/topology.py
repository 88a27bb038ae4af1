"""The process groups of a job's parallel dimensions, as one rank sees them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch.distributed.device_mesh import DeviceMesh

from spmd_rl.parallel.dims import ParallelDims
from spmd_rl.parallel.ranks import Ranks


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
        made: dict[str, Ranks | None] = {str([list(range(world.size))]): world}

        def own_row(grid: np.ndarray) -> Ranks | None:
            if (name := str(grid.tolist())) not in made:
                made[name] = world.split(grid.tolist())
            return made[name]

        trainers = np.arange(dims.trainers)
        copies = trainers.reshape(-1, dims.shards)
        sp_groups = trainers.reshape(-1, dims.sp_size)
        found = list(map(own_row, (trainers[None], copies, copies.T, sp_groups, sp_groups.T)))
        self.trainers = Trainers(*filter(None, found)) if all(found) else None
        self.tp_group = own_row(np.array(dims.rollout_ranks).reshape(-1, dims.tp_size))

    @property
    def engine_number(self) -> int:
        return self.dims.rollout_ranks.index(self.world.rank) // self.dims.tp_size

    @property
    def takes_prompts(self) -> bool:
        """Whether this is an engine's first rank, which runs its episodes. The others only lend it their GPUs."""
        return self.tp_group is not None and self.tp_group.rank == 0
