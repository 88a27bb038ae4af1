"""Measures `train` and `generate` on one GPU, beside TRL and stock SGLang in the same run.

    python -m benchmarks.gpu CASE ... [-- CONFIG.yaml key=value ...]

short, context, tail  the workloads, through `train` and through the peer; short also times checkpoints and kernels
reason, 7b-reason     long reasoning: the same; at the 7B shape with LoRA and a KL term, without the peer
partial               tail with partial rollouts
few                   8 responses of 1,000 tokens, for the time of a small decode step
long                  32,768-token sequences
0.5b, 0.5b-long       the 0.5B shape, for its peaks of memory
7b, 7b-lora           the 7B shape: with optimizer offload; with LoRA, a KL term and no offload
7b-80gb               all of its weights, on a card of 80 GB
hybrid, moe           Qwen3.5-2B's shape; four layers of Qwen3-30B-A3B's
moe-offload           six of those layers, with recomputation and optimizer offload as in examples/moe.yaml
generate              short through `generate` and through a bare sglang.Engine

Each measurement is a process of its own, and leaves its figures in the folder as JSON, beside a plot.
"""

import argparse
import json
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from benchmarks.command_line import parse
from benchmarks.report import draw_plot, print_report
from benchmarks.workloads import CASES, WORKLOADS, write_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--steps", type=int, default=4, help="the first is a warm-up")
    parser.add_argument("--folder", type=Path, default=Path("build/bench"))
    parser.add_argument("--sides", nargs="+", choices=("ours", "peer"), default=("ours", "peer"))
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options, settings = parse(parser)
    if options.child == "model":
        write_model(options.folder, CASES[options.cases[0]].shape)
    elif options.child:
        import_module(f"benchmarks.{options.child}").measure(options.cases, options.steps, options.folder, settings)
    else:
        _run(options, settings)


def _run(options: argparse.Namespace, settings: list[str]) -> None:
    def child(kind: str, *cases: str) -> None:
        flags = [f"--child={kind}", f"--steps={options.steps}", f"--folder={options.folder}"]
        subprocess.run([sys.executable, "-m", "benchmarks.gpu", *cases, *flags, "--", *settings], check=True)

    def result(side: str, case: str) -> Path:
        return options.folder / f"{side}-{case}.json"

    for case in options.cases:
        if not (options.folder / CASES[case].shape / "config.json").exists():
            child("model", case)
    compared = [case for case in options.cases if case in WORKLOADS or case == "generate"]
    if compared and "peer" in options.sides:
        child("peer", *compared)
    for case in options.cases if "ours" in options.sides else ():
        shutil.rmtree(options.folder / "run", ignore_errors=True)
        child("ours", case)
    figures: dict[str, Any] = {
        side: {
            case: json.loads(result(side, case).read_text()) for case in options.cases if result(side, case).exists()
        }
        for side in options.sides
    }
    ours, peer = figures.get("ours", {}), figures.get("peer", {})
    print_report(ours, peer)
    draw_plot(ours, peer, options.folder / "performance.png")


if __name__ == "__main__":
    main()
