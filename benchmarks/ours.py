"""A case through the real `train` or `generate`. Only the episode differs: it forces each response's length."""

import json
import math
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

from spmd_rl.runtime.environment import prepare_environment

prepare_environment()  # before torch is imported

from benchmarks import reward  # noqa: E402
from benchmarks.kernels import kernel_seconds  # noqa: E402
from benchmarks.measuring import card_gib, card_peak_gib, medians, record  # noqa: E402
from benchmarks.workloads import CASES, WORKLOADS  # noqa: E402

_STALL = "timing_s/save_checkpoint"
FIGURES = {
    "step_s": "timing_s/step",
    "rollout_s": "timing_s/gen",
    "update_s": "timing_s/update_actor",
    "tokens": "perf/total_num_tokens",
    "mfu": "perf/mfu/actor",
    "gap": "rollout/logprob_gap",
    "staleness": "rollout/staleness/mean",
    "micro_batches": "perf/micro_batches",
    "router_disagreement": "moe/router_disagreement",
    "trainer_peak_gib": "perf/max_memory_allocated_gb",
}


def measure(cases: list[str], steps: int, folder: Path, settings: list[str]) -> None:
    """Records the case's figures and ends the process, as a command does."""
    from spmd_rl.cli import _exit
    from spmd_rl.jobs.launch import launch

    [name] = cases
    case = CASES[name]
    prompts = folder / "prompts.jsonl"
    case.workload.write_prompts(prompts)
    own = [f"model.path={folder / case.shape}", *case.workload.settings()]
    if name == "generate":
        own += [f"data.path={prompts}", f"data.output_path={folder / 'run/out.parquet'}"]
        launch("generate", [*own, *settings], job=partial(_generate, folder), exit=_exit)
    own += [f"data.train_files={prompts}", f"data.train_batch_size={case.workload.prompts}", "trainer.save_freq=-1"]
    own += [f"reward.custom_reward_function.path={reward.__file__}", f"trainer.default_local_dir={folder / 'run'}"]
    own += [f"trainer.total_training_steps={steps + case.unsteady_steps}", *case.settings]
    if case.is_inspected:
        own += [f"trainer.save_freq={steps}", f"trainer.profile_steps={steps + 1}"]
    launch("train", [*own, *settings], job=partial(_train, name, steps, folder), exit=_exit)


def _train(name: str, steps: int, folder: Path, config: Any, ranks: Any, loop: Any) -> None:
    from spmd_rl.engine.memory.estimate import Memory
    from spmd_rl.jobs.parts import open_models
    from spmd_rl.jobs.train import train
    from spmd_rl.rollout.weight_sync import WeightSync
    from spmd_rl.run.state import RunState

    workload = CASES[name].workload
    card: dict[str, list[float]] = {"sampling": [], "update": [], "weight_sync": []}
    sync, load = WeightSync.sync, WeightSync._load
    synced: list[float] = []  # before the first step, and at the end of each

    async def episode(episode: Any) -> None:
        await workload.episode(episode)
        if episode.draw % workload.prompts == episode.index == 0:
            card["sampling"].append(card_gib()[0])

    def after_update(*arguments: Any) -> None:
        card["update"].append(card_gib()[0])  # the allocator still holds its blocks
        sync(*arguments)
        synced.append(time.time() - psutil.Process().create_time())

    def load_and_look(*arguments: Any) -> None:
        load(*arguments)
        card["weight_sync"].append(card_gib()[0])

    watching = mock.patch.multiple(WeightSync, sync=after_update, _load=load_and_look)
    warming = _attending_both_ways(lambda: workload == WORKLOADS["reason"] and len(synced) == 1)
    with card_peak_gib() as peak, watching, warming, mock.patch.object(RunState, "export"):  # nobody wants the model
        train(config, ranks, loop, episode)
        rows = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
        figures = medians(list(map(_step_figures, rows[:steps]))) | {"peak_gib": peak(), "first_step_s": synced[1]}
    estimate = Memory(config, open_models(config), card_gib()[1]).estimate(config, gpus=1)
    figures |= {"card_gib": {phase: max(seen) for phase, seen in card.items()}, "estimate": asdict(estimate)}
    if CASES[name].is_inspected:
        figures["save_stalls_s"] = [row[_STALL] for row in rows if _STALL in row]
        figures["kernels_s"] = kernel_seconds(next((folder / "run/traces").iterdir()))
    record(folder, "ours", name, figures)


def _attending_both_ways(is_on: Callable[[], bool]) -> Any:
    """Has micro-batches count as long and as short in turn. A warm-up's own lengths compile only one attention."""
    from spmd_rl.engine.packing import VarlenMetadata

    real, forced = VarlenMetadata._typical_length, cycle([math.inf, 0])
    return mock.patch.object(VarlenMetadata, "_typical_length", lambda row: next(forced) if is_on() else real(row))


def _step_figures(row: dict[str, float]) -> dict[str, float]:
    figures = {short: row[name] for short, name in FIGURES.items() if name in row}
    return figures | {"hand_over_s": row.get("timing_s/sleep", 0) + row["timing_s/update_weights"]}


def _generate(folder: Path, config: Any, ranks: Any, loop: Any) -> None:
    """Counts everything after the engine's start: tokenising, sampling, decoding, the journal and the output."""
    from spmd_rl.jobs.offline import generate

    generate(config, ranks, loop, CASES["generate"].workload.episode)
    timings = ranks.status.take_timings()
    record(folder, "ours", "generate", {"rollout_s": timings["timing_s/gen"] + timings["timing_s/write_output"]})
