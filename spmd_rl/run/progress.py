"""A progress bar on a terminal, and plain lines anywhere else. Only rank 0 shows it."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from spmd_rl.console import say
from spmd_rl.run.symptoms import idle_groups, mean_score

Report = Callable[[int, str], None]


@contextmanager
def progress(unit: str, start: int, total: int, is_shown: bool, line_seconds: float = 0) -> Iterator[Report]:
    """Gives a function to call with the count done and some figures. Lines are `line_seconds` apart."""
    began = last_line = time.monotonic()
    warm_up_ends = start + 1
    wrapping = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=False))
    columns = TextColumn("{task.fields[count]}"), BarColumn(bar_width=10), wrapping
    is_bar = is_shown and sys.stderr.isatty()
    bar = Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
    with bar if is_bar else nullcontext():
        if is_bar:
            bar.console.show_cursor(True)  # a failing job exits without unwinding, and would leave it hidden
        task = bar.add_task("", total=total, completed=start, count=f"{unit} {start}/{total}")

        def report(done: int, figures: str) -> None:
            nonlocal last_line, began, start
            now = time.monotonic()
            left = timedelta(seconds=round((now - began) / max(1, done - start) * (total - done)))
            if done == warm_up_ends:  # the first one pays for compiling
                began = now
                start = done
            count = f"{unit} {done}/{total}"
            text = f"{figures}  {left} left"
            if is_bar:
                bar.update(task, completed=done, count=count, description=text)
            elif is_shown and (now - last_line >= line_seconds or done == total):
                say(f"{count}  {text}")
                last_line = now

        yield report


def headline(metrics: dict[str, float], ranks: int, compares: bool) -> str:
    """A training step's main figures. `compares` says whether advantages come from comparing a group's samples."""
    speed = f"{metrics['perf/throughput'] * ranks:,.0f} tokens/s"
    if "train/loss" in metrics:
        return f"loss {metrics['train/loss']:.4f}  {speed}"
    teacher = f"  KL to teacher {metrics['distillation/kl']:.3f}" if "distillation/kl" in metrics else ""
    failed = sum(metrics[f"reward/failed_{kind}"] for kind in ("timeout", "error", "invalid"))
    failures = f" ({failed} failed)" if failed else ""
    entropy = f"  entropy {metrics['rollout/entropy']:.3f}" if "rollout/entropy" in metrics else ""
    lengths = f"length {metrics['response_length/mean']:.0f}  cut off {metrics['response_length/clip_ratio']:.0%}"
    uniform = f"  uniform {idle_groups(metrics):.0%}" if compares else ""
    return f"reward {mean_score(metrics):.3f}{failures}{teacher}{entropy}  {lengths}{uniform}  {speed}"
