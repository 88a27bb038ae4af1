"""Resuming, refusing to resume, and exporting."""

import json
import shutil
import signal

import pytest
import torch

from spmd_rl.errors import Stopped, UsageError
from spmd_rl.run.checkpoint import Checkpoint
from spmd_rl.run.export_checkpoint import export
from spmd_rl.storage import lock_folder
from tests.support.jobs import (
    Job,
    digit_rows,
    largest_difference,
    read_jsonl,
    read_samples,
    run,
    small_run,
    steps_logged,
    stopping_at,
    weights,
    write_jsonl,
)
from tests.support.models import make_model, plain_model

SCHEDULE = ["trainer.total_epochs=3", "actor.optim.lr_warmup_steps=2", "actor.optim.lr_scheduler_type=cosine"]
ALL_STEPS = list(range(1, 10))


def history(folder):
    """What each step saw and did."""
    figures = [(row["actor/lr"], row["critic/score/mean"]) for row in read_jsonl(folder / "metrics.jsonl")]
    return figures, [read_samples(folder / f"samples/{step}.jsonl") for step in steps_logged(folder)]


def optimizer_state(folder):
    checkpoint, shapes = Checkpoint.open(folder / "checkpoints/step_9"), weights(folder / "model")
    moments = {kind: {name: torch.empty_like(t) for name, t in shapes.items()} for kind in ("exp_avg", "exp_avg_sq")}
    checkpoint.load_into({"optimizer": moments}, group=None)
    return moments, checkpoint.state["actor"]["updates"], checkpoint.state["draws"]


@pytest.fixture(scope="module")
def command(model, digits):
    return lambda folder, *more: ["train", *small_run(model, digits, folder), *SCHEDULE, *more]


@pytest.fixture(scope="module")
def unbroken(command, tmp_path_factory):
    """Nine steps on two ranks, with every checkpoint kept."""
    folder = tmp_path_factory.mktemp("unbroken")
    run(*command(folder, "trainer.save_freq=1", "trainer.max_actor_ckpt_to_keep=9"), ranks=2)
    return folder


@pytest.fixture
def halfway(unbroken, tmp_path):
    """That run as a kill would leave it, while step 5's checkpoint was being written."""
    folder = shutil.copytree(unbroken, tmp_path / "run", ignore=shutil.ignore_patterns("model", "step_[6-9]"))
    (folder / "checkpoints/step_5").rename(folder / "checkpoints/.step_5.tmp")
    (folder / "metrics.jsonl").write_bytes((folder / "metrics.jsonl").read_bytes()[:-40])
    return folder


def assert_ends_as(unbroken, folder, tolerance):
    assert steps_logged(folder) == ALL_STEPS and history(folder)[1] == history(unbroken)[1]
    assert torch.allclose(torch.tensor(history(folder)[0]), torch.tensor(history(unbroken)[0]), rtol=1e-6, atol=0)
    assert largest_difference(folder / "model", unbroken / "model") <= tolerance
    torch.testing.assert_close(optimizer_state(folder), optimizer_state(unbroken), atol=tolerance, rtol=0)
    assert not list(folder.rglob(".*.tmp"))


def test_a_stop_after_every_step_changes_no_bit(command, here, tmp_path):
    here(*command(tmp_path / "whole"))
    for step in ALL_STEPS[:-1]:
        with pytest.raises(Stopped):
            here(*command(tmp_path / "broken"), episode=stopping_at(4 * step + 1))
        assert steps_logged(tmp_path / "broken")[-1] == step
    here(*command(tmp_path / "broken"))
    assert_ends_as(tmp_path / "whole", tmp_path / "broken", tolerance=0)
    assert sorted(path.name for path in (tmp_path / "broken/checkpoints").iterdir()) == ["step_8", "step_9"]


@pytest.mark.parametrize(("count", "offloads"), [(0, False), (3, True)])
def test_resumes_on_other_ranks(command, unbroken, halfway, count, offloads):
    job = run(*command(halfway, f"actor.fsdp_config.optimizer_offload={offloads}"), ranks=count)
    assert "goes on after step 4" in job.stderr
    assert_ends_as(unbroken, halfway, tolerance=2e-5)


def test_a_rank_dies_while_saving_and_torchrun_recovers(command, unbroken, tmp_path):
    settings = ["trainer.save_freq=3", "trainer.max_actor_ckpt_to_keep=1"]
    fault = ("at", "shard", 2, "SIGKILL", 1)
    said = run(*command(tmp_path, *settings), ranks=2, fault=fault, torchrun=["--max-restarts=1"]).stderr
    assert "FAULT" in said and "goes on after step 3" in said
    assert_ends_as(unbroken, tmp_path, tolerance=0)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step_9"]


