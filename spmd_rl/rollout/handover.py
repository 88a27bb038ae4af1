"""Passes the GPU between trainer and engine, and the trainer's weights with it."""

from collections.abc import Iterator

import torch

from spmd_rl.config.schema import RolloutConfig
from spmd_rl.parallel.loop import BackgroundLoop
from spmd_rl.parallel.status import status
from spmd_rl.pretrained.instantiate import NamedTensors
from spmd_rl.rollout.protocol import Engine


class Handover:
    def __init__(self, engine: Engine, loop: BackgroundLoop, config: RolloutConfig) -> None:
        self._engine, self._loop, self._config = engine, loop, config

    def sleep(self) -> None:
        if self._config.free_cache_engine:
            with status.phase("sleep"):
                self._loop.run(self._engine.sleep())

    def sync(self, weights: NamedTensors, version: int) -> None:
        """`weights` is consumed on this thread, since producing it may take collectives."""
        with status.phase("update_weights"):
            torch.cuda.empty_cache()  # the engine is another process, and cannot use what we keep cached
            self._loop.run(self._engine.begin_sync())
            self._send(weights)
            self._loop.run(self._engine.finish_sync(version))

    def _send(self, weights: NamedTensors) -> None:
        for bucket in _buckets(weights, self._config.update_weights_bucket_megabytes << 20):
            self._loop.run(self._engine.load_weights(bucket))
            bucket.clear()


def _buckets(weights: NamedTensors, size: int) -> Iterator[list[tuple[str, torch.Tensor]]]:
    """A tensor larger than `size` travels alone."""
    bucket: list[tuple[str, torch.Tensor]] = []
    used = 0
    for name, tensor in weights:
        if bucket and used + tensor.nbytes > size:
            yield bucket
            bucket, used = [], 0
        bucket.append((name, tensor))
        used += tensor.nbytes
    if bucket:
        yield bucket
