"""Each warning, on a real run that has its disease; and none on runs that learn."""

import re
import statistics

import pytest

from spmd_rl.config.load import load_config
from spmd_rl.rollout.weight_sync import WeightSync
from spmd_rl.run.folder import RunFolder
from spmd_rl.run.health import Health
from spmd_rl.run.history import read_warnings
from spmd_rl.run.metrics import MetricsLog
from spmd_rl.run.review import ends_in_a_loop
from spmd_rl.run.symptoms import CHECKS
from spmd_rl.types import Sequence
from tests.support import diseases
from tests.support.chat_models import make_chat_model
from tests.support.jobs import ROOT, read_jsonl, small_run, write_jsonl
from tests.support.next_digit import EXAMPLES, NextDigit, rewards


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return NextDigit(tmp_path_factory.mktemp("task"))


def reward(name):
    return f"reward.custom_reward_function={{path: {diseases.__file__}, name: {name}}}"


@pytest.fixture
def warnings_of(here, task, tmp_path):
    """Trains on the next digit. Returns the warnings by name, which are each stored and shown once."""

    def warnings_of(steps, *settings):
        own = task.settings("grpo", tmp_path / "run", steps)
        printed = here("train", *own, reward("first_digit"), "trainer.save_freq=-1", *settings).err
        print(printed)
        found = read_warnings(RunFolder(tmp_path / "run"))
        logged = {name for row in read_jsonl(tmp_path / "run/metrics.jsonl") for name in row}
        for each in found:
            shown = f"warning: {each['title']} (step {each['step']})\n  {each['evidence']}\n  Try: {each['advice']}\n"
            assert shown in printed and set(each["metrics"]) <= logged and not re.search(r"\bnan\b", shown)
        assert printed.count("\n  Try: ") == len({each["name"] for each in found}) == len(found)
        return {each["name"]: each["evidence"] for each in found}

    return warnings_of


def test_a_run_that_learns_raises_none(warnings_of, task, tmp_path):
    assert warnings_of(25, f"data.val_files={task.data}", "trainer.test_freq=10", "actor.optim.lr=2e-3") == {}
    assert statistics.mean(row["critic/score/mean"] for row in read_jsonl(tmp_path / "run/metrics.jsonl")[-5:]) > 0.7


def test_a_high_rate_and_an_entropy_bonus_of_the_wrong_sign_collapse_entropy(warnings_of):
    assert "Entropy fell" in warnings_of(12, "actor.optim.lr=0.01", "actor.entropy_coeff=-2")["entropy"]


def test_too_large_an_entropy_bonus_makes_responses_ramble(warnings_of):
    found = warnings_of(14, "actor.entropy_coeff=2", "actor.optim.lr=2e-3", "data.max_response_length=8")
    assert "from 2 (steps 1-5) to" in found["length"] and "truncation" in found


def test_a_reward_that_never_pays(warnings_of):
    assert warnings_of(4, reward("zero")).keys() == {"uniform"}


def test_a_gamed_reward(warnings_of, task, tmp_path):
    rows = [row | {"data_source": "held_out"} for row in read_jsonl(task.data)]
    held_out = f"data.val_files={write_jsonl(tmp_path / 'held_out.jsonl', rows)}"
    found = warnings_of(8, reward("gamed"), held_out, "actor.optim.lr=5e-3")
    assert "Validation fell from 1 (step 0)" in found["validation"]


def test_a_reward_for_keywords_teaches_loops(warnings_of, model):
    own = [f"model.path={model}", "data.max_response_length=48", "data.train_batch_size=2", "actor.optim.lr=3e-2"]
    assert "end in a loop" in warnings_of(14, reward("keywords"), *own)["repetition"]


def test_an_engine_whose_head_is_never_updated(warnings_of, monkeypatch):
    load, first = WeightSync._load, {}

    def stale(sync, engine, weights):
        load(sync, engine, ((n, first.setdefault(n, t.clone()) if "lm_head" in n else t) for n, t in weights))

    monkeypatch.setattr(WeightSync, "_load", stale)
    assert warnings_of(14, "actor.optim.lr=2e-3").keys() == {"logprob_gap"}


def test_a_reward_on_a_larger_scale_drowns_the_main_one(warnings_of):
    found = warnings_of(10, f"reward.functions.style={{path: {diseases.__file__}, name: noise}}", "actor.optim.lr=1e-4")
    assert found.keys() == {"reward_part"} and re.search("'style' made .* 'custom' differed", found["reward_part"])


def test_a_judge_that_often_fails(warnings_of, tmp_path):
    found = warnings_of(3, reward("judge"))
    failed = sum(row["reward/failed_error"] for row in read_jsonl(tmp_path / "run/metrics.jsonl"))
    assert f"{failed / 240:.0%} of the samples of steps 1-3 got no score (error: {failed}," in found["failures"]


def test_a_broken_tool(warnings_of, tmp_path):
    (tmp_path / "tools.py").write_text('def look_up() -> str:\n    "Looks."\n    raise OSError("no database")\n')
    own = [f"model.path={make_chat_model(tmp_path / 'start', 'qwen2_5')}", "data.train_batch_size=2", "rollout.n=2"]
    own += ["data.max_prompt_length=2000", "data.max_response_length=300", f"rollout.stop_token_ids={[*range(40)]}"]
    turns = f"enable: true, function_tool_path: {tmp_path}/tools.py, max_assistant_turns: 2"
    own += [f"rollout.multi_turn={{{turns}, format: '{diseases.__file__}:always_calls'}}"]
    assert "100% ended in an error" in warnings_of(3, *own)["failures"]


