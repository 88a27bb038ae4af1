"""SGLang in the test's own process, loaded from disk."""

import asyncio
from contextlib import closing, contextmanager

from spmd_rl.config.load import load_config
from spmd_rl.models.source import ModelSource
from spmd_rl.parallel.dims import ParallelDims
from spmd_rl.parallel.topology import Topology
from spmd_rl.rollout.backends.choice import start_engine
from spmd_rl.rollout.backends.protocol import EngineLimits, Request, SamplingParams
from spmd_rl.rollout.weight_sync import WeightSync
from spmd_rl.runtime.cleanup import leaving_nothing_behind
from spmd_rl.runtime.event_loop import BackgroundLoop


@contextmanager
def started(ranks, folder, settings, temperature=1.0):
    config = load_config([f"model.path={folder}", "data.train_files=unused", *settings])
    with leaving_nothing_behind(), closing(BackgroundLoop(ranks.device)) as loop:
        limits = EngineLimits(8, 256)
        engine = loop.run(start_engine("sglang", config.rollout, ModelSource(config.model), ranks, limits, 0, True))
        loop.closers.append(engine.close)

        async def together(prompts):
            requests = [Request(ids, 4, SamplingParams(temperature), 0) for ids in prompts]
            return await asyncio.gather(*map(engine.generate, requests))

        weight_sync = WeightSync(engine, loop, config.rollout, Topology(ranks, ParallelDims(1)))
        yield lambda prompts: loop.run(together(prompts)), weight_sync
