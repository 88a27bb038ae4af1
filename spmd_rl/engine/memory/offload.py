"""Weights that live on the host, and visit the device only for the phases that compute with them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from spmd_rl.runtime.host_memory import zeros_on_host


class OffloadedWeights:
    """Frees the storage under FSDP's shards and fills it again, so every view of them stays valid."""

    @torch.no_grad()
    def __init__(self, parameters: Mapping[str, Any]) -> None:
        self.on_host: dict[str, Any] = {name: zeros_on_host(parameter) for name, parameter in parameters.items()}
        self._pairs = [(parameters[name].to_local(), host.to_local()) for name, host in self.on_host.items()]
        self._trained = [pair for pair, p in zip(self._pairs, parameters.values(), strict=True) if p.requires_grad]
        self._sizes = [shard.untyped_storage().nbytes() for shard, _ in self._pairs]
        self._leave(self._pairs)

    @contextmanager
    def on_device(self, is_training: bool) -> Iterator[None]:
        with torch.no_grad():
            for (shard, host), size in zip(self._pairs, self._sizes, strict=True):
                shard.untyped_storage().resize_(size)
                shard.copy_(host, non_blocking=True)
        yield
        self._leave(self._trained if is_training else [])

    @torch.no_grad()
    def _leave(self, changed: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
        for shard, host in changed:
            host.copy_(shard, non_blocking=True)
        if self._pairs[0][0].is_cuda:
            torch.cuda.synchronize()  # FSDP reads the shards on streams of its own
        for shard, _ in self._pairs:
            shard.untyped_storage().resize_(0)
