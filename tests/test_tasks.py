"""Mixes of files, a user's source, the curriculum, and metrics by source."""

from collections import Counter
from fractions import Fraction
from statistics import fmean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import spmd_rl
from spmd_rl.config.load import load_config
from spmd_rl.data.load import open_training_tasks
from spmd_rl.data.mixture import deal
from spmd_rl.data.rows import Tokeniser
from spmd_rl.errors import UsageError
from spmd_rl.jobs.parts import task_reader
from spmd_rl.models.source import ModelSource
from spmd_rl.rollout.agent.setup import EpisodeSetup
from spmd_rl.types import TaskResult
from tests.support import task_sources
from tests.support.jobs import digit_rows, job_on, on_ranks, read_jsonl, small_run, write_jsonl

OWN_SOURCE = ["data.train_files=[]", f"data.source.path={task_sources.__file__}"]
CURRICULUM = "data.curriculum.enable=true"


@pytest.fixture
def files(tmp_path):
    """Rows 0 to 2, rows 3 to 7 in a folder of two files, and rows 8 and 9, which name their source."""
    (tmp_path / "b").mkdir()
    write_jsonl(tmp_path / "a.jsonl", digit_rows(3))
    write_jsonl(tmp_path / "b/x-0-of-2.jsonl", digit_rows(2))
    write_jsonl(tmp_path / "b/x-1-of-2.jsonl", digit_rows(3))
    write_jsonl(tmp_path / "c.jsonl", [{"question": "12345", "answer": "1", "data_source": "lab/c"}] * 2)
    return f"[{tmp_path}/a.jsonl,{tmp_path}/b,{tmp_path}/c.jsonl]"


@pytest.fixture
def load(model, files, ranks):
    def load(*settings):
        config = load_config([f"model.path={model}", f"data.train_files={files}", *settings])
        episodes = EpisodeSetup(config.rollout, ModelSource(config.model), {}, ranks)
        tokeniser = Tokeniser.for_prompts(episodes.chat, config.data, None)
        return open_training_tasks(task_reader(config, episodes, is_graded=True), tokeniser, ranks, config.trainer.seed)

    return load


def drawn(tasks, count):
    return [tasks.get(draw).id for draw in range(count)]


@given(st.lists(st.integers(0, 20), min_size=2, max_size=6).filter(any))
def test_each_entry_keeps_to_its_share_from_the_first_draw(weights):
    counts = Counter()
    for draw in range(2 * sum(weights)):
        entry, before = deal(draw, list(map(Fraction, weights)))
        assert before == counts[entry]
        counts[entry] += 1
        assert all(abs(counts[n] - (draw + 1) * w / sum(weights)) < len(weights) for n, w in enumerate(weights))
    assert [counts[entry] for entry in range(len(weights))] == [2 * weight for weight in weights]


def test_each_entry_runs_through_its_own_epochs(load):
    rows = drawn(load("data.train_weights=[0.6,0.3,0.1]"), 100)
    assert Counter(rows) == {0: 20, 1: 20, 2: 20, 3: 6, 4: 6, 5: 6, 6: 6, 7: 6, 8: 5, 9: 5}
    second = [row for row in rows if 3 <= row < 8]
    assert sorted(second[:5]) == sorted(second[5:10]) == [3, 4, 5, 6, 7] and second[:5] != second[5:10]
    assert rows == drawn(load("data.train_weights=[6,3,1]"), 100)
    assert drawn(load("data.train_weights=[1,0,1]", "data.shuffle=false"), 6) == [8, 0, 9, 1, 8, 2]


