"""Passes the trainer's weights to the engine, and the GPU too where they share one."""

import torch

from spmd_rl.config.derived import engine_sleeps
from spmd_rl.config.schema import RolloutConfig
from spmd_rl.models.instantiate import NamedTensors
from spmd_rl.parallel.buckets import in_buckets
from spmd_rl.parallel.relay import receive_weights, send_weights
from spmd_rl.parallel.topology import Topology
from spmd_rl.rollout.backends.protocol import Engine
from spmd_rl.runtime.event_loop import BackgroundLoop
from spmd_rl.runtime.status import status


class WeightSync:
    def __init__(self, engine: Engine | None, loop: BackgroundLoop, config: RolloutConfig, topology: Topology) -> None:
        """A rank that only trains has no engine."""
        self._engine, self._loop, self._config, self._topology = engine, loop, config, topology

    def sleep(self) -> None:
        if self._engine and engine_sleeps(self._config):
            with status.phase("sleep"):
                self._loop.run(self._engine.sleep())

    def sync(self, weights: NamedTensors | None, version: int) -> None:
        """`weights` is consumed on this thread, since that may take collectives. A rank that only samples has none."""
        with status.phase("update_weights"):
            if not self._engine:
                send_weights(self._topology, in_buckets(weights or (), self._config.update_weights_bucket_megabytes))
                return
            torch.cuda.empty_cache()  # the engine is another process, and cannot use what we keep cached
            self._loop.run(self._engine.begin_sync())
            self._load(self._engine, receive_weights(self._topology) if weights is None else weights)
            self._loop.run(self._engine.finish_sync(version))

    def _load(self, engine: Engine, weights: NamedTensors) -> None:
        for bucket in in_buckets(weights, self._config.update_weights_bucket_megabytes):
            self._loop.run(engine.load_weights(bucket))