def test_each_kind_of_warning_saves_and_the_run_ends_the_same(command, unbroken, tmp_path):
    def interrupted(action, fault, code):
        done = len(steps_logged(tmp_path))
        job = Job(*command(tmp_path), ranks=2, fault=fault)
        if action:
            action(job.wait_until(lambda: len(steps_logged(tmp_path)) > done))
        job.wait(code, seconds=120).assert_nothing_survives()
        last = steps_logged(tmp_path)[-1]
        assert job.stderr.count(f"stopped after step {last}, which is saved") == 1
        return last

    assert interrupted(None, ("at", "backward", 1, "SIGUSR1", 1), 0) == 1  # the update is finished
    slow = ("slow", "rollout", 2)
    assert interrupted(lambda job: (tmp_path / "STOP").touch(), slow, 0) == 2  # the rollout is abandoned
    assert interrupted(lambda job: job.process.send_signal(signal.SIGTERM), slow, None) == 3
    assert interrupted(lambda job: job.process.send_signal(signal.SIGINT), slow, None) == 4
    run(*command(tmp_path), ranks=2)
    assert_ends_as(unbroken, tmp_path, tolerance=0)


@pytest.mark.parametrize("damage", ["truncated", "missing"])
def test_a_damaged_shard_falls_back(command, unbroken, halfway, here, damage):
    shard = halfway / "checkpoints/step_4/__1_0.distcp"
    shard.unlink() if damage == "missing" else shard.write_bytes(shard.read_bytes()[:-1])
    said = here(*command(halfway)).err
    assert "step_4 is damaged (__1_0.distcp" in said and "goes on after step 3" in said
    assert_ends_as(unbroken, halfway, tolerance=2e-5)


def test_a_full_disk_leaves_the_last_checkpoint_whole(command, unbroken, halfway, here):
    job = run(*command(halfway, "trainer.save_freq=1"), ranks=2, fault=("at", "shard", 2, "full", 1), code=1)
    assert job.stderr.count("the disk is full") == 1 and "step_5 is whole" in job.stderr
    assert "goes on after step 5" in here(*command(halfway)).err
    assert_ends_as(unbroken, halfway, tolerance=2e-5)


def test_changes_are_refused_with_the_way_on(command, halfway, here, tmp_path):
    changes = {
        "actor.optim.lr=0.5": "actor.optim.lr: was 0.001, now 0.5",
        "trainer.total_epochs=4": "learning-rate schedule: was 9, now 12",
        f"model.path={make_model(tmp_path / 'other', seed=1)}": "content of model.path",
        f"data.train_files={write_jsonl(tmp_path / 'rows.jsonl', digit_rows(12)[::-1])}": "content of data.train_files",
    }
    before = (halfway / "metrics.jsonl").read_bytes()
    for setting, difference in changes.items():
        with pytest.raises(UsageError, match=rf"(?s){difference}.*trainer.resume_mode=force"):
            here(*command(halfway, setting))
    assert (halfway / "metrics.jsonl").read_bytes() == before
    here(*command(halfway, "actor.optim.lr=0.002", "trainer.resume_mode=force"))
    assert history(halfway)[0][4][0] > 1e-3 and steps_logged(halfway) == ALL_STEPS


def test_moved_files_and_other_speed_settings_are_no_change(command, model, digits, halfway, here, tmp_path):
    copies = shutil.copytree(model, tmp_path / "copy"), shutil.copy(digits, tmp_path)
    settings = [f"model.path={copies[0]}", f"data.train_files={copies[1]}", "actor.ppo_max_token_len_per_gpu=30"]
    assert "goes on after step 4" in here(*command(halfway, *settings)).err


def test_a_finished_run_says_so_and_can_be_extended_or_set_aside(model, digits, here, tmp_path):
    command = ["train", *small_run(model, digits, tmp_path)]
    here(*command)
    assert "has finished already" in here(*command).err
    assert "goes on after step 3" in here(*command, "trainer.total_epochs=2").err
    here(*command, "trainer.resume_mode=disable", "trainer.total_training_steps=1")
    assert (steps_logged(tmp_path), steps_logged(tmp_path / "set_aside_1")) == ([1], [1, 2, 3, 4, 5, 6])


def test_a_new_run_can_start_from_a_named_checkpoint(command, unbroken, here, tmp_path):
    branch = command(tmp_path, f"trainer.resume_from_path={unbroken}/checkpoints/step_2")
    with pytest.raises(Stopped):
        here(*branch, episode=stopping_at(20))
    assert "goes on after step 5" in here(*branch).err  # a requeued job does not go back to the named one
    assert steps_logged(tmp_path) == ALL_STEPS[2:]
    assert largest_difference(tmp_path / "model", unbroken / "model") < 2e-5


