"""The command line. torch is imported only inside a command, so that help and config errors are quick."""

import os
import signal
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Annotated, Any

import typer

from spmd_rl.config.schema import Config, leaves
from spmd_rl.console import say_here
from spmd_rl.errors import UsageError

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
    _launch("train", settings or [])


@_takes_settings()
def sft(settings: Settings = None) -> None:
    """Train model.path to say the assistant's turns in data.train_files. Resumes as `train` does."""
    _launch("sft", settings or [])


@_takes_settings()
def check(
    settings: Settings = None,
    gpus: Annotated[int | None, typer.Option(min=1, help="Estimate the memory that each of so many needs.")] = None,
    gpu_memory: Annotated[float | None, typer.Option(min=1, help="The GiB of each; 80 by default.")] = None,
) -> None:
    """Check a `train` command, fetch its model and print its plan. Needs no GPU."""
    sizes = {"gpus": gpus or 1, "gpu_gib": gpu_memory or 80} if gpus or gpu_memory else {}
    _launch("check", settings or [], **sizes)


@_takes_settings()
def generate(settings: Settings = None) -> None:
    """Sample responses to data.path into data.output_path."""
    _launch("generate", settings or [])


@_takes_settings("eval")
def evaluate(settings: Settings = None) -> None:
    """Score the responses in data.path, sampling them first if it has none, and print figures as JSON."""
    _launch("eval", settings or [])


@app.command()
def export(
    checkpoint: Annotated[str, typer.Argument(help="A checkpoint, or a run folder for its newest one.")],
    output_dir: str,
    dtype: Annotated[str, typer.Option(help="auto (as sampled), bfloat16, float16 or float32.")] = "auto",
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's code.")] = False,
    base_model: Annotated[
        str | None, typer.Option(help="LoRA: where the run's model.path is, if it has moved.")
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


def _launch(command: str, settings: list[str], **options: Any) -> None:
    from spmd_rl.runtime.environment import prepare_environment
    from spmd_rl.runtime.status import status

    # Until the supervisor takes over: a warning is remembered, and Ctrl-C needs no traceback.
    signal.signal(signal.SIGUSR1, lambda *_: status.stop_requested.set())
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    prepare_environment()
    if "RANK" not in os.environ:  # under torchrun, the ranks must first meet to agree on who prints
        from spmd_rl.config.load import load_config

        with _usage_errors():
            load_config(settings, command)
    from spmd_rl.jobs.launch import launch

    launch(command, settings, **options)


@contextmanager
def _usage_errors() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        say_here(f"error: {error}")
        raise typer.Exit(2) from None