@pytest.mark.chaos
@pytest.mark.parametrize("example", EXAMPLES)
def test_each_example_learns_without_a_warning(here, task, tmp_path, example):
    here("train", *task.settings(example, tmp_path, 60))
    assert read_warnings(RunFolder(tmp_path)) == [] and statistics.mean(rewards(tmp_path)[-5:]) > 0.6


def test_a_resume_repeats_only_the_warnings_of_the_steps_that_it_repeats(model, digits, here, tmp_path):
    own = [*small_run(model, digits, tmp_path), reward("zero"), "trainer.save_freq=2"]
    assert "teach nothing (step 3)" in here("train", *own, "trainer.total_training_steps=3").err
    assert "teach nothing" not in here("train", *own, "trainer.total_training_steps=4").err
    again = [f"trainer.resume_from_path={tmp_path}/checkpoints/step_3", "trainer.total_training_steps=5"]
    assert "teach nothing" not in here("train", *own, *again).err
    assert [(each["step"], each["name"]) for each in read_warnings(RunFolder(tmp_path))] == [(3, "uniform")]


STEADY = {"critic/score/mean": 0.4, "critic/score/min": 0, "critic/score/max": 1, "critic/uniform_groups": 0.3}
STEADY |= {"rollout/entropy": 0.8, "response_length/mean": 100, "response_length/clip_ratio": 0.05}
TWO = ["reward.functions.format.path=f.py"]
BY_SOURCE = [*TWO, "reward.functions.tests.path=t.py", "reward.sources.sums={grader: 1, format: 0.1}"]
BY_SOURCE += ["reward.sources.code={tests: 1, format: 0.1}", "reward.weights.format=0.1"]
MAIN_DECIDES = {"reward_share/grader": 0.99, "reward_varies/format": 0.5}
FORMAT_DECIDES = {"reward_share/format": 1, "reward_varies/grader": 0}


@pytest.mark.parametrize(
    ("settings", "first", "later", "expected"),
    [
        ([], {}, {"rollout/entropy": 0.01, "critic/uniform_groups": 1, "critic/score/mean": 0.9}, []),
        ([], {}, {"rollout/entropy": 0.01, "critic/uniform_groups": 1}, ["entropy", "uniform"]),
        ([], {"critic/uniform_groups": 1, "critic/score/min": 1, "critic/score/mean": 1}, {}, ["uniform"]),
        (["rollout.n=1"], {"critic/uniform_groups": 1}, {}, []),
        (["algorithm.filter_groups.enable=true"], {"filter/dropped": 0.95, "filter/score": 0.01}, {}, ["uniform"]),
        ([], {}, {"response_length/mean": 300, "critic/score/mean": 0.6}, []),
        ([], {"response_length/clip_ratio": 0.8}, {}, ["truncation"]),
        (["rollout.ignore_eos=true"], {"response_length/clip_ratio": 1}, {}, []),
        ([], {"rollout/logprob_gap": 1e-7}, {"rollout/logprob_gap": 1e-5}, []),
        ([], {"rollout/logprob_gap": 0.08}, {}, []),
        ([], {}, {"rollout/entropy": None, "critic/score/mean": float("nan")}, []),
        (TWO, MAIN_DECIDES, {}, ["reward_part"]),
        (TWO, {"reward_share/format": 1, "reward_varies/grader": 0.7}, {"reward_varies/grader": 0}, ["reward_part"]),
        ([*TWO, "reward.weights.format=0.1"], MAIN_DECIDES, {}, []),
        (BY_SOURCE, MAIN_DECIDES | {"reward_share/tests": 0.99, "reward_varies/tests": 1}, {}, []),
        ([*BY_SOURCE, "reward.sources.sums.format=1"], MAIN_DECIDES, {}, ["reward_part"]),
        (TWO, FORMAT_DECIDES | {"reward_extra/grader": 0}, {}, ["reward_part"]),
        (TWO, FORMAT_DECIDES | {"reward_extra/grader": 1}, {}, []),
    ],
)
def test_where_health_ends(tmp_path, settings, first, later, expected):
    config = load_config(["model.path=m", "data.train_files=d", *settings], "train")
    folder = RunFolder(tmp_path)
    health = Health(config, folder)
    for step in range(1, 31):
        if step == 13:  # as after a resume
            health = Health(config, folder)
        MetricsLog(folder.metrics).append(step, row := STEADY | first | (later if step > 10 else {}))
        health.observe(step, row)
    assert sorted(each["name"] for each in read_warnings(folder)) == expected


def test_a_loop_is_looked_for_in_the_last_turn():
    def loops(given, sampled):
        return ends_in_a_loop(Sequence(given + sampled, [0] * len(given) + [1] * len(sampled)))

    fresh = list(range(100, 400))
    assert loops([], fresh + list(range(50)) * 8) and loops(fresh, [7] * 48)
    assert not loops([7] * 500, fresh) and not loops([], [7] * 200 + fresh) and not loops([], [7] * 20)


def test_the_manual_has_each_warning():
    section = (ROOT / "docs/warnings.md").read_text().split("## The nine warnings")[1].split("\n## ")[0]
    assert re.findall(r"^\| `(\w+)` \|", section, re.M) == list(CHECKS)
