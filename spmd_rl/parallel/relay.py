"""Carries weights from the ranks that only train to those that only sample.

Each bucket's table of contents goes over the control group, from a sampler's first feeder; an empty one ends the sync.
Its bytes go over the compute group, an equal part from each feeder.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from spmd_rl.parallel.buckets import Bucket, Entry, empty_buffer, flatten, unflatten
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.parallel.topology import Topology


def send_weights(topology: Topology, buckets: Iterable[Bucket]) -> None:
    world = topology.world
    dims = topology.dims
    fed = {sampler: feeders for sampler in dims.rollout_ranks if world.rank in (feeders := dims.feeders(sampler))}

    def announce(entries: list[Entry]) -> None:
        with world.status.waiting():
            for sampler in (sampler for sampler, feeders in fed.items() if feeders[0] == world.rank):
                dist.send_object_list([entries], sampler, group=world.control)

    for bucket in buckets:
        entries, buffer = flatten(bucket, world.device)
        announce(entries)
        parts = {sampler: _parts(buffer, feeders)[world.rank] for sampler, feeders in fed.items()}
        _complete(world, [dist.isend(part, sampler, group=world.compute) for sampler, part in parts.items()])
    announce([])


def receive_weights(topology: Topology) -> Iterator[tuple[str, torch.Tensor]]:
    world = topology.world
    feeders = topology.dims.feeders(world.rank)
    message: list[Any] = [None]
    while True:
        with world.status.waiting():
            dist.recv_object_list(message, feeders[0], group=world.control)
        if not (entries := message[0]):
            return
        buffer = empty_buffer(entries, world.device)
        parts = _parts(buffer, feeders)
        _complete(world, [dist.irecv(part, feeder, group=world.compute) for feeder, part in parts.items()])
        yield from unflatten(entries, buffer)


def _parts(buffer: torch.Tensor, feeders: range) -> dict[int, torch.Tensor]:
    return dict(zip(feeders, buffer.tensor_split(len(feeders)), strict=True))


def _complete(world: Ranks, transfers: list[Any]) -> None:
    for transfer in transfers:
        transfer.wait()
    world.status.progress()
