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
    ep_group: Ranks  # of `shards`, those that split each layer's experts
    expert_shards: Ranks  # of `shards`, those that have the same experts

    @cached_property
    def mesh(self) -> DeviceMesh:
        return self._fsdp_mesh(self.shards, self._grid.reshape(self.replicas.size, -1))

    @cached_property
    def own_experts_mesh(self) -> DeviceMesh:
        """That over which FSDP shards this rank's experts."""
        return self._fsdp_mesh(self.expert_shards, self._grid[:, :, self.ep_group.rank])

    @cached_property
    def all_experts_mesh(self) -> DeviceMesh:
        """A layer's experts are cut along its second dimension, and each part again along the third."""
        groups = {"replicas": self.replicas, "ep": self.ep_group, "shards": self.expert_shards}
        return self._mesh(groups, self._grid.transpose(0, 2, 1))

    @property
    def _grid(self) -> np.ndarray:
        return np.arange(self.everyone.size).reshape(self.replicas.size, -1, self.ep_group.size)

    def _fsdp_mesh(self, shards: Ranks, grid: np.ndarray) -> DeviceMesh:
        if self.replicas.size == 1:
            return DeviceMesh.from_group(shards.compute, self.everyone.device.type)
        return self._mesh({"replicas": self.replicas, "shards": shards}, grid)

    def _mesh(self, groups: dict[str, Ranks], grid: np.ndarray) -> DeviceMesh:
        computes = [group.compute for group in groups.values()]
        return DeviceMesh.from_group(computes, self.everyone.device.type, grid.tolist(), mesh_dim_names=tuple(groups))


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
        ep_groups = trainers.reshape(len(copies), -1, dims.ep_size)
        experts = ep_groups.reshape(-1, dims.ep_size), ep_groups.transpose(0, 2, 1).reshape(-1, ep_groups.shape[1])
        found = list(map(own_row, (trainers[None], copies, copies.T, sp_groups, sp_groups.T, *experts)))
        self.trainers = Trainers(*filter(None, found)) if all(found) else None
        self.tp_group = own_row(np.array(dims.rollout_ranks).reshape(-1, dims.tp_size))

    @property
    def engine_number(self) -> int:
        return self.dims.rollout_ranks.index(self.world.rank) // self.dims.tp_size

    @property
    def takes_prompts(self) -> bool:
        """Whether this is an engine's first rank, which runs its episodes. The others only lend it their GPUs."""
        return self.tp_group is not None and self.tp_group.rank == 0
