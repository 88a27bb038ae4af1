"""The report in Chromium, at a laptop's and a phone's width."""

import base64
import shutil
from pathlib import Path

import pytest

from spmd_rl.jobs.launch import launch
from spmd_rl.run.report.page import write_report
from tests.support.jobs import read_jsonl, small_run, write_jsonl
from tests.support.report import runs_in
from tests.support.vision import encoded, make_seeing_model, picture

pytestmark = pytest.mark.browser
MARKUP = "</script><script>document.title='run'</script><img src=x onerror=\"document.title='run'\"><!-- $script & (a"
SCREENS = {
    "laptop": {"viewport": {"width": 1366, "height": 768}},
    "phone": {"viewport": {"width": 375, "height": 700}, "is_mobile": True, "has_touch": True},
}


def thumbnail():
    return "data:image/jpeg;base64," + base64.b64encode(encoded(picture(0, (40, 30)), "JPEG")).decode()


def made_up_run(folder, steps=20, seed=0):
    """Reward alternates between 0 and 1. Task 0 of `sums` is learnt at step 11, when task 1 of `code` is lost."""
    (folder / "samples").mkdir(parents=True, exist_ok=True)
    (folder / "config.yaml").write_text(f"trainer: {{seed: {seed}, nnodes: 1}}")
    times = {"timing_s/step": 10, "timing_s/gen": 6, "timing_s/update_actor": 3, "timing_s/testing": 10}
    metrics, rates = [], []
    for step in range(1, steps + 1):
        sources = {"train/sums/reward/mean": 0.25, "train/a/code/reward/mean": 0.75, "val-core/sums/reward/mean@1": 0.5}
        sources |= {"train/sums/share": 0.4, "curriculum/seen": 1, "curriculum/solved": 0.5, "actor/ppo_kl": 0}
        metrics.append({"step": step, "critic/score/mean": step % 2, "actor/lr": None, MARKUP: 1} | sources | times)
        passed = 2 * (step > 10)
        rates.append({"step": step, "tasks": {"sums": [[0, passed, 2, 0.5]], "a/code": [[1, 2 - passed, 2, 0.5]]}})
        sums = {"uid": 0, "row": 0, "data_source": "sums", "input": "<image>" * 64 + "Add", "finish_reason": "stop"}
        code = {"uid": 1, "row": 1, "data_source": "a/code", "input": "Sort", "finish_reason": "length", "gts": MARKUP}
        turns = [("user", [{"type": "text", "text": "Sort"}]), ("assistant", MARKUP), ("tool", MARKUP)]
        code["messages"] = [{"role": role, "content": text} for role, text in turns]
        samples = [
            sums | {"output": f"wrong {step}", "score": 0, "advantage": -1, "images": [thumbnail(), "x.png"]},
            sums | {"output": f"Right {step}.", "score": 1, "advantage": 1, "kept": ["longest"]},
            code | {"score": 0.5, "reward_details": {MARKUP: {"score": 0.5, "why": f"too slow {MARKUP}"}}},
            code | {"score": None, "reward_failure": "timeout"},
        ]
        if step != 7:
            write_jsonl(folder / f"samples/{step}.jsonl", samples)
    warning = {"step": 4, "title": "Reward is gamed", "evidence": MARKUP, "advice": "Read", "metrics": [MARKUP]}
    for name, rows in {"metrics": metrics, "pass_rates": rates, "warnings": [warning]}.items():
        write_jsonl(folder / f"{name}.jsonl", rows)
    return str(folder)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser, request):
    """Whatever a test does, the page logs no error, loads nothing else, runs no markup and fits its screen."""
    screen = SCREENS[getattr(request, "param", "laptop")]
    page, problems = browser.new_page(**screen), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: ".html" in request.url or problems.append(request.url))
    yield page
    assert problems == [] and page.title() == "spmd_rl report"
    assert page.evaluate("document.documentElement.scrollWidth") <= screen["viewport"]["width"]
    page.close()


def show(page, file):
    page.goto(file.as_uri())
    page.wait_for_selector("#written:not(:empty)", state="attached")


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def plotted(chart, expression):
    """Asks uPlot itself."""
    chart.locator("canvas").wait_for()
    return chart.locator(".plot").evaluate(f"box => charts.get(box).plot.{expression}")


def place(chart, step, value=0.5):
    return {"x": plotted(chart, f"valToPos({step}, 'x')"), "y": plotted(chart, f"valToPos({value}, 'y')")}


