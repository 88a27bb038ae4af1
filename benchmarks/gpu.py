"""Runs the workloads through `train`, and `generate` against a bare sglang.Engine, on one GPU.

    python -m benchmarks.gpu short context tail generate [-- CONFIG.yaml key=value ...]

`short+save` also writes a checkpoint every second step. Each measurement is a process of its own.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks import workloads
from benchmarks.workloads import SAMPLES, WORKLOADS

SHOWN = [
    *("timing_s/step", "timing_s/gen", "timing_s/update_actor", "hand_over_s", "rollout/logprob_gap"),
    *("perf/throughput", "perf/computed_tokens", "perf/mfu/actor", "perf/max_memory_allocated_gb"),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--steps", type=int, default=4, help="the first is a warm-up")
    parser.add_argument("--folder", type=Path, default=Path("build/bench"))
    parser.add_argument("--child", help=argparse.SUPPRESS)
    own = sys.argv[1 : sys.argv.index("--")] if "--" in sys.argv else sys.argv[1:]
    options, settings = parser.parse_args(own), sys.argv[len(own) + 2 :]
    if options.child:
        return _CHILDREN[options.child](options.names[0], options, settings)

    def child(kind: str, name: str) -> None:
        flags = [f"--child={kind}", f"--steps={options.steps}", f"--folder={options.folder}"]
        subprocess.run([sys.executable, "-m", "benchmarks.gpu", name, *flags, "--", *settings], check=True)

    if not (options.folder / "model" / "config.json").exists():
        child("model", "model")
    for name in options.names:
        shutil.rmtree(options.folder / "run", ignore_errors=True)
        (options.folder / "run").mkdir()
        if name == "generate":
            child("generate", "short")
            child("bare", "short")
            ours, bare = (float((options.folder / "run" / kind).read_text()) for kind in ("ours", "bare"))
            _report(name, {"generate_s": ours, "bare_engine_s": bare, "bare_over_ours": bare / ours})
        else:
            _report(
                name,
                _with_memory_watch(lambda name=name: child("train", name)) | _train_figures(options.folder),
            )


def _report(name: str, figures: dict[str, Any]) -> None:
    print(f"RESULT {name} {json.dumps(figures)}", flush=True)


def _with_memory_watch(work: Any) -> dict[str, float]:
    """The card's peak over all processes, as nvidia-smi sees it ten times a second."""
    query = [
        "nvidia-smi",
        "--query-gpu=memory.used",
        "--format=csv,noheader,nounits",
        "--id=0",
        "--loop-ms=100",
    ]
    with subprocess.Popen(query, stdout=subprocess.PIPE, text=True) as watch:
        try:
            work()
        finally:
            watch.terminate()
        return {"card_peak_gib": max(map(int, watch.communicate()[0].split())) / 1024}


def _train_figures(folder: Path) -> dict[str, Any]:
    rows = [json.loads(line) for line in (folder / "run" / "metrics.jsonl").read_text().splitlines()]
    for row in rows:
        row["hand_over_s"] = row.get("timing_s/sleep", 0) + row["timing_s/update_weights"]
    medians = {name: round(statistics.median(row[name] for row in rows[1:]), 4) for name in SHOWN if name in rows[0]}
    stalls = [round(row["timing_s/save_checkpoint"], 2) for row in rows if "timing_s/save_checkpoint" in row]
    return medians | {"save_stalls_s": stalls}


def _common(name: str, folder: Path) -> list[str]:
    WORKLOADS[name].write_prompts(folder / "prompts.jsonl")
    return [f"model.path={folder / 'model'}", *WORKLOADS[name].settings()]


def _launch(command: str, settings: list[str], job: Any) -> None:
    from spmd_rl.parallel.environment import prepare_environment

    prepare_environment()
    from spmd_rl.jobs.launch import launch

    launch(command, settings, job)


def _train(name: str, options: argparse.Namespace, settings: list[str]) -> None:
    name, _, saves = name.partition("+")
    own = [
        f"data.train_files={options.folder / 'prompts.jsonl'}",
        f"data.train_batch_size={WORKLOADS[name].prompts}",
        f"reward.custom_reward_function.path={workloads.__file__}",
        f"trainer.default_local_dir={options.folder / 'run'}",
        f"trainer.total_training_steps={options.steps}",
        f"trainer.save_freq={2 if saves else -1}",
        "trainer.max_actor_ckpt_to_keep=1",
    ]

    def job(config: Any, ranks: Any) -> None:
        from spmd_rl.jobs.train import train

        train(config, ranks, WORKLOADS[name].episode)

    _launch("train", [*_common(name, options.folder), *own, *settings], job)


def _generate(name: str, options: argparse.Namespace, settings: list[str]) -> None:
    """Counts everything after the engine's start: tokenising, sampling, decoding, the journal and the output."""
    own = [
        f"data.path={options.folder / 'prompts.jsonl'}",
        f"data.output_path={options.folder / 'run/out.parquet'}",
    ]

    def job(config: Any, ranks: Any) -> None:
        from spmd_rl.jobs.generate import generate
        from spmd_rl.parallel.status import status

        generate(config, ranks, WORKLOADS[name].episode)
        timings = status.take_timings()
        (options.folder / "run" / "ours").write_text(str(timings["timing_s/gen"] + timings["timing_s/write_output"]))

    _launch("generate", [*_common(name, options.folder), *own, *settings], job)


def _bare(name: str, options: argparse.Namespace, settings: list[str]) -> None:
    """One call with the whole workload, after a warm-up, with token ids in and out and the same backends."""
    import sglang

    from spmd_rl.config.load import load_config

    workload = WORKLOADS[name]
    config = load_config([*_common(name, options.folder), "data.train_files=unused", *settings])
    engine = sglang.Engine(model_path=config.model.path, skip_tokenizer_init=True, **config.rollout.engine_kwargs)
    prompts = [ids for ids in workload.prompt_ids() for _ in range(SAMPLES)]
    lengths = [workload.response_length(*divmod(number, SAMPLES)) for number in range(len(prompts))]
    sampling = [{"max_new_tokens": length, "temperature": 1.0, "ignore_eos": True} for length in lengths]
    engine.generate(input_ids=[[100] * 128] * 64, sampling_params={"max_new_tokens": 8, "ignore_eos": True})
    start = time.perf_counter()
    outputs = engine.generate(input_ids=prompts, sampling_params=sampling)
    (options.folder / "run" / "bare").write_text(str(time.perf_counter() - start))
    assert [len(output["output_ids"]) for output in outputs] == lengths
    engine.shutdown()


def _model(name: str, options: argparse.Namespace, settings: list[str]) -> None:
    workloads.write_model(options.folder / name)


_CHILDREN = {"train": _train, "generate": _generate, "bare": _bare, "model": _model}

if __name__ == "__main__":
    main()