def test_the_order_without_weights_is_numpys_across_blocks(load, monkeypatch):
    monkeypatch.setattr("spmd_rl.data.tasks._BLOCK", 4)
    expected = [row for epoch in range(2) for row in np.random.RandomState([77, 0, epoch]).permutation(10)]
    assert drawn(load("trainer.seed=77"), 20) == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["data.train_weights=[1,2]"], "one weight for each entry of data.train_files, not 2 weight.* for 3"),
        (["data.train_weights=[1,-1,1]"], "data.train_weights must be at least 0, not -1"),
        (["data.train_weights=[1,.inf,1]"], "data.train_weights must be a finite number"),
        (["data.train_weights=[1,half,1]"], "data.train_weights.*half"),
        (["data.train_weights=[0,0,0]"], "all 0"),
        (["data.train_weights=[1]", "data.train_files=a"], "would do nothing: data.train_files has one entry"),
        (
            ["data.train_weights=[1,1,1]", "data.max_prompt_length=5", "data.filter_overlong_prompts=true"],
            "gives .*c.jsonl a share, but none of its rows is left",
        ),
        (["data.curriculum.decay=0.9"], "it needs data.curriculum.enable=true"),
        ([CURRICULUM, "data.curriculum.min_weight=0"], "min_weight must be at least 0.001"),
        ([CURRICULUM, *OWN_SOURCE], "A TaskSource chooses its own tasks"),
        (OWN_SOURCE[1:], "data.source replaces data.train_files"),
        (["data.source.kwargs.level=1"], "data.source has kwargs, but no path"),
        ([*OWN_SOURCE, "data.source.path=nowhere.py"], "data.source.path: no such file"),
        ([*OWN_SOURCE, "data.source.name=Sums"], "has no .* 'Sums'; it has: Source, Locking"),
        ([*OWN_SOURCE, "data.source.kwargs.level=1"], "unexpected keyword argument 'level'"),
        ([*OWN_SOURCE, "data.source.name=a_list"], "must give a spmd_rl.TaskSource, not a list"),
        ([*OWN_SOURCE, "data.source.name=broken"], "broken in .* raised KeyError: 'level'"),
        ([*OWN_SOURCE, "data.source.name=Locking"], r"state_dict\(\) must give what a checkpoint can pickle"),
    ],
)
def test_bad_settings_name_the_cause(load, settings, message):
    with pytest.raises(UsageError, match=message):
        load(*settings)


def test_a_source_that_would_not_resume_gets_a_warning(load, capsys):
    for name in ("Source", "Forgetful"):
        load(*OWN_SOURCE, f"data.source.name={name}")
        assert ("a resume forgets" in capsys.readouterr().err) == (name == "Forgetful")


def test_the_curriculum_draws_in_proportion_to_the_variance_of_passing(load):
    tasks = load(CURRICULUM, "data.curriculum.min_weight=0.1")
    assert drawn(tasks, 10) == drawn(load(), 10)
    scores = [[1, 1, 1, 1], [0, 0.5, 0, 0], [1, 0, 2, 0], [1, 0, 0, 0], [1, 0, None, None], [None] * 4]
    tasks.update([TaskResult(row, row, "default", each) for row, each in enumerate(scores)])
    weights = np.array([0.1, 0.1, 1, 0.75, 1, 1, 1, 1, 1, 1])
    expected = 4000 * weights / weights.sum()
    assert np.all(abs(np.bincount(drawn(tasks, 4000)) - expected) < 3 * np.sqrt(expected))
    assert tasks.metrics() == {"curriculum/seen": 0.5, "curriculum/solved": 0.1, "curriculum/unsolved": 0.1}
    tasks.update([TaskResult(9, 1, "default", [1, 1, 0, 0])])
    assert tasks.weight(1) == 4 * 0.25 * 0.75  # it came back


def test_the_curriculum_keeps_the_shares_and_forgets_other_rows(load, digits, capsys):
    tasks = load(CURRICULUM, "data.train_weights=[1,0,1]")
    tasks.update([TaskResult(row, row, "default", [1, 1]) for row in range(3)])
    assert Counter(row < 3 for row in drawn(tasks, 40)) == {True: 20, False: 20}
    other = load(CURRICULUM, f"data.train_files={digits}")
    other.load_state_dict(tasks.state_dict())
    assert other.weight(0) == 1 and "starts anew" in capsys.readouterr().err