def test_a_live_jobs_folder_and_a_newer_format_are_refused(command, halfway, here):
    with lock_folder(halfway, ""), pytest.raises(UsageError, match=r"in use by a live job \(process \d+"):
        here(*command(halfway))
    manifest = halfway / "checkpoints/step_4/checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(UsageError, match="needs a newer spmd_rl"):
        here(*command(halfway))


def test_export_gives_the_runs_own_model(unbroken, tmp_path, monkeypatch):
    run("export", unbroken / "checkpoints/step_9", tmp_path / "whole")
    assert largest_difference(tmp_path / "whole", unbroken / "model") == 0
    monkeypatch.setattr("spmd_rl.run.export.SHARD_BYTES", 8000)
    export(str(unbroken), str(tmp_path / "shards"), "bfloat16", False)
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 3
    expected = {name: tensor.bfloat16().float() for name, tensor in weights(unbroken / "model").items()}
    torch.testing.assert_close(plain_model(tmp_path / "shards").state_dict(), expected, atol=0, rtol=0)
    with pytest.raises(UsageError, match="exists already"):
        export(str(unbroken), str(tmp_path / "whole"), "auto", False)


def test_export_names_experts_as_on_disk(digits, here, tmp_path):
    model = make_model(tmp_path / "start", "qwen3-moe", tie_word_embeddings=True)
    here("train", *small_run(model, digits, tmp_path / "run"), "trainer.total_training_steps=1")
    export(str(tmp_path / "run"), str(tmp_path / "out"), "auto", False)
    assert (
        largest_difference(tmp_path / "out", tmp_path / "run/model") == 0 < largest_difference(tmp_path / "out", model)
    )


def test_a_users_own_files_in_the_run_folder_are_never_replaced(command, model, here, tmp_path):
    shutil.copytree(model, tmp_path / "model")
    for settings, message in (
        ([], "was not written by a run"),
        ([f"model.path={tmp_path}/model"], "lies where this run"),
    ):
        with pytest.raises(UsageError, match=message):
            here(*command(tmp_path, *settings, "trainer.resume_mode=disable"))
    (tmp_path / "model").rename(tmp_path / "base")
    (tmp_path / "config.yaml").write_text("# mine")
    here(*command(tmp_path, f"model.path={tmp_path}/base"))
    assert (tmp_path / "set_aside_1/config.yaml").read_text() == "# mine"


def test_a_stop_file_from_before_the_start_counts(command, halfway):
    (halfway / "STOP").touch()
    assert "stopped after step" in run(*command(halfway), fault=("slow", "rollout", 1)).stderr
    assert not (halfway / "STOP").exists()


def test_a_named_checkpoint_must_fit_and_leave_something_to_do(command, unbroken, here, tmp_path):
    with pytest.raises(UsageError, match="is of step 9, and the run ends at step 9"):
        here(*command(tmp_path, f"trainer.resume_from_path={unbroken}"))
    other = [f"model.path={make_model(tmp_path / 'shallow', num_hidden_layers=1)}"]
    with pytest.raises(UsageError, match=r"another architecture.*layers\.1\."):
        here(*command(tmp_path, f"trainer.resume_from_path={unbroken}/checkpoints/step_2", *other))


def test_going_back_sets_the_later_steps_aside(model, digits, here, tmp_path):
    keep = ["trainer.save_freq=1", "trainer.max_actor_ckpt_to_keep=9", "trainer.snapshot_freq=1"]
    command = ["train", *small_run(model, digits, tmp_path), *keep]
    here(*command)
    here(*command, f"trainer.resume_from_path={tmp_path}/checkpoints/step_1", "trainer.total_training_steps=2")
    assert (steps_logged(tmp_path), steps_logged(tmp_path / "set_aside_1")) == ([1, 2], [1, 2, 3])
    assert not (tmp_path / "snapshots/step_3").exists() and (tmp_path / "set_aside_1/snapshots/step_2").exists()
    (tmp_path / "checkpoints/step_2/.metadata").unlink()
    assert Checkpoint.named_by_user(str(tmp_path), "CHECKPOINT").step == 1


def test_an_attempt_that_left_no_checkpoint_is_set_aside_and_not_erased(model, digits, here, tmp_path):
    arguments = [*small_run(model, digits, tmp_path), "trainer.save_freq=-1", "trainer.snapshot_freq=2"]
    here("train", *arguments)
    with pytest.raises(UsageError, match=r"has saved no checkpoint.*final model is in"):
        export(str(tmp_path), str(tmp_path / "out"), "auto", False)
    shutil.rmtree(tmp_path / "model")  # as if it had been killed just before the end
    assert "ended before its first checkpoint" in here("train", *arguments, "trainer.total_training_steps=1").err
    assert steps_logged(tmp_path) == [1] and not (tmp_path / "snapshots").exists()
    assert steps_logged(tmp_path / "set_aside_1") == [1, 2, 3] and (tmp_path / "set_aside_1/snapshots/step_2").exists()
