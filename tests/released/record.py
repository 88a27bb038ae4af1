"""Writes promises.json and files/. Runs only in the release, whose private names it uses: see make.py."""

import asyncio
import contextlib
import json
import os
import re
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import spmd_rl
from spmd_rl import balance
from spmd_rl.config.load import load_config
from spmd_rl.config.schema import ALIASES
from spmd_rl.errors import Stopped
from spmd_rl.jobs.export import export
from spmd_rl.jobs.launch import find_job
from spmd_rl.parallel.rendezvous import join
from spmd_rl.parallel.status import status
from tests.released import surface
from tests.released.jobs import BATCH, FILES, JOBS, RESUMED, SAVED_STEP, STEPS, run_job
from tests.released.record_lines import record_lines
from tests.support.jobs import ROOT, digit_rows, on_ranks, stopping_at, write_jsonl
from tests.support.models import make_model

TEMPLATE = (
    "{{ bos_token }}{% for t in tools or [] %}{{ t.function.name }}{% endfor %}"
    "{% for m in messages %}{{ '<a>' if m.role == 'assistant' else '<u>' }}{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<a>{% endif %}"
)
TOOLS = """tools:
  - class_name: tests.released.plugins.Probe
    config: {size: 1}
    tool_schema: {type: function, function: {name: probe, description: Probes., parameters: {type: object}}}
"""
USERS = "interaction: [{name: user, class_name: tests.released.plugins.User, config: {size: 1}}]\n"
MEMBERS = {
    "DataProto": "from_dict from_single_dict concat split chunk __len__ __getitem__",
    "BaseTool": "create release get_openai_tool_schema",
    "BaseInteraction": "start_interaction finalize_interaction",
    "OpenAIFunctionToolSchema": "model_validate model_dump",
    "balance": " ".join(balance.__all__),
    "padding": "compute_position_id_with_mask pad_sequence_to_length",
}
WITHOUT_SIGNATURE = ("OutOfRoom", "OpenAIFunctionToolSchema")  # they have that of a built-in class


def run_here(ranks, command, *arguments, **options):
    """As the tests' `here`."""
    status.stop_requested.clear()
    with tempfile.TemporaryFile("w+") as printed, contextlib.redirect_stdout(printed):
        find_job(command)(load_config([*arguments, "reward.num_workers=1"], command), ranks, **options)
        printed.seek(0)
        return SimpleNamespace(out=printed.read())


def write_inputs():
    make_model("model", "llama-tied", template=TEMPLATE, hidden_size=16, intermediate_size=24, num_hidden_layers=1)
    write_jsonl("rows.jsonl", digit_rows(10))  # so that a resume begins inside an epoch, and crosses into the next
    shutil.copy(FILES.with_name("reward.py"), ".")
    Path("tools.yaml").write_text(TOOLS)
    Path("users.yaml").write_text(USERS)


async def leaving_some_open(draw, episode):
    """Holds two samples after a few tokens, as a pause would, but whatever the timing."""
    if episode.draw in (1, 6) and episode.index == 0:
        if (await episode.generate(max_tokens=3)).finish_reason == "length":
            await asyncio.Event().wait()
    else:
        await stopping_at(draw)(episode)


def run_until(ranks, name, draw, *settings):
    """Stops when that draw comes up."""
    episode = partial(leaving_some_open, draw) if name == "open_groups" else stopping_at(draw)
    command, arguments = JOBS[name]
    with contextlib.chdir(FILES), contextlib.suppress(Stopped):
        run_here(ranks, command, *arguments, *settings, episode=episode)


def write_half_done_jobs(ranks):
    from tests.released.record import run_until  # other ranks cannot unpickle a function of __main__

    on_ranks(2, run_until, "grpo", SAVED_STEP["grpo"] * BATCH)
    on_ranks(2, run_until, "open_groups", 2 * BATCH)
    run_until(ranks, "ppo", SAVED_STEP["ppo"] * BATCH)
    run_here(ranks, "train", *RESUMED["lora"], f"trainer.total_training_steps={SAVED_STEP['lora']}")  # to be extended
    run_until(ranks, "generate", 5, "data.batch_size=1")


def forget_this_machine():
    """The only edits to what the release wrote: a lock names its host, and an adapter its base model's whole path."""
    for lock in FILES.rglob(".lock"):
        lock.write_text("")
    for adapter in FILES.rglob("adapter_config.json"):
        adapter.write_text(adapter.read_text().replace(f"{FILES}/", ""))
    [file] = FILES.glob("lora/checkpoints/*/checkpoint.json")
    manifest = json.loads(file.read_text())
    manifest["files"] = {name: (file.parent / name).stat().st_size for name in manifest["files"]}
    file.write_text(json.dumps(manifest, indent=1))


