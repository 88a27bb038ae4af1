"""reasoning_gym://NAME, against the real package."""

import ast

import pytest

from spmd_rl.config.schema import DataConfig
from spmd_rl.data.gym import _generate
from spmd_rl.data.table import Table
from spmd_rl.errors import UsageError
from spmd_rl.reward.grader import compute_score
from spmd_rl.runtime.status import Status
from tests.support.jobs import read_jsonl

reasoning_gym = pytest.importorskip("reasoning_gym")


def rows(url, split="train"):
    return list(_generate(f"reasoning_gym://{url}", split))


def score(row, response, **details):
    return compute_score(row["data_source"], response, row["answer"], row["extra_info"] | details)["score"]


def test_no_validation_question_is_ever_trained_on():
    sums = "chain_sum?max_terms=2&max_digits=1&size=1000"  # there are fewer than that, so both splits run out
    training, held_out = ({row["question"] for row in rows(sums, split)} for split in ("train", "test"))
    assert len(held_out) > 10 and not training & held_out
    assert {row["question"] for row in rows(f"{sums}&seed=12345&split=train", "test")} == training
    dataset = reasoning_gym.create_dataset("chain_sum", max_terms=2, max_digits=1, size=4000, seed=0)
    assert training | held_out == {entry["question"] for entry in dataset}


@pytest.mark.parametrize("name", ["leg_counting", "word_sorting", "arc_1d", "countdown", "spiral_matrix"])
def test_scores_are_the_packages(name):
    dataset = reasoning_gym.create_dataset(name, size=20, seed=0)
    [row] = rows(f"{name}?size=1")
    entry = next(entry for entry in dataset if entry["question"] == row["question"])
    for answer in (entry["answer"], f"{entry['answer']} 1", "7"):
        assert score(row, f"Not <answer>8</answer> but <answer>{answer}</answer>.") == dataset.score_answer(
            answer, entry
        )
    assert score(row, entry["answer"]) == score(row, f"<think>8</think>So \\boxed{{{entry['answer']}}}") == 1
    assert score(row, f"<answer>{entry['answer']}</answer>", starts_in_thought=True) == score(row, "") == 0


def test_a_data_set_without_a_reference_answer_scores():
    [row] = rows("graph_color?size=1")
    solution = ast.literal_eval(row["extra_info"]["reasoning_gym"])["entry"]["metadata"]["possible_answer"]
    assert row["answer"] is None
    assert score(row, str({str(node): colour for node, colour in solution.items()}).replace("'", '"')) == 1


@pytest.mark.parametrize("name", ["countdown", "spiral_matrix"])
def test_an_answer_that_a_scorer_runs_as_python_stays_in_the_sandbox(name, tmp_path):
    [row] = rows(f"{name}?size=1")
    answer = f"open({str(tmp_path / 'mark')!r}, 'w').close()"
    assert score(row, answer) < 0.1 and not (tmp_path / "mark").exists()
    reasoning_gym.get_score_answer_fn(name)(answer, ast.literal_eval(row["extra_info"]["reasoning_gym"])["entry"])
    assert (tmp_path / "mark").exists()  # so the package alone does run it


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("chain_sum?terms=2", "no setting terms; it has min_terms"),
        ("chain_sum?size=many", "size must be a whole number"),
        ("chain_sum?split=dev", "split must be train or test"),
        ("composite", "set data.train_weights"),
    ],
)
def test_bad_settings_name_the_cause(url, message):
    with pytest.raises(SystemExit, match=message):
        rows(url)


@pytest.mark.parametrize(("split", "is_warned"), [("", True), ("&split=train", False)])
def test_generate_says_when_it_takes_validations_questions(capfd, split, is_warned):
    Table([f"reasoning_gym://chain_sum?size=1{split}"], "data.path", DataConfig(), Status().progress)
    assert ("validation's questions" in capfd.readouterr().err) == is_warned


def test_an_unknown_name_gets_the_nearest():
    with pytest.raises(UsageError, match=r"data.path: reasoning_gym://leg_count: no such data set. .* leg_counting"):
        Table(["reasoning_gym://leg_count"], "data.path", DataConfig(), Status().progress)


def test_training_beside_a_file_and_validation(model, digits, here, tmp_path):
    url = "reasoning_gym://chain_sum?max_terms=2&size=4"
    settings = [f"model.path={model}", f"trainer.default_local_dir={tmp_path}", "data.max_response_length=2"]
    settings += [f"data.train_files=[{url},{digits}]", "data.train_weights=[3,1]", f"data.val_files={url}"]
    printed = here("train", *settings, "data.train_batch_size=4", "rollout.n=2", "trainer.total_training_steps=1").err
    metrics = read_jsonl(tmp_path / "metrics.jsonl")[-1]
    assert metrics["train/reasoning_gym/chain_sum/share"] == 0.75 and metrics["reward/failed_error"] == 0
    assert "val-core/reasoning_gym/chain_sum/reward/mean@1" in metrics and "also in data.train_files" not in printed
