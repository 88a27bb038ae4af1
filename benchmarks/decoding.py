"""Rollouts on the engine alone. That takes seconds, where a case of benchmarks.gpu takes minutes.

    python -m benchmarks.decoding CASE ... [--profile] [--shape 7b] [-- CONFIG.yaml key=value ...]

short, context, tail, reason  as in benchmarks.gpu
few                           8 responses of 1,000 tokens, so its seconds are milliseconds a step
crowd                         1,024 responses of 64 tokens, whose prompts begin with the same 4,096

--profile adds where the GPU's time goes in a step, half way through the median response.
"""

import argparse
import asyncio
import gzip
import json
import re
import tempfile
import time
from collections import Counter
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks.command_line import parse
from benchmarks.workloads import CASES, SAMPLES, SHAPES, WORKLOADS, Workload, write_model
from spmd_rl.runtime.environment import prepare_environment

ROLLOUTS = WORKLOADS | {"few": CASES["few"].workload, "crowd": Workload(128, 128, 64, 0, 64)}
_SYSTEM_PROMPTS = {"crowd": [0] * 4096}
_PROFILED = 16  # steps, of whole bursts
_KINDS = {  # the first match counts
    "attention": r"flash|^_attend|^_merge",
    "products": r"^_product|gemm|nvjet|cutlass|xmma|splitK",
    "sampling": r"^_draw|distribution",
    "others": r"",
}


def _prompts(name: str) -> list[list[int]]:
    return [_SYSTEM_PROMPTS.get(name, []) + ids for ids in ROLLOUTS[name].prompt_ids()]


async def _sample(engine: Any, prompts: list[list[int]], lengths: list[int]) -> None:
    from spmd_rl.rollout.backends.protocol import Request, SamplingParams

    requests = (Request(ids, length, SamplingParams(), 0) for ids, length in zip(prompts, lengths, strict=True))
    await asyncio.gather(*map(engine.generate, requests))


async def rollout_seconds(engine: Any, name: str, step: int = 1) -> float:
    """As in `train`, a group's prompt is prefilled once. Step 0 has short responses, to warm up."""
    lengths = ROLLOUTS[name].lengths(step)

    async def group(number: int, prompt: list[int]) -> None:
        await engine.prefill(prompt)
        await _sample(engine, [prompt] * SAMPLES, lengths[number * SAMPLES :][:SAMPLES])

    prompts = _prompts(name)
    await engine._flush_cache()
    start = time.perf_counter()
    await asyncio.gather(*(group(*each) for each in enumerate(prompts)))
    return time.perf_counter() - start


async def profile(engine: Any, name: str) -> dict[str, float]:
    """Milliseconds a step by kind of kernel, with the scheduler's turns."""
    from sglang.srt.managers.io_struct import ProfileReq

    half = ROLLOUTS[name].median // 2
    prompts = [prompt + [sample] * half for prompt in _prompts(name) for sample in range(SAMPLES)]
    await asyncio.gather(*map(engine.prefill, _prompts(name)))
    await asyncio.gather(*map(engine.prefill, prompts))
    with tempfile.TemporaryDirectory() as folder:
        await engine._manager.start_profile(ProfileReq(output_dir=folder, activities=["GPU"], with_stack=False))
        await _sample(engine, prompts, [5 * _PROFILED + 1] * len(prompts))
        await engine._manager.stop_profile()
        return _step_times(json.loads(gzip.decompress(next(Path(folder).glob("*.gz")).read_bytes()))["traceEvents"])


def _step_times(events: list[dict[str, Any]]) -> dict[str, float]:
    """Kernels overlap, so each is charged from the end of the one before."""
    kernels = sorted((e["ts"] + e["dur"], e["ts"], e["name"]) for e in events if e.get("cat") == "kernel")
    draws = [place for place, (_, _, name) in enumerate(kernels) if name.startswith("_draw")]
    times: Counter[str] = Counter()
    first, last = draws[-3 * _PROFILED - 1], draws[-2 * _PROFILED - 1]
    for (before, _, _), (end, start, name) in pairwise(kernels[first : last + 1]):
        times[next(kind for kind, pattern in _KINDS.items() if re.search(pattern, name))] += end - max(start, before)
        times["idle"] += max(0, start - before)
    return {kind: round(micros / 1000 / _PROFILED, 2) for kind, micros in times.most_common()}


async def measure(engine: Any, cases: list[str], profiles: bool) -> None:
    for name in cases:
        await rollout_seconds(engine, name, step=0)
        print(f"{name}: {await rollout_seconds(engine, name):.2f} s", flush=True)
    for name in cases if profiles else ():
        print(f"{name}, ms a step: {await profile(engine, name)}", flush=True)


def run(model: Path, cases: list[str], profiles: bool, settings: list[str]) -> None:
    from spmd_rl.config.load import load_config
    from spmd_rl.models.source import ModelSource
    from spmd_rl.parallel.rendezvous import join
    from spmd_rl.rollout.backends.choice import start_engine
    from spmd_rl.rollout.backends.protocol import EngineLimits
    from spmd_rl.runtime.cleanup import leaving_nothing_behind
    from spmd_rl.runtime.event_loop import BackgroundLoop
    from spmd_rl.runtime.status import Status

    config = load_config([f"model.path={model}", "data.train_files=unused", *settings])
    longest = max(len(_prompts(name)[0]) + ROLLOUTS[name].cap for name in cases) + 6 * _PROFILED
    limits = EngineLimits(max(ROLLOUTS[name].prompts for name in cases) * SAMPLES, longest)
    with leaving_nothing_behind(), join(Status(), 600) as ranks, closing(BackgroundLoop(ranks.device)) as loop:
        engine = loop.run(start_engine("sglang", config.rollout, ModelSource(config.model), ranks, limits, 0, True))
        loop.closers.append(engine.close)
        loop.run(measure(engine, cases, profiles))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=ROLLOUTS)
    parser.add_argument("--shape", choices=SHAPES, default="1.5b")
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--folder", type=Path, default=Path("build/bench"))
    options, settings = parse(parser)
    prepare_environment()  # before torch is imported
    if not (options.folder / options.shape / "config.json").exists():
        write_model(options.folder, options.shape)
    run(options.folder / options.shape, options.cases, options.profile, settings)


if __name__ == "__main__":
    main()