def check_half_done():
    for name, step in SAVED_STEP.items():
        assert [path.name for path in Path(name).glob("checkpoints/step_*")] == [f"step_{step}"], name
    groups = [g for part in Path("open_groups").glob("checkpoints/*/rollouts/*") for g in json.loads(part.read_text())]
    samples = [sample for group in groups for sample in group["samples"]]
    assert any(sample["token_ids"] and not sample["finish_reason"] for sample in samples)
    assert any(sample["score"]["value"] is not None for sample in samples)
    [journal] = Path("generate").glob(".*/journal/*")
    assert 0 < len(journal.read_text().splitlines()) < 10


def write_exports():
    for name in SAVED_STEP:
        with tempfile.TemporaryDirectory() as folder:
            export(name, folder, "auto", False)
            keep(Path(folder), "**/*.safetensors", FILES / "exported" / name)


def write_unbroken(ranks, name):
    command, arguments = JOBS[name]
    with copy_of_files(without=name):
        run_here(ranks, command, *arguments)
        later = [f"all/{step + 1}.jsonl" for step in range(SAVED_STEP.get(name, STEPS), STEPS)]
        for pattern in ("out.jsonl", "metrics.jsonl", "model/**/*.safetensors", "validation/*.jsonl", *later):
            keep(Path(name), pattern, FILES / "unbroken" / name)


def keep(source, pattern, target):
    for file in source.glob(pattern):
        (target / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, target / file.relative_to(source))


@contextlib.contextmanager
def copy_of_files(without=""):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        shutil.copytree(FILES, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(without))
        yield


def names_from_jobs(ranks):
    promises = {"names": {}, "resume_keys": {}}
    for name in JOBS:
        with copy_of_files():
            promises["names"][name] = run_job(lambda *arguments: run_here(ranks, *arguments), name)
            if name in ("distillation", "sft"):
                identity = json.loads(Path(name, "run.json").read_text())["identity"]
                promises["resume_keys"][name] = sorted(identity.keys() & surface.config_keys().keys())
            if Path("episode.json").exists():
                promises["episode"] = json.loads(Path("episode.json").read_text())
    return promises


def interface():
    names = [*spmd_rl.__all__, *(f"{owner}.{name}" for owner, names in MEMBERS.items() for name in names.split())]
    return {
        "commands": {name: surface.describe_command(command) for name, command in surface.commands().items()},
        "launch.sh": {
            "options": re.findall(r"^  (--[a-z-]+)", surface.launch_script("--help"), re.MULTILINE),
            "starts": surface.launch_script(surface.LAUNCH).split(),
        },
        "keys": surface.config_keys(),
        "aliases": ALIASES,
        "python": {n: None if n in WITHOUT_SIGNATURE else surface.parameters(surface.resolve(n)) for n in names},
    }


def check_portable():
    """Nothing may name a place on this machine."""
    marks = [str(ROOT), f"{tempfile.gettempdir()}/{tempfile.gettempprefix()}", sys.prefix, f"{Path.home()}/"]
    for file in filter(Path.is_file, [*FILES.rglob("*"), FILES.with_name("promises.json")]):
        if "__pycache__" not in file.parts:
            assert not [mark for mark in marks if mark.encode() in file.read_bytes()], file


def as_text(value, depth=2):
    """JSON with a line for each key, command line or signature."""
    if not depth or not value or not isinstance(value, dict | list):
        return json.dumps(value)
    if isinstance(value, list):
        return "[\n" + ",\n".join(map(json.dumps, value)) + "\n]"
    return "{\n" + ",\n".join(f"{json.dumps(key)}: {as_text(item, depth - 1)}" for key, item in value.items()) + "\n}"


def main(verl_config):
    assert Path(spmd_rl.__file__).is_relative_to(ROOT) and not (ROOT / ".git").exists(), "run make.py"
    FILES.mkdir()
    os.chdir(FILES)
    promises = interface() | {"lines": record_lines(verl_config)}
    ranks = join()
    write_inputs()
    write_half_done_jobs(ranks)
    forget_this_machine()
    check_half_done()
    write_exports()
    for name in ("grpo", "lora", "ppo", "generate"):
        write_unbroken(ranks, name)
    FILES.with_name("promises.json").write_text(as_text(promises | names_from_jobs(ranks)) + "\n")
    check_portable()


if __name__ == "__main__":
    main(sys.argv[1])
