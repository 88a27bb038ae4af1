"""Help, the search of keys, and what `check` shows."""

import re
import shlex
import tomllib

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from spmd_rl.cli import app
from spmd_rl.config.keys import DEFAULTS
from spmd_rl.config.load import load_config
from tests.support.jobs import ROOT, write_jsonl
from tests.support.models import TEMPLATE


def output_of(*arguments, code=0):
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == code, result.output
    return result.output


def keys_in(text):
    return re.findall(r"^ *([a-z\d_.]+)=\S*$", text, re.MULTILINE)


def test_the_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert output_of("--version") == f"spmd_rl {version}\n"


@pytest.mark.parametrize("command", get_command(app).commands)
def test_each_help_has_an_example_that_parses_and_its_main_keys(command):
    text = output_of(command, "--help")
    examples = text.split("Example:\n")[1].split("\n\n")[0].replace("\\\n", " ")
    for example in examples.strip().splitlines():
        words = shlex.split(example)
        arguments = words[words.index("spmd_rl") + 1 :]
        assert arguments[0] == command
        settings = get_command(app).commands[command].make_context(command, arguments[1:]).params.get("settings")
        if settings:
            assert len(keys_in(text.split("Main keys")[1])) >= 3
            load_config(*([["model.path=m", *settings], "check"] if command == "doctor" else [settings, command]))


def test_keys_are_found_by_name_and_by_meaning():
    assert keys_in(output_of("keys")) == list(DEFAULTS)
    assert "actor.optim.lr=1e-06\n    " in output_of("keys", "Learning_Rate")
    assert keys_in(output_of("keys", "lora", "alpha")) == ["model.lora_alpha"]
    assert keys_in(output_of("keys", "warmup"))[0] == "actor.optim.lr_warmup_steps"
    assert "One of error, left, right, middle." in " ".join(output_of("keys", "truncation").split())
    names = {"max_steps": "trainer.total_training_steps", "delta": "actor.clip_ratio_c", "rollout.n=8": "rollout.n"}
    names |= {"actor_rollout_ref.rollout.response_length": "data.max_response_length"}
    assert {name: keys_in(output_of("keys", name))[0] for name in names} == names
    assert "no key's name" in output_of("keys", "温度", code=2)
    assert "The nearest key is rollout.temperature" in output_of("keys", "temprature", code=2)


def test_check_shows_a_prompt_the_lengths_and_what_the_rewards_make_of_an_answer(here, model, tmp_path):
    rows = [{"question": "7" * length, "answer": "7"} for length in range(1, 11)]
    command = ["check", f"model.path={model}", f"data.train_files={write_jsonl(tmp_path / 'rows.jsonl', rows)}"]
    command += ["data.shuffle=false", f"trainer.default_local_dir={tmp_path}/run"]
    shown = here(*command).out
    assert re.search(r"as the model will see it \(4 tokens\):\n  \| <.*>.*7.*<.*>\n", shown)
    assert "first 10 prompts: at least 4, median 9, 90% up to 13, at most 13." in shown
    assert re.findall(r"such as .*: (.*)", shown) == ["1", "1", "0"]
    assert "earns no more" not in shown

    (tmp_path / "reward.py").write_text(
        "def compute_score(solution_str, ground_truth, **_):\n"
        "    assert 'boxed' not in solution_str\n"
        "    return solution_str == int(ground_truth)\n"
    )
    shown = here(*command, f"reward.custom_reward_function.path={tmp_path}/reward.py").out
    assert re.findall(r"such as .*: (.*)", shown) == ["0", "none (the reward failed on 8)", "0"]
    assert "earns no more than no answer" in shown
    (tmp_path / "reward.py").write_text("def compute_score(**_): return 1 / 0")
    write_jsonl(tmp_path / "rows.jsonl", [*rows, {"question": "7", "data_source": "essays"}])
    command += [f"reward.custom_reward_function.path={tmp_path}/reward.py"]
    shown = here(*command, "reward.sources={essays: {custom: 1}, default: {grader: 1}}").out
    assert re.findall(r"such as .*: (.*)", shown) == ["1", "1", "0", "none (the reward failed on 1)"]
    assert "1 rows of essays" in shown and "FAILED on every one" in shown

    (tmp_path / "reward.py").write_text("def compute_score(extra_info, **_): return len(extra_info['turn_scores'])")
    (tmp_path / "tool.py").write_text("def look():\n    'Looks.'")
    tools = f"rollout.multi_turn={{enable: true, function_tool_path: {tmp_path}/tool.py}}"
    template = "model.custom_chat_template={{ tools[0].function.name }}" + TEMPLATE.replace("<u>", "</s><u>")
    assert re.findall(r"such as .*: (.*)", here(*command, tools, template).out) == ["0", "0", "0"]