@pytest.mark.parametrize("page", SCREENS, indirect=True)
def test_curves(page, tmp_path):
    show(page, write_report([made_up_run(tmp_path / "<b>run")], None))
    assert texts(page, ".warning p") == [MARKUP, "Try: Read"] and texts(page, ".warning figcaption") == [MARKUP]
    assert texts(page, "#sources figcaption") == ["a/code", "sums"]
    assert texts(page, "#sources .legend > span") == ["training0.75", "training0.25", "validation0.5"]
    page.select_option("#source-figure", "share")
    assert texts(page, "#sources .legend > span") == ["training0.4"]
    assert texts(page, "#charts figcaption") == ["Reward", "Validation: sums", "Curriculum", "Seconds"]
    reward = page.locator("#charts figure").first
    area = reward.locator(".u-over")
    area.hover(position=place(reward, 5))
    assert texts(reward, ".at, .legend > span") == ["step 5", "<b>run1"]
    page.fill("#smoothing", "0.5")
    assert plotted(reward, "data[2].slice(0, 3)") == pytest.approx([1, 0.5 / 1.5, 1.25 / 1.75])

    area.drag_to(area, source_position=place(reward, 4.5), target_position=place(reward, 9.5))
    for chart in page.locator("#charts figure").all()[:2]:
        assert (plotted(chart, "scales.x.min"), plotted(chart, "scales.x.max")) == (4, 10)
    area.dblclick()
    assert plotted(reward, "scales.x.max") == 20
    page.fill("#to", "12")
    assert plotted(reward, "scales.x.max") == 12 and page.input_value("#step") == "20"

    press = area.tap if page.viewport_size["width"] < 500 else area.click
    press(position=place(reward, 7))
    page.get_by_text("This page has no samples of step 7; the nearest are of step 6").wait_for()
    assert abs(page.locator("#samples").bounding_box()["y"]) < 100 and "Right 6." in texts(page, ".sample pre")
    assert texts(page, "#timing .legend > span") == [
        *("validation 10 s 50%", "sampling 6 s 30%", "update 3 s 15%", "other 1 s 5%")
    ]
    page.click(".warning .link")
    assert page.input_value("#step") == "4"
    page.fill("#metric", "TIMING gen")
    assert texts(page, "#charts figcaption") == ["timing_s/gen"]


@pytest.mark.parametrize("page", SCREENS, indirect=True)
def test_samples_and_tasks(page, tmp_path):
    show(page, write_report([made_up_run(tmp_path)], None))
    sums, code = page.locator(".group").all()
    assert texts(sums, "pre") == ["[64 x <image>]Add", "Right 20.", "wrong 20"]
    assert texts(sums, ".sample .tag") == ["advantage +1", "advantage -1"]
    first, second = (sample.bounding_box() for sample in sums.locator(".sample").all())
    assert (first["y"] == second["y"]) == (page.viewport_size["width"] > 500)
    assert page.locator("img").evaluate_all("all => all.map(image => image.naturalWidth)") == [40]
    assert texts(code, "pre") == ["Sort", MARKUP, MARKUP, MARKUP, f"why: too slow {MARKUP}", MARKUP, MARKUP]

    page.fill("#search", "right 1.")
    assert texts(page, ".sample pre") == texts(page, "mark") == ["Right 1."]
    for fills, choices, found in [
        ({"#search": "slow </script>"}, {}, "19 samples in 19 groups."),
        ({"#search": "& (a"}, {"#step": "3"}, "2 samples in 1 group."),
        ({"#lowest": "0", "#highest": "0.5"}, {}, "38 samples in 38 groups."),
        ({"#highest": "0"}, {"#source": "a/code"}, "No samples match."),
        ({}, {"#finish": "reward failed"}, "19 samples in 19 groups."),
        ({}, {"#finish": "stop"}, "38 samples in 19 groups."),
    ]:
        page.click("#clear")
        for name, value in fills.items():
            page.fill(name, value)
        for name, value in choices.items():
            page.select_option(name, value)
        assert texts(page, "#found") == [found]
    page.click("#groups > button")
    assert page.locator(".group").count() == 16

    assert texts(page, "#task-table td")[:5] == ["task 1", "a/code", "20", "100%", "0%"]
    page.select_option("#task-order", "Most improved")
    page.locator("#task-table .link").first.click()
    assert plotted(page.locator("#followed figure").first, "data[1]") == [0] * 10 + [1] * 10
    assert texts(page, ".group .link") == ["task 0"] * 8 and texts(page, "#found") == ["38 samples in 19 groups."]


