"""`spmd_rl report`, as a file. test_report_page.py opens it in a browser."""

import json
import shutil
import signal

import pytest

from spmd_rl.errors import UsageError
from spmd_rl.jobs.launch import launch
from spmd_rl.run.report import content
from spmd_rl.run.report.group import shown_group
from spmd_rl.run.report.page import write_report
from tests.support.jobs import Job, read_jsonl, run, small_run, write_jsonl
from tests.support.report import runs_in

MARKUP = (
    "</script><script>document.title='run'</script><img src=x onerror=\"document.title='run'\"><!-- $script & \ud83d"
)
SAFE_MARKUP = MARKUP[:-2]


@pytest.fixture(scope="module")
def trained(model, digits, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "first"
    own = [f"data.val_files={digits}", "actor.use_kl_loss=true", "reward.num_workers=1"]
    launch("train", [*small_run(model, digits, folder), *own])
    return folder


@pytest.fixture
def live(trained, tmp_path):
    """A run in mid-line, whose model and tool wrote markup."""
    folder = shutil.copytree(trained, tmp_path / "<b>live", ignore=shutil.ignore_patterns("model", "checkpoints"))
    rows = read_jsonl(folder / "metrics.jsonl")[:3]
    rows[1]["actor/entropy"], rows[2][f"val-core/{SAFE_MARKUP}/reward/mean@1"] = None, 0.5
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"step": 3, "cri')
    turns = [("user", "Add"), ("assistant", MARKUP), ("tool", MARKUP), ("assistant", "7")]
    messages = [{"role": role, "content": text} | ({"name": "add"} if role == "tool" else {}) for role, text in turns]
    samples = read_jsonl(folder / "samples/2.jsonl")
    write_jsonl(folder / "samples/2.jsonl", [row | {"messages": messages, "gts": MARKUP} for row in samples])
    (folder / "config.yaml").write_text((trained / "config.yaml").read_text().replace("seed: 0", "seed: 7"))
    return folder


def test_a_live_run_is_reported_as_far_as_it_got_and_its_text_stays_data(trained, live):
    assert run("report", live).stdout.strip() == str(live / "report.html")
    [found], page = runs_in(live / "report.html"), (live / "report.html").read_text()
    rewards = [
        [row["step"], pytest.approx(row["critic/score/mean"], 1e-5)]
        for row in read_jsonl(trained / "metrics.jsonl")[1:3]
    ]
    assert found["metrics"]["critic/score/mean"] == rewards and sorted(found["samples"]) == ["1", "2"]
    assert found["samples"]["2"][0]["turns"][0]["text"] == SAFE_MARKUP + " \\ud83d"
    assert page.count("<script") == 2 and "<img" not in page and "<b>live" not in page


def test_a_failure_leads_with_its_error_and_an_agent_counts_all_its_sequences():
    failure = "reward judge: Traceback (most recent call last):\n  File ...\nValueError: away\n"
    sequences = [{"mask": [0, 1, 1]}, {"mask": [0, 0, 0, 1]}]
    row = {"reward_details": {"judge": {"failure": failure}}, "response_ids": [5, 6], "sequences": sequences}
    [sample] = shown_group([row])
    assert sample["rewards"][0]["text"] == f"error: ValueError: away\nfailure: {failure}" and sample["tokens"] == 3


def test_a_long_run_keeps_its_ends_and_spreads_the_rest(live, monkeypatch):
    write_jsonl(live / "metrics.jsonl", [{"step": step} for step in range(1, 34)])
    for step in range(1, 34):
        write_jsonl(live / f"samples/{step}.jsonl", [{"output": "a" * 50_000}])
    monkeypatch.setattr(content, "_SAMPLE_BYTES", 90_000)
    samples = content.read_run(str(live))["samples"]
    assert sorted(map(int, samples)) == [1, 9, 17, 25, 33]
    assert "[30,000 characters left out]" in samples["1"][0]["turns"][0]["text"]
    write_jsonl(live / "warnings.jsonl", [{"step": 6}])
    assert {"1", "6", "33"} < set(content.read_run(str(live))["samples"])
    assert sorted(runs_in(write_report([str(live)], None, "11-12"))[0]["samples"]) == ["11", "12"]


def test_many_pass_rates_are_pooled_and_held_to_the_tasks_with_samples(live, monkeypatch):
    write_jsonl(live / "samples/1.jsonl", [{"row": "a", "data_source": "sums"}])
    draws = [[1, 4, 0.25], [1, 2, 1], [0, 0, None], [4, 4, 1], [3, 4, 0.5]]
    lines = [{"step": n, "tasks": {"sums": [["a", *draw], ["b", *draw]]}} for n, draw in enumerate(draws, 1)]
    write_jsonl(live / "pass_rates.jsonl", lines)
    rates = [(1, 0.25, 0.25), (2, 0.5, 1), (4, 1, 1), (5, 0.75, 0.5)]
    assert [task["rates"] for task in content.read_run(str(live))["tasks"]] == [rates, rates]
    monkeypatch.setattr(content, "_PASS_RATE_BYTES", 10)
    monkeypatch.setattr(content, "_PASS_RATE_POINTS", 2)
    [task] = content.read_run(str(live))["tasks"]
    assert task == {"data_source": "sums", "row": "a", "draws": 5, "rates": [(2, 0.333, 0.5), (5, 0.875, 0.75)]}


def test_watching_follows_a_run_outlasts_its_move_and_ends_on_ctrl_c(live, tmp_path):
    file = tmp_path / "watched.html"
    job = Job("report", live, "--watch", "-o", file)
    job.wait_until(lambda: "watching" in job.stderr)
    assert runs_in(file)[0]["steps"] == 2 and 'data-refresh="3.0"' in file.read_text()
    moved = live.rename(tmp_path / "moved")
    job.wait_until(lambda: "the report stays as it was" in job.stderr)
    write_jsonl(moved / "metrics.jsonl", [{"step": 3}])
    moved.rename(live)
    job.wait_until(lambda: runs_in(file)[0]["steps"] == 3).process.send_signal(signal.SIGINT)
    assert job.wait().stdout.strip() == str(file) and 'data-refresh="0"' in file.read_text()


def test_damaged_lines_and_files_cost_only_themselves(live):
    (live / "metrics.jsonl").write_text('12\n{"a": 1}\n{"step": 1, "x": NaN, "y": 2}\n')
    (live / "samples/1.jsonl").write_text('{"score": NaN, "response_ids": null, "output": "a"}\n{"sco')
    (live / "config.yaml").write_text("a: [")
    [found] = runs_in(write_report([str(live)], None))
    assert found["metrics"] == {"x": [[1, None]], "y": [[1, 2]]} and len(found["samples"]["1"]) == 1
    assert "line 1" in found["settings"]["config.yaml"]


def test_bad_arguments(trained):
    assert f"Runs inside it: {trained}" in run("report", trained.parent, code=2).stderr
    with pytest.raises(UsageError, match=r"must name a \.html file"):
        write_report([str(trained)], str(trained / "metrics.jsonl"))
    for steps in ("9-3", "last"):
        with pytest.raises(UsageError, match="--samples takes a step or a range"):
            write_report([str(trained)], None, steps)
