"""TensorBoard, Weights & Biases and MLflow, read back from what they wrote. Nothing leaves this machine."""

import json
import re
import sys
import threading
from xml.etree import ElementTree

import pytest

from spmd_rl.run import loggers
from spmd_rl.run.folder import RunFolder
from tests.support.jobs import read_jsonl, run, small_run, steps_logged, write_jsonl

REWARD = "critic/score/mean"
MARKUP = "</td></table><script>a</script> ![b](c.png) [d](e) **f** `g` | &amp; \\(h\\)\n\n# i\n- j"


def in_tensorboard(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [(event.step, event.value) for event in EventAccumulator(str(folder)).Reload().Scalars(REWARD)]


def in_wandb(file):
    """W&B's log is blocks of records, each behind a 7-byte header, and a record may span blocks."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, parts, rows = file.read_bytes(), 7, b"", []
    while place < len(data):
        size, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
        parts, place = parts + data[place + 7 : place + 7 + size], place + 7 + size
        place += (-place % 32768) * (-place % 32768 < 7)
        if kind in (1, 4):
            items, parts = Record.FromString(parts).history.item, b""
            rows.append({item.key or item.nested_key[0]: json.loads(item.value_json) for item in items})
    return [(row["training/global_step"], row[REWARD]) for row in rows if REWARD in row]


def test_a_resumed_run_is_one_run_in_both(model, digits, tmp_path):
    folder = tmp_path / "run"
    command = ["train", *small_run(model, digits, folder), "trainer.logger=[tensorboard,wandb]", "trainer.save_freq=2"]
    at_home = {"env": {"HOME": str(tmp_path)}, "is_cold": False}
    run(*command, "trainer.total_training_steps=3", **at_home).assert_nothing_survives()
    back = f"trainer.resume_from_path={folder}/checkpoints/step_2"  # as after a kill, step 3 is taken again
    assert "step 3/4" not in run(*command, "trainer.total_training_steps=4", back, **at_home, ranks=2).stderr
    expected = [(row["step"], pytest.approx(row[REWARD])) for row in read_jsonl(folder / "metrics.jsonl")]
    assert len(expected) == 4 and in_tensorboard(folder / "tensorboard") == expected
    first, second = sorted(folder.glob("wandb/offline-run-*/*.wandb"))
    assert first.name == second.name and (in_wandb(first), in_wandb(second)) == (expected[:3], expected[2:])
    tables = [json.loads(file.read_text()) for file in folder.glob("wandb/offline-run-*/files/media/table/*.json")]
    outputs = {
        table["data"][0][0]: [row[table["columns"].index("output")] for row in table["data"]] for table in tables
    }
    assert outputs == {n: [row["output"] for row in read_jsonl(folder / f"samples/{n}.jsonl")] for n in (1, 3, 4)}


@pytest.fixture
def log(tmp_path, monkeypatch, capfd):
    """Logs some steps as one job would. Their model and reward wrote markup."""
    monkeypatch.setattr(loggers, "_CLOSING_SECONDS", 600)
    folder = RunFolder(tmp_path)
    folder.samples.mkdir()

    def log(name, steps, metrics, seed=0):
        config = {"trainer": {"project_name": "sums", "experiment_name": "first", "seed": seed}}
        job = loggers.Loggers([name], config, folder, steps[0])
        for step in steps:
            scored = {"uid": 0, "output": MARKUP, "score": 0.5, "reward_details": {"judge": {"why": "<b>"}}}
            failed = {"uid": 0, "output": "\ud83d" + "a" * 5000 + "end", "score": None, "gts": [1]}
            write_jsonl(folder.samples / f"{step}.jsonl", [scored, failed])
            job.log(step, {REWARD: step / 100} | metrics)
        job.close()
        assert not re.search("failed|Downloading", capfd.readouterr().err)

    return log


def test_tensorboard_renders_a_sample_as_the_text_that_it_is(log, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.plugin_util import markdown_to_safe_html

    log("tensorboard", range(1, 13), {})
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Tensors("samples/text_summary")
    assert [event.step for event in events] == [1, 10, 12]
    page = markdown_to_safe_html(events[0].tensor_proto.string_val[0])
    table = ElementTree.fromstring(page.replace("<br>", "\n"))
    assert {node.tag for node in table.iter()} <= {"table", "tbody", "tr", "th", "td"}
    names, *rows = [[cell.text for cell in row] for row in table.iter("tr")]
    scored, failed = (dict(zip(names, row, strict=True)) for row in rows)
    assert (scored["output"], scored["score"], scored["reward_details"]) == (MARKUP, "0.5", '{"judge": {"why": "<b>"}}')
    assert "characters left out" in failed["output"] and failed["output"].endswith("aend")


def test_a_resumed_run_is_one_run_in_mlflow(log, tmp_path, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.chdir(tmp_path)  # where MLflow puts its tables
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    odd_names = {"val-core/default//data/../<a>.jsonl/reward/mean@4": 1, "actor/grad_norm": float("inf")}
    log("mlflow", [1, 2], odd_names)
    log("mlflow", [3], odd_names, seed=1)
    client = MlflowClient()
    experiment = client.get_experiment_by_name("sums").experiment_id
    [found] = client.search_runs([experiment])
    assert (found.info.run_name, found.info.status, found.data.params["trainer.seed"]) == ("first", "FINISHED", "0")
    history = client.get_metric_history(found.info.run_id, REWARD)
    assert sorted((each.step, each.value) for each in history) == [(1, 0.01), (2, 0.02), (3, 0.03)]
    assert found.data.metrics["val-core/default/data/_a_.jsonl/reward/mean_at_4"] == 1
    table = client.load_table(experiment, "samples/from_step_0.json")
    assert list(table["step"]) == [1, 1, 2, 2, 3, 3] and set(table["output"][::2]) == {MARKUP}


def test_a_step_that_kept_no_samples_leaves_its_table_to_the_next(tmp_path):
    for step in (1, 8, 16, 24, 28, 29):
        write_jsonl(tmp_path / f"{step}.jsonl", [{"output": "a"}])
    entries = loggers._with_tables([(step, {}) for step in range(30)], tmp_path)
    assert [step for step, _, table in entries if table] == [1, 16, 24, 29]


def test_a_run_that_starts_anew_is_a_new_run_in_wandb_and_mlflow(tmp_path):
    folder = RunFolder(tmp_path)
    files = folder.wandb_id, folder.mlflow_id
    before = {loggers._lasting_id(file, "") for file in files}
    folder.set_aside(folder.contents())
    assert before.isdisjoint(loggers._lasting_id(file, "") for file in files)


def test_a_logger_that_fails_or_is_missing_does_not_end_the_run(model, digits, tmp_path, here, monkeypatch):
    (tmp_path / "tensorboard").write_text("a file, where its folder should be")
    monkeypatch.setitem(sys.modules, "wandb", None)
    said = here("train", *small_run(model, digits, tmp_path), "trainer.logger=[console,tensorboard,wandb]").err
    assert "logging to tensorboard failed" in said and "pip install wandb" in said and "step 3/3" in said
    assert steps_logged(tmp_path) == [1, 2, 3]


@pytest.mark.parametrize("damage", ['"ab', "[]"])
def test_a_damaged_id_is_named_and_replaced(tmp_path, capfd, damage):
    folder = RunFolder(tmp_path)
    folder.wandb_id.write_text(damage)
    first, second = (loggers._lasting_id(folder.wandb_id, "W&B") for _ in range(2))
    assert first == second == json.loads(folder.wandb_id.read_text())
    assert capfd.readouterr().err.count("wandb_id.json is damaged") == 1


def test_a_logger_that_hangs_holds_up_nothing_but_a_bounded_close(tmp_path, monkeypatch, capfd):
    release = threading.Event()
    monkeypatch.setitem(loggers._LOGGERS, "wandb", lambda *_: release.wait())
    monkeypatch.setattr(loggers, "_CLOSING_SECONDS", 0.1)
    stuck = loggers.Loggers(["wandb"], {}, RunFolder(tmp_path), 0)
    stuck.log(1, {REWARD: 1})
    stuck.close()
    release.set()
    assert "wandb did not finish" in capfd.readouterr().err
