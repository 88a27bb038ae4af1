"""The command line. torch is imported only inside a command, so that help and config errors are quick."""

import json
import multiprocessing.util
import os
import signal
import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Annotated, Any, NoReturn

import typer

from spmd_rl.config.schema import Config, leaves
from spmd_rl.console import say_here, show
from spmd_rl.errors import UsageError
from spmd_rl.jobs.launch import launch
from spmd_rl.runtime.cleanup import kill_children

app = typer.Typer(
    help="RL post-training for language models. Run a command alone, or once per GPU under torchrun.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Settings = Annotated[
    list[str] | None,
    typer.Argument(metavar="[CONFIG.yaml ...] [key=value ...]", help="Later ones win.", show_default=False),
]


def _keys_by_section() -> str:
    keys = defaultdict(list)
    for name, _, _ in leaves(Config()):
        section, _, last = name.rpartition(".")
        keys[section].append(last)
    lines = (
        textwrap.fill(f"{section}.{{{', '.join(names)}}}", 110, subsequent_indent="    ")
        for section, names in keys.items()
    )
    return "Keys, which docs/config.md describes. verl's are accepted too.\n\n\b\n" + "\n".join(lines)


# Hydra's flags pass through as settings.
_takes_settings = partial(app.command, epilog=_keys_by_section(), context_settings={"ignore_unknown_options": True})


@_takes_settings()
def train(settings: Settings = None) -> None:
    """Train model.path on data.train_files. The same command again goes on from the last checkpoint."""
    _launch("train", settings)


@_takes_settings()
def sft(settings: Settings = None) -> None:
    """Train model.path to say the assistant's turns in data.train_files. Resumes as `train` does."""
    _launch("sft", settings)


@_takes_settings()
def check(
    settings: Settings = None,
    gpus: Annotated[int | None, typer.Option(min=1, help="Estimate the memory that each of so many needs.")] = None,
    gpu_memory: Annotated[float | None, typer.Option(min=1, help="The GiB of each; 80 by default.")] = None,
) -> None:
    """Check a `train` command, fetch its model and print its plan. Needs no GPU."""
    sizes = {"gpus": gpus or 1, "gpu_gib": gpu_memory or 80} if gpus or gpu_memory else {}
    _launch("check", settings, **sizes)


@_takes_settings()
def doctor(settings: Settings = None) -> None:
    """Test the nodes, the network, the run folder and the engine. Launch it as you would `train`."""
    # It brings its own model. A first start of the engine compiles kernels for minutes.
    _launch("doctor", ["model.path=unused", "trainer.stall_timeout=600", *(settings or [])])


@_takes_settings()
def generate(settings: Settings = None) -> None:
    """Sample responses to data.path into data.output_path."""
    _launch("generate", settings)


@_takes_settings("eval")
def evaluate(settings: Settings = None) -> None:
    """Score the responses in data.path, sampling them first if it has none, and print figures as JSON."""
    _launch("eval", settings, job=_print_figures)


@app.command()
def export(
    checkpoint: Annotated[str, typer.Argument(help="A checkpoint, or a run folder for its newest one.")],
    output_dir: str,
    dtype: Annotated[str, typer.Option(help="auto (as sampled), bfloat16, float16 or float32.")] = "auto",
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's code.")] = False,
    base_model: Annotated[
        str | None, typer.Option(help="LoRA, vision towers: where the run's model.path is, if it has moved.")
    ] = None,
) -> None:
    """Turn a checkpoint into a Hugging Face model folder. Needs no GPU."""
    from spmd_rl.run.export_checkpoint import export as run

    with _usage_errors():
        run(checkpoint, output_dir, dtype, trust_remote_code, base_model)


@app.command()
def report(
    run_dirs: Annotated[list[str], typer.Argument(metavar="RUN_DIR...", help="Run folders, live or not.")],
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", help="By default report.html: in the run folder, or here for several."),
    ] = None,
) -> None:
    """Plot and compare runs, and browse their samples, in one HTML file."""
    from spmd_rl.run.report.page import write_report

    with _usage_errors():
        print(write_report(run_dirs, output))


def _launch(command: str, settings: list[str] | None, **options: Any) -> None:
    # Until the supervisor takes over, a warning is kept pending, and Ctrl-C needs no traceback.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with _usage_errors():
        launch(command, settings or [], exit=_exit, **options)


def _exit(code: int) -> NoReturn:
    """Ends the process from any thread. Process groups are not torn down, since that can block on a dead peer."""
    try:
        kill_children()
        multiprocessing.util._run_finalizers()  # type: ignore[attr-defined]  # removes temporary files
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code)


def _print_figures(*arguments: Any) -> None:
    """Runs `eval`. Standard output is for the figures alone, whatever the engine's or the reward's processes print."""
    from spmd_rl.jobs.offline import evaluate

    original = os.dup(1)
    os.dup2(2, 1)
    figures = evaluate(*arguments)
    sys.stdout.flush()
    os.dup2(original, 1)
    show(json.dumps(figures))


@contextmanager
def _usage_errors() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        say_here(f"error: {error}")
        raise typer.Exit(2) from None
