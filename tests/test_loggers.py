"""TensorBoard and Weights & Biases, read back from what they wrote. Nothing leaves this machine."""

import json
import sys
import threading

import pytest

from spmd_rl.run import loggers
from spmd_rl.run.folder import RunFolder
from tests.support.jobs import read_jsonl, run, small_run, steps_logged

REWARD = "critic/score/mean"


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
    return [(row["training/global_step"], row[REWARD]) for row in rows if row]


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
    assert loggers._wandb_id(folder) == loggers._wandb_id(folder) == json.loads(folder.wandb_id.read_text())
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
