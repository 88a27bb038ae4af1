"""The table that `make bench` prints."""

from typing import Any

import numpy as np

from benchmarks.workloads import CASES, SAMPLES, SHAPES, Case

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


def floor_seconds(case: Case, step: int, device: str) -> float | None:
    """One on-policy step, if matrix products ran at the peak rate and decoding were bound by that or by memory."""
    if not (peak := next((rates for name, rates in HARDWARE.items() if name in device), None)):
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
    return float(decoding + (8 * prompt_work + 6 * (body + head) * lengths.sum()) / peak[0])


def _remarks(ours: dict[str, Any], peer: dict[str, Any] | None) -> list[str]:
    remarks = [f"{ours['step_s'] / ours['floor_s']:.1f}x the floor"] if ours.get("floor_s") else []
    if stalls := [_shown(step["save_stall_s"]) for step in ours.get("steps", ()) if "save_stall_s" in step]:
        remarks.append(f"saves stalled {' and '.join(stalls)} s")
    if peer and "step_s" in peer:
        remarks.append(f"{ours['tokens_per_s'] / peer['tokens_per_s']:.2f}x the peer's tokens/s")
    if peer:
        remarks.append(f"stock SGLang's rollout takes {peer['rollout_s'] / ours['rollout_s']:.2f}x ours")
    return remarks


def _shown(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"