def test_several_runs_of_any_kind(page, tmp_path):
    released = Path(__file__).parent / "released/files/ppo"
    runs = [made_up_run(tmp_path / "a/run"), made_up_run(tmp_path / "b/run", seed=7)]
    show(page, write_report(runs, str(tmp_path / "two.html")))
    assert texts(page, "#settings td") == ["trainer.seed", "0", "7"]
    assert texts(page.locator("#charts figure").first, ".label") == ["a/run", "b/run"]

    (tmp_path / "sft").mkdir()
    write_jsonl(tmp_path / "sft/metrics.jsonl", [{"step": 1, "train/loss": 2, "val/loss": 3}])
    show(page, write_report([str(tmp_path / "sft"), runs[0], str(released)], str(tmp_path / "all.html")))
    assert {"Reward", "Loss: train", "Loss: val", "Entropy"} < set(texts(page, "figcaption"))
    reward, rows = page.locator("#charts figure").first, read_jsonl(released / "metrics.jsonl")
    reward.locator(".u-over").click(position=place(reward, 1, rows[0]["critic/score/mean"]))
    page.locator(".sample").first.wait_for()
    assert texts(page, "#run :checked, #step :checked") == ["ppo", "Step 1"]
    outputs = [row["output"] for row in read_jsonl(released / "samples/1.jsonl")]
    assert sorted(texts(page, ".sample .turn")) == sorted(outputs)


def test_a_run_without_a_step_yet_fills_in_while_it_is_watched(page, tmp_path):
    (tmp_path / "run.json").write_text("{}")
    show(page, write_report([str(tmp_path)], None, refresh=0.2))
    assert texts(page, "#found") == ["No samples."] and page.locator("figure").count() == 0
    write_report([made_up_run(tmp_path, steps=5)], None, refresh=0.2)
    page.get_by_text("Right 5.").wait_for()
    page.fill("#from", "2")
    page.click("nav >> text=Samples")
    top = page.locator("#samples").bounding_box()["y"]
    write_report([made_up_run(tmp_path, steps=9)], None)
    page.locator("#step option[value='9']").wait_for(state="attached")
    assert "Right 5." in texts(page, ".sample pre") and page.locator("#samples").bounding_box()["y"] == top
    reward = page.locator("#charts figure").first
    assert (plotted(reward, "scales.x.min"), plotted(reward, "scales.x.max")) == (2, 9)
    assert "watching" not in page.inner_text("#written") and page.locator("iframe").count() == 0


def test_a_real_runs_images_sources_and_curriculum(page, tmp_path):
    picture(0).save(image := tmp_path / "a.png")
    rows = [{"question": "<image>1", "images": [str(image)], "answer": "1", "data_source": name} for name in "abab"]
    model = make_seeing_model(tmp_path / "model", "qwen2_5_vl")
    own = ["data.curriculum.enable=true", "data.max_prompt_length=64", "reward.num_workers=1"]
    launch("train", [*small_run(model, write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "run"), *own])
    show(page, write_report([str(tmp_path / "run")], None))
    images = page.locator(".group").first.locator("img")
    assert images.evaluate_all("all => all.map(image => image.naturalWidth)") == [24]
    assert "Curriculum" in texts(page, "#charts figcaption")
    for figure in ("reward/mean", "response_length/mean", "uniform_groups", "share"):
        page.select_option("#source-figure", figure)
        assert texts(page, "#sources figcaption") == ["a", "b"]


def test_a_real_agents_branches_pass_rates_and_time(page, model, digits, tmp_path):
    agent = Path(__file__).parent / "support/forking_agent.py"
    own = [f"rollout.custom_episode.path={agent}", "data.max_response_length=32", "reward.num_workers=1"]
    launch("train", [*small_run(model, digits, tmp_path), *own])
    show(page, write_report([str(tmp_path)], None))
    tree = page.locator(".tree").first
    assert texts(tree, ":scope > .branch > summary") == ["branch 1 of 2", "branch 2 of 2"]
    forks = tree.locator(".branch .branch")
    assert [fork.locator("pre").first.text_content()[0] for fork in forks.all()] == ["2", "3"]
    assert tree.locator("[data-role=assistant]").count() == 4
    assert texts(page, "#task-note")[0].startswith("12 tasks") and "Step 3 took" in page.inner_text("#timing")
    assert runs_in(tmp_path / "report.html")[0]["samples"]["3"][0]["advantage"] is not None
