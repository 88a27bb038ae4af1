"""Updates on the trainer alone, with random tokens. It needs no engine, so it starts sooner than benchmarks.gpu.

    python -m benchmarks.updating CASE [--profile] [-- CONFIG.yaml key=value ...]

The cases are those of benchmarks.gpu. --profile adds the seconds of each kind of kernel.
"""

import argparse
import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.command_line import parse
from benchmarks.kernels import kernel_seconds
from benchmarks.workloads import CASES, SAMPLES, SHAPES, Case, write_model
from spmd_rl.jobs.launch import launch
from spmd_rl.runtime.environment import prepare_environment


def _groups(case: Case) -> list[Any]:
    from spmd_rl.types import Group, Score, Sequence, Task, Trajectory

    rng, vocabulary = random.Random(0), range(SHAPES[case.shape]["vocab_size"])
    lengths = iter(case.workload.lengths(1))  # step 0 is the short warm-up

    def trajectory(prompt: list[int]) -> Trajectory:
        ids = prompt + rng.choices(vocabulary, k=next(lengths))
        mask = [int(place >= len(prompt)) for place in range(len(ids))]
        return Trajectory([Sequence(ids, mask, [-12.0] * len(ids), [0] * len(ids))], score=Score(rng.random()))

    prompts = enumerate(case.workload.prompt_ids())
    return [Group(draw, Task([]), ids, [trajectory(ids) for _ in range(SAMPLES)]) for draw, ids in prompts]


def _load(case: Case, config: Any, ranks: Any) -> Callable[[], float]:
    """Loads the trainer. The result takes an update, and returns its seconds."""
    from spmd_rl.algorithms.estimator import AdvantageEstimator
    from spmd_rl.balance.distribute import Balancer
    from spmd_rl.balance.workload import Workload
    from spmd_rl.columns import to_batch
    from spmd_rl.engine.memory.budget import measure_activations, token_budget
    from spmd_rl.jobs.parts import build_updater, open_models
    from spmd_rl.parallel.dims import ParallelDims
    from spmd_rl.parallel.topology import Topology

    sources, topology = open_models(config), Topology(ranks, ParallelDims(1))
    estimator = AdvantageEstimator(config.algorithm, config.reward.overlong_buffer, lambda _: case.workload.cap)
    assert topology.trainers
    updater = build_updater(config, sources, topology.trainers, estimator, total_steps=1)
    activations = measure_activations(config.actor, updater.models, sources.max_length, ranks)
    budget = token_budget(config.actor, activations, sources.max_length, ranks)
    balancer = Balancer(ranks, topology.dims, Workload.of_model(sources.policy.spec), lambda: budget)

    def update() -> float:
        groups = estimator.per_trajectory(_groups(case))
        mini_batches = balancer.distribute(to_batch(groups, list(range(len(groups))), len(groups), False))
        began = time.perf_counter()
        updater.update(mini_batches, 1)
        return time.perf_counter() - began

    return update


def _measure(name: str, profiles: bool, config: Any, ranks: Any, loop: Any) -> None:
    import torch

    update = _load(CASES[name], config, ranks)
    update()  # compiles
    print(f"{name}: {update():.2f} s", flush=True)
    if profiles:
        with torch.profiler.profile() as profile:
            update()
        with tempfile.NamedTemporaryFile(suffix=".json.gz") as trace:
            profile.export_chrome_trace(trace.name)
            print({kind: round(seconds, 2) for kind, seconds in kernel_seconds(Path(trace.name)).items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--folder", type=Path, default=Path("build/bench"))
    options, settings = parse(parser)
    prepare_environment()  # before torch is imported
    case = CASES[options.case]
    if not (options.folder / case.shape / "config.json").exists():
        write_model(options.folder, case.shape)
    own = [f"model.path={options.folder / case.shape}", "data.train_files=unused", "rollout.max_logprob_gap=100"]
    own += [*case.workload.settings(), *case.settings]
    launch("train", [*own, *settings], job=partial(_measure, options.case, options.profile))


if __name__ == "__main__":
    main()
