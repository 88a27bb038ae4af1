"""Passes the trainer's weights to the engine, and the GPU too where they share one."""

from dataclasses import dataclass

import torch

from spmd_rl.config.derived import engine_sleeps
from spmd_rl.config.schema import RolloutConfig
from spmd_rl.models.instantiate import NamedTensors
from spmd_rl.parallel.buckets import in_buckets
from spmd_rl.parallel.relay import receive_weights, send_weights
from spmd_rl.parallel.topology import Topology
from spmd_rl.rollout.backends.protocol import Engine
from spmd_rl.runtime.event_loop import BackgroundLoop


@dataclass
class WeightSync:
    engine: Engine | None  # a rank that only trains has none
    loop: BackgroundLoop
    config: RolloutConfig
    topology: Topology

    def sleep(self) -> None:
        if self.engine and engine_sleeps(self.config):
            with self.topology.world.status.phase("sleep"):
                self.loop.run(self.engine.sleep())

    def sync(self, weights: NamedTensors | None, version: int) -> None:
        """`weights` is consumed on this thread, since that may take collectives. A rank that only samples has none."""
        with self.topology.world.status.phase("update_weights"):
            if not self.engine:
                send_weights(self.topology, in_buckets(weights or (), self.config.update_weights_bucket_megabytes))
                return
            torch.cuda.empty_cache()  # the engine is another process, and cannot use what we keep cached
            self.loop.run(self.engine.begin_sync())
            self._load(self.engine, receive_weights(self.topology) if weights is None else weights)
            self.loop.run(self.engine.finish_sync(version))

    def _load(self, engine: Engine, weights: NamedTensors) -> None:
        for bucket in in_buckets(weights, self.config.update_weights_bucket_megabytes):
            self.loop.run(engine.load_weights(bucket))
