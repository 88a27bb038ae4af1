"""What the release 316b5d4 promised still holds. A later release may add names, and never lose one.

The release itself wrote what these tests expect: see tests/released/make.py. Three of its metrics are not here:
`perf/mfu/actor` and `perf/max_memory_allocated_gb` need a GPU, and `timing_s/gen_ahead` ranks that only sample.
"""

import json
import math
import re
import shutil
from collections import defaultdict
from pathlib import Path

import pytest
from typer.testing import CliRunner

from spmd_rl.cli import app
from spmd_rl.config.schema import ALIASES
from spmd_rl.errors import RunError, UsageError
from tests.released import surface
from tests.released.jobs import BATCH, FILES, GROUP, JOBS, RESUMED, SAVED_STEP, STEPS, run_job
from tests.support.jobs import largest_difference, read_jsonl, steps_logged
from tests.support.report import runs_in

PROMISED = json.loads(FILES.with_name("promises.json").read_text())
UNBROKEN = FILES / "unbroken"
WEIGHT_ROUNDING = 3e-5  # a hundredth of what a step moves a weight by


@pytest.fixture(autouse=True)
def _in_a_copy_of_the_files(tmp_path, monkeypatch):
    shutil.copytree(FILES, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("unbroken", "exported"))
    monkeypatch.chdir(tmp_path)


def missing(promised, present):
    return [name for name in promised if name not in present]


def assert_same_calls_work(name, promised, present):
    """Parameters keep their names, places and defaults, and new ones have defaults."""
    placed = [each for each in promised if not each.startswith(("*", "keyword "))]
    assert present[: len(placed)] == placed, name
    for each in promised[len(placed) :]:
        assert each in present or each.removeprefix("keyword ") in present, name
    assert [each for each in missing(present, promised) if "=" not in each and "*" not in each] == [], name


def run_and_check_names(here, job):
    written = run_job(here, job)
    lost = {kind: missing(names, written.get(kind, ())) for kind, names in PROMISED["names"][job].items()}
    assert not any(lost.values()), lost


def assert_same_rows(file, expected_file, rounded):
    """`rounded` says, by a field's name, whether it may differ by rounding."""
    for row, expected in zip(read_jsonl(file), read_jsonl(expected_file), strict=True):
        for name, value in expected.items():
            if not name.startswith(("timing_s/", "perf/")):
                assert row[name] == (about(value) if rounded(name) else value), (str(file), name)


def about(value):
    return list(map(about, value)) if isinstance(value, list) else pytest.approx(value, rel=1e-3, abs=1e-4)


def assert_same_weights(folder, expected_folder, tolerance):
    """Also those of an adapter."""
    files = list(expected_folder.rglob("*.safetensors"))
    assert files
    for file in files:
        assert largest_difference(folder / file.parent.relative_to(expected_folder), file.parent) <= tolerance


