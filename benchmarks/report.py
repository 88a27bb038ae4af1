"""The table that `make bench` prints, and its plot."""

from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.workloads import CASES, SAMPLES, SHAPES, WORKLOADS, Case

Figures = dict[str, dict[str, Any]]
COLUMNS = ("step_s", "rollout_s", "update_s", "hand_over_s", "tokens_per_s", "mfu", "gap", "peak_gib", "floor_s")
# From the vendor's data sheets: dense bfloat16 FLOP/s, and bytes/s of memory.
HARDWARE = {"H100 80GB HBM3": (989e12, 3.35e12), "H200": (989e12, 4.8e12)}


def print_report(ours: Figures, peer: Figures) -> None:
    print(f"\n| case | side | {' | '.join(COLUMNS)} |\n{'|---' * (len(COLUMNS) + 2)}|")
    for side, results in (("ours", ours), ("peer", peer)):
        for name, figures in results.items():
            if steps := figures.get("steps"):
                figures["tokens_per_s"] = figures["tokens"] / figures["step_s"]
                figures["floor_s"] = floor_seconds(CASES[name], len(steps) // 2, figures["device"])
            print(f"| {name} | {side} | {' | '.join(_shown(figures.get(column)) for column in COLUMNS)} |")
    for name, figures in ours.items():
        remarks = _remarks(figures, peer.get("tail" if name == "partial" else name))
        print(f"{name}, on {figures['device']}: {', '.join(remarks)}")


def draw_plot(ours: Figures, peer: Figures, file: Path) -> None:
    """Seconds per step, for the workloads that both sides ran."""
    sides = {"TRL + stock SGLang": peer, "spmd_rl": ours}
    names = [name for name in WORKLOADS if name in ours and name in peer]
    if not (rows := {f"{name}: {side}": figures[name] for name in names for side, figures in sides.items()}):
        return
    figure, axes = plt.subplots(figsize=(8, 1 + 0.4 * len(rows)), layout="constrained")
    places, left = [row + row // 2 * 0.6 for row in range(len(rows))], np.zeros(len(rows))
    for phase in ("rollout", "update"):
        seconds = [figures[f"{phase}_s"] for figures in rows.values()]
        axes.barh(places, seconds, left=left, label=phase)
        left = left + seconds
    steps = np.array([figures["step_s"] for figures in rows.values()])
    rest = axes.barh(places, (steps - left).clip(0), left=left, label="the rest", color="lightgrey")
    axes.bar_label(rest, [f"{step:.1f}" for step in steps], padding=3)
    axes.set(yticks=places, yticklabels=list(rows), xlabel=f"Seconds per step on one {ours[names[0]]['device']}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(file, dpi=100)


def floor_seconds(case: Case, step: int, device: str) -> float | None:
    """One on-policy step, if matrix products ran at the peak rate and decoding were bound by that or by memory."""
    peak = next((rates for name, rates in HARDWARE.items() if name in device), None)
    if not peak or "model_type" in SHAPES[case.shape]:  # the formula is for dense models
        return None
    shape, lengths, prompt = SHAPES[case.shape], np.array(case.workload.lengths(step)), case.workload.prompt_length
    hidden, layers = shape["hidden_size"], shape["num_hidden_layers"]
    kv_width = 2 * hidden * shape["num_key_value_heads"] // shape["num_attention_heads"]
    body, head = (
        layers * hidden * (2 * hidden + kv_width + 3 * shape["intermediate_size"]),
        hidden * shape["vocab_size"],
    )
    places = np.arange(lengths.max())
    running = (lengths > places[:, None]).sum(1)
    bytes_read = 2 * (body + head + layers * kv_width * running * (prompt / SAMPLES + places))
    decoding = np.maximum(2 * (body + head) * running / peak[0], bytes_read / peak[1]).sum()
    prompt_work = body * prompt * case.workload.prompts
    attention = 4 * hidden * layers  # forward, for a query and a key
    prompt_pairs = case.workload.prompts * prompt * (prompt + 1) / 2
    response_pairs = (running * (prompt + places + 1)).sum()
    per_weight = 4 if any("lora_rank" in setting for setting in case.settings) else 6
    prompts = (2 + per_weight) * prompt_work + 4 * attention * prompt_pairs  # in the engine, and in the trainer
    responses = per_weight * (body + head) * lengths.sum() + 3 * attention * response_pairs
    return float(decoding + (prompts + responses) / peak[0])


def _remarks(ours: dict[str, Any], peer: dict[str, Any] | None) -> list[str]:
    remarks = [f"{ours['step_s'] / ours['floor_s']:.1f}x the floor"] if ours.get("floor_s") else []
    if estimate := ours.get("estimate"):
        peak = max(step.get("trainer_peak_gib", 0) for step in ours["steps"])
        remarks.append(f"the trainer peaks at {peak:.1f} GiB (`check` estimates {estimate['update']:.1f})")
        remarks += [f"the card, {p}: {gib:.1f} ({estimate['card'][p]:.1f})" for p, gib in ours["card_gib"].items()]
    if "first_step_s" in ours:
        remarks.append(f"the first step ended {ours['first_step_s']:.0f} s after the launch")
    if stalls := ours.get("save_stalls_s"):
        remarks.append(f"saves stalled {' and '.join(map(_shown, stalls))} s")
        remarks += [f"{kind} {_shown(seconds)} s" for kind, seconds in ours["kernels_s"].items()]
    if peer and "step_s" in peer:
        remarks.append(f"{ours['tokens_per_s'] / peer['tokens_per_s']:.2f}x the peer's tokens/s")
        trials = "; ".join(f"{size}: {seconds} s" for size, seconds in peer["estimates_s"].items())
        remarks.append(f"the peer's update takes {_shown(peer['update_s'])} s (its trials estimated {trials})")
    if peer:
        remarks.append(f"stock SGLang's rollout takes {peer['rollout_s'] / ours['rollout_s']:.2f}x ours")
    return remarks


def _shown(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"
