"""Seconds to write the report of a made-up run of 5,000 steps, and to open and use it in Chromium."""

import os
import random
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from spmd_rl.run.report.page import write_report
from spmd_rl.storage import json_line

STEPS = 5000
PROMPTS = 256
TASKS = 20_000
NAMES = [
    *("critic/score/mean", "critic/uniform_groups", "rollout/entropy", "rollout/logprob_gap", "actor/grad_norm"),
    *("response_length/mean", "response_length/clip_ratio", "actor/ppo_kl", "perf/rank_imbalance"),
    *(f"timing_s/{phase}" for phase in ("step", "gen", "reward", "update_actor", "update_weights")),
    *(f"train/source_{number}/reward/mean" for number in range(4)),
    *(f"other/{number}" for number in range(52)),
]
DRAWN = "() => document.querySelector('canvas')"  # checked at each frame, where a selector's checks grow to 0.5 s apart
PAINTED = "() => new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"


def make_run(folder: Path) -> None:
    """70 metrics and 256 pass rates a step, and at every 8th step 4 groups of 8 responses of 400 words."""
    draw = random.Random(0)
    texts = [" ".join(f"word{draw.randrange(999)}" for _ in range(400)) for _ in range(100)]
    (folder / "samples").mkdir()
    with (folder / "metrics.jsonl").open("wb") as metrics, (folder / "pass_rates.jsonl").open("wb") as rates:
        for step in range(1, STEPS + 1):
            metrics.write(json_line({"step": step} | {name: step / STEPS + draw.random() / 4 for name in NAMES}))
            tasks = [[(step * PROMPTS + n) % TASKS, draw.randrange(9), 8, 0.5] for n in range(PROMPTS)]
            rates.write(json_line({"step": step, "tasks": {"source_0": tasks}}))
            if step % 8 == 0:
                groups = [
                    {"uid": row, "row": row, "data_source": "source_0", "input": texts[0]} for row, *_ in tasks[:4]
                ]
                rows = (group | {"output": draw.choice(texts), "score": n % 2} for group in groups for n in range(8))
                (folder / f"samples/{step}.jsonl").write_bytes(b"".join(map(json_line, rows)))


def measure(action, cpu_seconds=time.process_time) -> tuple[float, float]:
    cpu = cpu_seconds()
    began = time.perf_counter()
    action()
    return time.perf_counter() - began, cpu_seconds() - cpu


def use(browser, file: Path) -> dict[str, tuple[float, float]]:
    page = browser.new_page(viewport={"width": 1366, "height": 768})
    tools = page.context.new_cdp_session(page)
    tools.send("Performance.enable")
    page.wait_for_timeout(3000)  # until the browser itself has started

    def cpu_seconds() -> float:
        """Of the page's process. On a busy machine it says more than the clock."""
        return next(m["value"] for m in tools.send("Performance.getMetrics")["metrics"] if m["name"] == "ProcessTime")

    actions = {
        "open, until curves are painted": lambda: (page.goto(file.as_uri()), page.wait_for_function(DRAWN)),
        "smooth": lambda: page.fill("#smoothing", "0.99"),
        "search all samples": lambda: page.fill("#search", "word12 word3"),
    }
    return {
        name: measure(lambda act=act: (act(), page.evaluate(PAINTED)), cpu_seconds) for name, act in actions.items()
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        make_run(Path(folder))
        file = Path(folder, "report.html")
        seconds, cpu = measure(lambda: write_report([folder], None))
        print(f"{len(os.sched_getaffinity(0))} cores, load {os.getloadavg()[0]:.1f}; medians of 3 new browsers")
        print(f"{f'write {file.stat().st_size / 1e6:.0f} MB':32} {seconds:5.2f} s, {cpu:5.2f} CPU s")
        trials = []
        for _ in range(3):
            with playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser:
                trials.append(use(browser, file))
        for name in trials[0]:
            seconds, cpu = map(statistics.median, zip(*(trial[name] for trial in trials), strict=True))
            print(f"{name:32} {seconds:5.2f} s, {cpu:5.2f} CPU s")


if __name__ == "__main__":
    main()