def invoke(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize("name", PROMISED["commands"])
def test_a_command_keeps_its_arguments_and_options(name):
    promised = PROMISED["commands"][name]
    present = surface.describe_command(surface.commands()[name])
    count = len(promised["arguments"])
    assert present["arguments"][:count] == promised["arguments"]
    assert not any(argument["required"] for argument in present["arguments"][count:])
    assert {flag: present["options"].get(flag) for flag in promised["options"]} == promised["options"]


@pytest.mark.parametrize("name", ["train", "sft", "check", "generate", "eval"])
def test_hydras_flags_reach_the_config(name):
    flags = ["--config-path", "a", "-cp", "b", "--config-dir=c", "-cd", "d", "--config-name", "e", "-cn", "f"]
    assert tuple(flags) in map(
        tuple, filter(None, surface.commands()[name].make_context(name, [*flags]).params.values())
    )


def test_the_launch_script_keeps_its_options():
    assert missing(PROMISED["launch.sh"]["options"], surface.launch_script("--help").split()) == []
    assert missing(PROMISED["launch.sh"]["starts"], surface.launch_script(surface.LAUNCH).split()) == []


def test_keys_keep_their_defaults_and_accept_what_they_did():
    keys = surface.config_keys()
    for name, promised in PROMISED["keys"].items():
        present = keys[ALIASES.get(name, name)]
        assert present["default"] == promised["default"], name
        if "choices" in present:
            assert missing(promised["choices"], present["choices"]) == [], name
        assert present.get("least", -math.inf) <= promised.get("least", promised.get("above", -math.inf)), name
        assert present.get("above", -math.inf) <= promised.get("above", -math.inf), name
        assert present.get("most", math.inf) >= promised.get("most", math.inf), name
    assert missing(PROMISED["aliases"], ALIASES) == []


def test_command_lines_give_the_configs_that_they_gave():
    """Each command's defaults, aliases, Hydra's flags and files, and verl's keys in all their spellings."""
    defaults = {name: key["default"] for name, key in PROMISED["keys"].items()}
    for case in PROMISED["lines"]:
        # The release ignored these two, which are honoured now.
        line = case["line"].replace(",mlflow,", ",").replace(" data.mm_processor_kwargs=1", "")
        values = surface.loaded(case["command"], line.split())
        assert {name: values[name] for name in defaults} == defaults | case["changes"], case["line"]


def test_public_python_keeps_its_names_and_parameters():
    for name, promised in PROMISED["python"].items():
        function = surface.resolve(name)
        assert callable(function), name
        if promised is not None:
            assert_same_calls_work(name, promised, surface.parameters(function))


@pytest.mark.parametrize("job", ["grpo", "lora", "ppo"])
def test_a_run_resumes_to_the_result_of_an_unbroken_one(here, job):
    logged = read_jsonl(f"{job}/metrics.jsonl")
    run_and_check_names(here, job)
    assert read_jsonl(f"{job}/metrics.jsonl")[: len(logged)] == logged  # with their timings: no step was done again
    samples = list((UNBROKEN / job).glob("*/*.jsonl"))
    assert len(samples) >= STEPS - SAVED_STEP[job]
    for file in samples:
        assert_same_rows(file.relative_to(UNBROKEN), file, rounded=lambda name: name == "log_probs")
    assert_same_rows(f"{job}/metrics.jsonl", UNBROKEN / job / "metrics.jsonl", rounded=lambda name: True)
    assert_same_weights(Path(job, "model"), UNBROKEN / job / "model", WEIGHT_ROUNDING)


def test_open_groups_keep_their_tokens_and_every_draw_is_trained_once(here):
    parts = FILES.glob("open_groups/checkpoints/*/rollouts/*.json")
    stored = [group for part in parts for group in json.loads(part.read_text())]
    run_and_check_names(here, "open_groups")
    trained = defaultdict(list)
    for step in range(1, STEPS + 1):
        for sample in read_jsonl(f"open_groups/all/{step}.jsonl"):
            trained[sample["uid"]].append(sample)
    assert stored and steps_logged("open_groups") == list(range(1, STEPS + 1))
    assert {draw: len(samples) for draw, samples in trained.items()} == dict.fromkeys(range(STEPS * BATCH), GROUP)
    for group in stored:
        for before, after in zip(group["samples"], trained[group["draw"]], strict=True):
            assert after["prompt_ids"] == group["prompt_ids"]
            assert_sample_is_kept(before, after)


def assert_sample_is_kept(before, after):
    length = len(before["token_ids"])
    assert after["response_ids"][:length] == before["token_ids"]
    assert after["response_mask"][:length] == before["mask"]
    assert after["log_probs"][:length] == pytest.approx(before["log_probs"], abs=1e-6)
    assert after["weight_versions"][:length] == before["weight_versions"]
    if before["finish_reason"]:
        assert (len(after["response_ids"]), after["finish_reason"]) == (length, before["finish_reason"])
    if before["score"]["value"] is not None:
        assert (after["output"], after["score"]) == (before["text"], before["score"]["value"])


def test_generate_goes_on_from_its_journal(here):
    [journal] = Path("generate").glob(".*/journal/*")
    done = len(journal.read_text().splitlines())
    printed = []

    def noting(*arguments):
        printed.append(here(*arguments))
        return printed[-1]

    run_and_check_names(noting, "generate")
    assert f"{done} rows are done already" in printed[0].out + printed[0].err
    assert_same_rows("generate/out.jsonl", UNBROKEN / "generate/out.jsonl", rounded=lambda name: name == "log_probs")


@pytest.mark.parametrize("change", ["actor.optim.lr=0.5", "model.path=lora/model", "data.train_files=fewer.jsonl"])
def test_a_run_is_not_resumed_with_other_settings(here, change):
    Path("fewer.jsonl").write_text("".join(Path("rows.jsonl").read_text().splitlines(keepends=True)[1:]))
    with pytest.raises(Exception, match=rf"{change.partition('=')[0]}: was"):
        here("train", *RESUMED["grpo"], change)


def test_a_run_over_a_folder_of_splits_is_told_how_to_go_on(here):
    """The release read both files, which gave it the rows of rows.jsonl."""
    lines = Path("rows.jsonl").read_text().splitlines(keepends=True)
    Path("data").mkdir()
    Path("data/test.jsonl").write_text("".join(lines[:3]))
    Path("data/train.jsonl").write_text("".join(lines[3:]))
    with pytest.raises(UsageError, match="it read every split") as refusal:
        here("train", *RESUMED["lora"], "data.train_files=data")
    here("train", *RESUMED["lora"], re.search(r"data\.train_files=\S+\]", str(refusal.value))[0])
    assert_same_weights(Path("lora/model"), UNBROKEN / "lora/model", WEIGHT_ROUNDING)


def test_sft_says_what_it_trains_differently_until_it_has_saved_again(here):
    def sft(steps):
        return here("sft", *JOBS["sft"][1], f"trainer.total_training_steps={steps}").err

    sft(1)
    file = Path("sft/checkpoints/step_1/checkpoint.json")
    manifest = json.loads(file.read_text())
    file.write_text(json.dumps({"format_version": 1, "state": manifest["state"], "files": manifest["files"]}))
    assert re.search("an earlier release .* loss, .* system, .* other tokens", sft(2))
    assert "earlier release" not in sft(3)
    assert steps_logged("sft") == [0, 1, 2, 3]


def test_a_change_of_the_grader_is_told_only_to_runs_that_use_it(here):
    branch = [*RESUMED["lora"], "trainer.resume_mode=force"]
    assert "earlier release" not in here("check", *branch).err
    assert "grader has changed" in here("check", *branch, "reward.custom_reward_function.path=null").err


def test_a_damaged_index_of_a_checkpoint_is_named(here):
    index = Path("lora/checkpoints/step_2/.metadata")
    index.write_bytes(bytes(index.stat().st_size))
    with pytest.raises(RunError, match=r"cannot load lora/checkpoints/step_2"):
        here("train", *RESUMED["lora"])


@pytest.mark.parametrize("file", ["lora/run.json", "lora/model/spmd_rl.json", "generate/.out.jsonl.spmd_rl/job.json"])
def test_a_damaged_record_is_named(here, file):
    command, arguments = JOBS[file.partition("/")[0]]
    for content in (b"", b"\xff{", b"[]", b'{"step": "2", "identity": 3}'):
        Path(file).write_bytes(content)
        with pytest.raises(UsageError, match=f"{file} is damaged"):
            here(command, *arguments)


@pytest.mark.parametrize("job", SAVED_STEP)
def test_a_checkpoint_exports_the_same_weights(job):
    invoke("export", f"{job}/checkpoints/step_{SAVED_STEP[job]}", "exported")
    assert_same_weights(Path("exported"), FILES / "exported" / job, tolerance=1e-6)


@pytest.mark.parametrize("job", SAVED_STEP)
def test_a_run_folder_is_plotted(job):
    invoke("report", job)
    [run] = runs_in(f"{job}/report.html")
    rows = read_jsonl(f"{job}/metrics.jsonl")
    rewards = {row["step"]: row["critic/score/mean"] for row in rows}
    assert dict(run["metrics"]["critic/score/mean"]) == pytest.approx(rewards, rel=1e-5)
    assert [s["score"] for s in run["samples"]["1"]] == [s["score"] for s in read_jsonl(f"{job}/samples/1.jsonl")]
    assert run["settings"]["data.train_batch_size"] == str(BATCH)


@pytest.mark.parametrize("job", ["tools", "distillation", "sft", "eval"])
def test_a_new_job_writes_the_same_names_and_calls_users_code_alike(here, job):
    run_and_check_names(here, job)
    if job in PROMISED["resume_keys"]:
        identity = json.loads(Path(job, "run.json").read_text())["identity"]
        assert (
            sorted(key for key in PROMISED["keys"] if ALIASES.get(key, key) in identity) == PROMISED["resume_keys"][job]
        )
    if job == "distillation":  # which has the custom episode
        for name, present in json.loads(Path("episode.json").read_text()).items():
            assert_same_calls_work(name, PROMISED["episode"][name], present)
