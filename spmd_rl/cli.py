"""The command line. torch is imported only inside a command, so that help and config errors are quick."""

import json
import multiprocessing.util
import os
import signal
import sys
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import metadata
from typing import Annotated, Any, NoReturn

import typer

from spmd_rl.config.search import describe_keys, search_keys
from spmd_rl.console import say_here, show
from spmd_rl.errors import UsageError
from spmd_rl.jobs.launch import launch
from spmd_rl.runtime.cleanup import kill_children

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Settings = Annotated[
    list[str] | None,
    typer.Argument(metavar="[CONFIG.yaml ...] [key=value ...]", help="Later ones win.", show_default=False),
]
_MODEL = "model.path=Qwen/Qwen2.5-0.5B-Instruct"
_TRAINING_KEYS = (
    "model.path data.train_files data.val_files data.train_batch_size actor.optim.lr model.lora_rank "
    "trainer.total_epochs trainer.experiment_name"
)
_SAMPLING_KEYS = "rollout.n rollout.temperature data.max_response_length"
_REWARD_KEYS = "data.answer_key reward.custom_reward_function.path"


def _command(example: str, keys: str = "", name: str | None = None) -> Callable[..., Any]:
    """Declares a command whose help ends with an example, and with its main keys if it takes settings."""
    epilog = f"\b\nExample:\n{textwrap.indent(example, '  ')}"  # after \b, a paragraph keeps its lines
    if not keys:
        return app.command(name, epilog=epilog)
    epilog += f"\n\n\b\nMain keys, with their defaults:\n{textwrap.indent(describe_keys(keys.split()), '  ')}"
    epilog += "\n\n`spmd_rl keys WORD` finds the others. verl's are accepted too."
    return app.command(name, epilog=epilog, context_settings={"ignore_unknown_options": True})  # Hydra's flags


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"spmd_rl {metadata.version('spmd_rl')}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """RL post-training for language models. Run a command alone, or once per GPU under torchrun."""


@_command(
    f"torchrun --nproc_per_node=8 -m spmd_rl train \\\n  {_MODEL} data.train_files=my.csv",
    f"{_TRAINING_KEYS} {_SAMPLING_KEYS} {_REWARD_KEYS} algorithm.adv_estimator",
)
def train(settings: Settings = None) -> None:
    """Train model.path on data.train_files. The same command again goes on from the last checkpoint."""
    _launch("train", settings)


@_command(f"spmd_rl sft {_MODEL} data.train_files=chats.jsonl", f"{_TRAINING_KEYS} data.min_score")
def sft(settings: Settings = None) -> None:
    """Train model.path to say the assistant's turns in data.train_files. Resumes as `train` does."""
    _launch("sft", settings)


@_command(f"spmd_rl dpo {_MODEL} data.train_files=pairs.jsonl", f"{_TRAINING_KEYS} dpo.beta")
def dpo(settings: Settings = None) -> None:
    """Train model.path to prefer `chosen` to `rejected` in data.train_files. Resumes as `train` does."""
    _launch("dpo", settings)


@_command(
    f"spmd_rl check {_MODEL} data.train_files=my.csv --gpus 8",
    f"model.path data.train_files data.prompt_key data.prompt_template data.max_prompt_length {_REWARD_KEYS}",
)
def check(
    settings: Settings = None,
    gpus: Annotated[int | None, typer.Option(min=1, help="Estimate the memory that each of so many needs.")] = None,
    gpu_memory: Annotated[float | None, typer.Option(min=1, help="The GiB of each; 80 by default.")] = None,
) -> None:
    """Check a `train` command, fetch its model, and show its plan, a prompt and its rewards. Needs no GPU."""
    sizes = {"gpus": gpus or 1, "gpu_gib": gpu_memory or 80} if gpus or gpu_memory else {}
    _launch("check", settings, **sizes)


@_command(
    "torchrun --nproc_per_node=8 -m spmd_rl doctor trainer.default_local_dir=runs/a",
    "trainer.default_local_dir rollout.name rollout.engine_kwargs",
)
def doctor(settings: Settings = None) -> None:
    """Test the nodes, the network, the run folder and the engine. Launch it as you would `train`."""
    # It brings its own model. A first start of the engine compiles kernels for minutes.
    _launch("doctor", ["model.path=unused", "trainer.stall_timeout=600", *(settings or [])])


@_command(
    f"spmd_rl generate {_MODEL} \\\n  data.path=my.csv data.output_path=out.jsonl rollout.n=4",
    f"model.path data.path data.output_path data.output_fields {_SAMPLING_KEYS}",
)
def generate(settings: Settings = None) -> None:
    """Sample responses to data.path into data.output_path."""
    _launch("generate", settings)


@_command(
    f"spmd_rl eval data.path=out.jsonl\nspmd_rl eval {_MODEL} data.path=my.csv",
    f"data.path model.path data.output_path {_REWARD_KEYS} {_SAMPLING_KEYS}",
    name="eval",
)
def evaluate(settings: Settings = None) -> None:
    """Score the responses in data.path, sampling them first if it has none, and print figures as JSON.

    `spmd_rl eval RUN_FOLDER` scores each of that run's snapshots.
    """
    _launch("eval", settings, job=_print_figures)


@_command("spmd_rl export checkpoints/spmd_rl/default my-model --dtype bfloat16")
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


@_command("spmd_rl report checkpoints/spmd_rl/first --watch\nspmd_rl report checkpoints/spmd_rl/*")
def report(
    run_dirs: Annotated[list[str], typer.Argument(metavar="RUN_DIR...", help="Run folders, live or not.")],
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", help="By default report.html: in the run folder, or here for several."),
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep the file and the open page current.")] = False,
    samples: Annotated[
        str | None, typer.Option(metavar="FIRST-LAST", help="Hold the samples of these steps, of a long run.")
    ] = None,
) -> None:
    """Plot and compare runs, and browse their samples, in one HTML file."""
    from spmd_rl.run.report.page import watch_report, write_report

    with _usage_errors():
        if watch:
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a script's background job starts without it
            watch_report(run_dirs, output, samples)
        else:
            print(write_report(run_dirs, output, samples))


@_command("spmd_rl keys warm\nspmd_rl keys lora rank")
def keys(
    words: Annotated[list[str] | None, typer.Argument(metavar="[WORD]...", help="Without any, all keys.")] = None,
) -> None:
    """Search the keys by name and meaning, and show their defaults."""
    with _usage_errors():
        show(describe_keys(search_keys(words or [])))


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
