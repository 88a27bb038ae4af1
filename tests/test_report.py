"""`spmd_rl report`, as a file and in a real browser."""

import json
import re
import shutil

import pytest

from spmd_rl.errors import UsageError
from spmd_rl.jobs.launch import launch
from spmd_rl.run.report import content
from spmd_rl.run.report.page import write_report
from tests.support.jobs import read_jsonl, run, small_run, write_jsonl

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


def runs_in(file):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', file.read_text())[1])


def test_a_live_run_is_reported_as_far_as_it_got_and_its_text_stays_data(trained, live):
    assert run("report", live).stdout.strip() == str(live / "report.html")
    [found], page = runs_in(live / "report.html"), (live / "report.html").read_text()
    rewards = [[row["step"], row["critic/score/mean"]] for row in read_jsonl(trained / "metrics.jsonl")[1:3]]
    assert found["metrics"]["critic/score/mean"] == rewards and sorted(found["samples"]) == ["1", "2"]
    assert found["samples"]["2"][0]["turns"][1]["text"] == MARKUP
    assert page.count("<script") == 2 and "<img" not in page and "<b>live" not in page


def test_a_long_run_keeps_its_ends_and_spreads_the_rest(live, monkeypatch):
    write_jsonl(live / "metrics.jsonl", [{"step": step} for step in range(1, 34)])
    for step in range(1, 34):
        write_jsonl(live / f"samples/{step}.jsonl", [{"output": "a" * 50_000}])
    monkeypatch.setattr(content, "_SAMPLE_BYTES", 90_000)
    samples = content.read_run(str(live))["samples"]
    assert sorted(map(int, samples)) == [1, 9, 17, 25, 33]
    assert "[30,000 characters left out]" in samples["1"][0]["turns"][1]["text"]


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


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page, problems = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda request: request.url.endswith(".html") or problems.append(request.url))
        yield page
        assert problems == []


@pytest.mark.browser
def test_in_a_browser(page, trained, live, tmp_path):
    page.goto(write_report([str(trained), str(live)], str(tmp_path / "both.html")).as_uri())
    titles = " | ".join(page.locator("#charts figcaption").all_text_contents())
    wanted = ("Reward", "Validation: default", "Response length", "Entropy", "KL: kl_loss", "Log-prob gap", SAFE_MARKUP)
    assert all(title in titles for title in (*wanted, "Rank balance", "Seconds per phase: <b>live"))
    reward, rows = page.locator("#charts figure").first, read_jsonl(trained / "metrics.jsonl")
    assert reward.locator("path").count() == 2 and reward.locator("circle").count() == 3 + 2
    assert f"first: {rows[3]['critic/score/mean']:.4g}" in reward.inner_text()
    reward.locator("circle").first.hover(force=True)
    assert f"first: {rows[1]['critic/score/mean']:.4g}" in reward.inner_text()
    assert page.locator("#settings td").all_text_contents() == ["trainer.seed", "0", "7"]

    page.select_option("#step", "2")
    page.select_option("#group", index=1)
    outputs = [row["output"] for row in read_jsonl(trained / "samples/2.jsonl")[4:]]
    assert page.locator(".sample pre").all_text_contents() == outputs
    page.select_option("#run", label="<b>live")
    tools = page.locator(".turn[data-role=tool]")
    assert tools.count() == 4 and tools.first.inner_text().startswith(f"tool: add\n{SAFE_MARKUP}")
    assert page.title() == "spmd_rl report" and page.locator("img").count() == 0


@pytest.mark.browser
def test_a_run_without_a_step_yet(page, trained, tmp_path):
    shutil.copy(trained / "run.json", tmp_path)
    page.goto(write_report([str(tmp_path)], None).as_uri())
    assert "No samples" in page.inner_text("body") and page.locator("figure").count() == 0


@pytest.mark.browser
def test_sft_beside_rl(page, trained, tmp_path):
    write_jsonl(tmp_path / "metrics.jsonl", [{"step": 1, "train/loss": 2, "val/loss": 3}])
    page.goto(write_report([str(trained), str(tmp_path)], str(tmp_path / "both.html")).as_uri())
    assert {"Reward", "Loss: train", "Loss: val"} < set(page.locator("figcaption").all_text_contents())