def test_each_source_has_its_own_rewards(model, tmp_path, here):
    """Only the rows that the grader sees need a ground truth, or a source that it can judge."""
    rows = [{"question": "1", "data_source": "taco"}, {"question": "2", "answer": "2", "data_source": "lab.org/sums"}]
    rows = [row | {"responses": ["2", "three"]} for row in (*rows, {"question": "3", "data_source": "other"})]
    (tmp_path / "own.py").write_text("def length(solution_str, **_): return len(solution_str)\ndef one(**_): return 1")
    own = {"path": str(tmp_path / "own.py")}
    reward = {"custom_reward_function": own | {"name": "one"}, "functions": {"length": own | {"name": "length"}}}
    reward |= {"weights": {"length": 0}, "sources": {"lab.org/sums": {"grader": 2, "length": 0.1}}, "num_workers": 1}
    figures = spmd_rl.evaluate({"reward": reward}, "reward.sources.taco.length=1", data=rows)
    scores = {name.partition("/")[2]: value for name, value in figures.items() if name.startswith("test_score")}
    assert scores == pytest.approx({"taco": 3, "lab.org/sums": 1.3, "other": 1})
    assert figures["pass@1/lab.org/sums"] == 0.5 and "reward_extra/custom/taco" not in figures
    line = small_run(model, write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "run")
    with pytest.raises(UsageError, match="no row has the data_source tacos; they have taco, "):
        here("check", *line, "reward.sources.tacos.custom=1")
    with pytest.raises(UsageError, match=r"reward.sources.taco.style: there is no such reward"):
        here("check", *line, "reward.sources.taco.style=1")


def _train(ranks, lines):
    for line in lines:
        job_on(ranks, "train", line)


def test_two_ranks_and_a_resume_on_one_draw_what_an_unbroken_run_does(model, files, tmp_path, here):
    kinds = {
        "mix": ["data.train_weights=[2,1,1]", CURRICULUM, "data.curriculum.pass_score=0.5"],
        "own": [*OWN_SOURCE, "data.source.kwargs.name=sums"],
    }

    def line(kind, name, steps):
        own = [f"trainer.total_training_steps={steps}", f"trainer.rollout_data_dir={tmp_path}/{kind}-{name}-samples"]
        own += ["rollout.n=2", "data.max_response_length=3", "reward.num_workers=1", "data.train_batch_size=8"]
        return [*small_run(model, files, tmp_path / f"{kind}-{name}"), *own, *kinds[kind]]

    def samples(kind, name):
        return [read_jsonl(tmp_path / f"{kind}-{name}-samples/{step}.jsonl") for step in (1, 2, 3, 4)]

    def draws(kind, name):
        return [(row["uid"], row["row"], row["input"], row["score"]) for step in samples(kind, name) for row in step]

    on_ranks(2, _train, [line(kind, "broken", 2) for kind in kinds])
    for kind in kinds:
        assert "goes on after step 2" in here("train", *line(kind, "broken", 4)).err
        here("train", *line(kind, "whole", 4))
        assert draws(kind, "broken") == draws(kind, "whole") and len(draws(kind, "whole")) == 64
    assert len({row for _, row, _, _ in draws("own", "whole")}) == 4  # each step's results reached it
    assert read_jsonl(tmp_path / "own-broken/metrics.jsonl")[0]["train/sums/share"] == 1
    with pytest.raises(UsageError, match=r"data.train_weights: was \[2.0, 1.0, 1.0\]"):
        here("train", *line("mix", "whole", 5), "data.train_weights=[1,1,1]")

    sources = {"default": range(8), "default/a": range(3), "default/b/x": range(3, 8), "lab/c": range(8, 10)}
    for metrics, step in zip(read_jsonl(tmp_path / "mix-broken/metrics.jsonl"), samples("mix", "broken"), strict=True):
        assert 0 < metrics["curriculum/seen"] <= 1 and metrics["train/default/a/share"] == 0.5
        for source, rows in sources.items():
            own = [sample for sample in step if sample["row"] in rows]
            expected = {
                "reward/mean": fmean(sample["score"] for sample in own),
                "response_length/mean": fmean(len(sample["response_ids"]) for sample in own),
                "uniform_groups": fmean(a["score"] == b["score"] for a, b in zip(own[::2], own[1::2], strict=True)),
                "share": len(own) / len(step),
            }
            assert {name: metrics[f"train/{source}/{name}"] for name in expected} == pytest.approx(expected)
