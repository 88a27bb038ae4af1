import copy
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spmd_rl.config.load import dump_config, load_config
from spmd_rl.config.schema import Config, leaves
from spmd_rl.errors import UsageError
from tests.support.config_page import config_page
from tests.support.jobs import ROOT, run

REQUIRED = ["model.path=m", "data.train_files=d"]
CLEAN = "actor:\n  optim:\n    lr: 0.000002\n  use_kl_loss: true\ntrainer:\n  experiment_name: café\n"


def load(*arguments):
    return load_config([*REQUIRED, *map(str, arguments)])


def saved(tmp_path, content, name="config.yaml"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


def test_defaults():
    config = load()
    assert (config.rollout.n, config.actor.use_kl_loss, config.actor.grad_clip) == (8, False, 1)
    assert (config.actor.loss_agg_mode, config.actor.ppo_epochs) == ("token-mean", 1)
    assert load_config(["data.path=d"], "eval").rollout.n == 1


def test_later_values_win_under_any_name(tmp_path):
    file = saved(tmp_path, "rollout: {n: 3, response_length: 7}\ndata.val_files: [a, b]\n")
    config = load("rollout.n=2", file, "data.val_files=c")
    assert (config.rollout.n, config.data.max_response_length, config.data.val_files) == (3, 7, ["c"])
    assert load(file, "data.n_samples=5").rollout.n == 5


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("0.000002", "2e-6").replace("true", "True"),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        "---\n# a note\n\n" + CLEAN + "model:\n",
    ],
)
def test_yaml_as_people_save_it(tmp_path, content):
    assert load(saved(tmp_path, content, "other.yaml")) == load(saved(tmp_path, CLEAN))
    assert load(tmp_path / "other.yaml").actor.optim.lr == 2e-6


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("rollout:\n  n: 2\n  n: 3\n", "line 3: found duplicate key n"),
        (CLEAN.replace("  ", "\t"), "line 2.*no tabs here: use spaces"),
        ("trainer: {experiment_name: привет}".encode("cp1251"), "line 1: not UTF-8"),
        ("[" * 100_000, "not valid YAML.*depth"),
        ("rollout:\n  n: 2\nrollout.n: 3\n", "rollout.n is given twice"),
        ("rollout:\n  n: 2\n\ttop_k: 3\n", "line 3.*tabs"),
        ("rollout:\n  temprature: 2\n", "Did you mean rollout.temperature"),
        ("- a\n", "must hold sections"),
        (
            "a: &a [x, x]\n"
            + "".join(f"{b}: &{b} [{f'*{a},' * 9}]\n" for a, b in zip("abcdefg", "bcdefgh", strict=False)),
            "exceeds the configured limit",
        ),
        ("rollout: &r {engine_kwargs: *r}\n", "recursive aliases"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_ambiguous_yaml_names_the_cause(tmp_path, content, message):
    with pytest.raises(UsageError, match=message):
        load(saved(tmp_path, content))


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("trainer.experiment_name=007", "007"),
        ("trainer.experiment_name=1e-6", "1e-6"),
        ("trainer.experiment_name=a=b: [c]", "a=b: [c]"),
        ("data.prompt_template={prompt} in $\\boxed{}$ or ${x}", "{prompt} in $\\boxed{}$ or ${x}"),
        ("trainer.experiment_name=n${rollout.n}", "n8"),
        ("data.val_files=[a b.csv,'c,d.csv']", ["a b.csv", "c,d.csv"]),
        ("data.val_files=part[12].csv", ["part[12].csv"]),
        ("rollout.stop=####", ["####"]),
        ("rollout.stop=[1.10,007,true]", ["1.10", "007", "true"]),
        ("rollout.stop_token_ids=7", [7]),
        ("data.max_prompt_length=1e3", 1000),
        ("data.max_prompt_length=1_024", 1024),
        ("data.shuffle=False", False),
        ("trainer.save_freq=null", None),
        ("rollout.engine_kwargs={a:1,b:true}", {"a": 1, "b": True}),
    ],
)
def test_values_on_the_command_line(argument, expected):
    assert {name: value for name, _, value in leaves(load(argument))}[argument.partition("=")[0]] == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("actor.lr=1", "Did you mean actor.optim.lr"),
        ("rollout.n=many", "rollout.n"),
        ("rollout.n=2.5", "rollout.n"),
        ("rollout.n=0", "rollout.n must be at least 1"),
        ("rollout=3", "is a section"),
        ("actor.optim.lr=nan", "actor.optim.lr must be a finite"),
        ("data.shuffle=2", "data.shuffle takes true or false"),
        ("rollout.name=tgi", "one of auto, sglang, hf"),
        ("rollout.temperature=0", "temperature must be above 0 in train"),
        ("rollout.repetition_penalty=1.1", "refused in train"),
        ("actor.ppo_mini_batch_size=5", "must divide"),
        ("data.prompt_template=Solve", "must contain {prompt}"),
        ("trainer.save_best=true", "needs data.val_files"),
        ("missing.yaml", "cannot read the config file missing.yaml"),
    ],
)
def test_bad_values_name_their_key(arguments, message):
    with pytest.raises(UsageError, match=message):
        load(*arguments.split())


@pytest.mark.parametrize("text", ["007", "no", "2026-06-01", "1:30", "0x10", "${\\frac{1}{2}}$"])
def test_text_in_a_file_stays_as_it_is_spelled(tmp_path, text):
    config = load(saved(tmp_path, f"trainer:\n  experiment_name: {text}\nrollout: {{n: 010}}\n"))
    assert (config.trainer.experiment_name, config.rollout.n) == (text, 10)


@pytest.mark.parametrize("number", ["1.10", "1e-6", "7", "8_128", "+5"])
def test_a_key_that_takes_text_accepts_a_number(tmp_path, number):
    assert load(saved(tmp_path, f"trainer: {{experiment_name: {number}}}")).trainer.experiment_name == number


def test_paths_and_mappings_mean_what_their_text_means(tmp_path):
    file = saved(tmp_path, CLEAN, "lr=2e-6")
    first = {"model.path": Path("m"), "data": {"train_files": (Path("a"), "b")}, "rollout": {"n": 2}}
    second = {"rollout.n": np.int64(4), "actor.optim": {"betas": np.array([0.5, 0.75])}, "data.shuffle": np.False_}
    line = "model.path=m data.train_files=[a,b] rollout.n=4 actor.optim.betas=[0.5,0.75] data.shuffle=false"
    assert load_config([file, first, second]) == load(saved(tmp_path, CLEAN), *line.split())
    assert load_config([first, "rollout.n=3"]).rollout.n == 3
    assert load_config([first, {"trainer.experiment_name": "null"}]).trainer.experiment_name == "null"
    verls = load_config([first, {"actor_rollout_ref": {"rollout": {"n": 5}}}])
    assert (verls.rollout.n, verls.reward.grader) == (5, "verl")


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        (7, "a YAML file or a mapping, not 7"),
        (["rollout.n=2"], "a YAML file or a mapping"),
        ({"rollout": {"m": 2}}, "Did you mean rollout.n"),
        ({"rollout": {"n": 2}, "rollout.n": 3}, "rollout.n is given twice"),
        ({"model.path": len}, "model.path cannot take a builtin_function"),
        ({"rollout.engine_kwargs.a": [{1, 2}]}, "rollout.engine_kwargs.a cannot take a set"),
    ],
)
def test_bad_python_settings_name_the_cause(argument, message):
    with pytest.raises(UsageError, match=message):
        load_config([*REQUIRED, argument])


def test_greedy_generation_refuses_several_samples():
    offline = ["model.path=m", "data.path=d", "data.output_path=o.jsonl", "rollout.temperature=0"]
    assert load_config(offline, "generate").rollout.temperature == 0
    with pytest.raises(UsageError, match="the same response each time"):
        load_config([*offline, "rollout.n=2"], "generate")


@pytest.fixture(scope="module")
def loaded():
    return load("actor.optim.lr=1e-7")


@given(
    st.one_of(
        st.text(min_size=1),
        st.text("${}\\:?'\" \nan01", min_size=1),
        st.sampled_from(["null", "true", "None", "1e-6", "no", "???", "${rollout.n}", "\\${oc.env:HOME}"]),
    )
)
def test_a_written_config_reads_back_the_same(loaded, tmp_path, text):
    config = copy.deepcopy(loaded)
    config.trainer.experiment_name, config.rollout.stop = text, [text]
    config.data.apply_chat_template_kwargs = {"text": text, "more": [1, None, {"on": True}]}
    assert load_config([str(saved(tmp_path, dump_config(config)))]) == config


def test_every_key_is_read_somewhere():
    files = [path for path in (ROOT / "spmd_rl").rglob("*.py") if path.parent.name != "config"]
    source = "\n".join(path.read_text() for path in (*files, ROOT / "spmd_rl/config/rejection.py"))
    assert [name for name, key, _ in leaves(Config()) if not re.search(rf"\.{key.name}\b", source)] == []


def test_the_manual_is_current():
    assert (ROOT / "docs" / "config.md").read_text() == config_page(), "run `make docs`"


@pytest.mark.parametrize("example", sorted(path.name for path in (ROOT / "examples").glob("*.yaml")))
def test_examples_load(example):
    assert load(ROOT / "examples" / example) != load()


def test_help_and_config_errors_need_no_torch():
    check = "import sys, spmd_rl.cli, spmd_rl.config.load, spmd_rl.reward.worker; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
    assert "generate" in run("--help").stdout
    assert run("train", "rollout.m=1", code=2).stderr == "error: unknown key rollout.m. Did you mean rollout.n?\n"
