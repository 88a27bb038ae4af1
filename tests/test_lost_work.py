"""Damage, outages, deleted folders and pauses lose no work, or are named."""

import asyncio
import json
import os
import shutil
import signal
import time
import zlib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import spmd_rl
from spmd_rl.config.schema import ModelConfig
from spmd_rl.errors import RunError, Stopped, UsageError
from spmd_rl.jobs.train import Trainer
from spmd_rl.models.chat import ChatFormat
from spmd_rl.models.source import ModelSource
from spmd_rl.rollout.backends.protocol import Completion, SamplingParams
from spmd_rl.rollout.clock import Clock
from spmd_rl.rollout.episode import Episode
from spmd_rl.rollout.settings import SamplingSettings
from spmd_rl.run import manifest, saver
from spmd_rl.run.checkpoint import Checkpoint
from spmd_rl.run.export_checkpoint import export
from spmd_rl.run.folder import RunFolder
from spmd_rl.run.manifest import DamagedCheckpoint
from spmd_rl.types import Group, Task
from tests.support.jobs import job_on, on_ranks, read_jsonl, small_run, steps_logged, weights, write_jsonl

SANDBOXES = """
import asyncio
free = asyncio.Semaphore(4)

async def episode(episode):
    await asyncio.wait_for(free.acquire(), 20)
    try:
        while episode.draw >= 2 and episode._gate._is_open.is_set() and episode._gate.version == 0:
            await asyncio.sleep(0.01)  # so the second batch is paused while it holds them all
        await episode.generate(max_tokens=1)
    finally:
        free.release()
    return episode.index
"""


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def train_noting_reads(ranks, arguments):
    """Returns the names of the files that this rank read for checksums."""
    read = []
    checksum = manifest.checksum
    manifest.checksum = saver.checksum = lambda path, progress: read.append(path) or checksum(path, progress)
    try:
        job_on(ranks, "train", arguments)
    finally:
        manifest.checksum = saver.checksum = checksum
    return [f"{path.parent.name}/{path.name}" for path in read]


def train_damage_and_resume(ranks, arguments, folder):
    saving = train_noting_reads(ranks, [*arguments, "trainer.total_training_steps=2"])
    ranks.on_first(lambda: flip_a_byte(folder / "checkpoints/step_2/__1_0.distcp"))
    return saving, train_noting_reads(ranks, [*arguments, "trainer.total_training_steps=3"])


@pytest.fixture(scope="module")
def on_two_ranks(model, digits, tmp_path_factory):
    """A run with all samples in its own samples/, which went on after damage to its newest checkpoint."""
    folder = tmp_path_factory.mktemp("two")
    own = ["trainer.save_freq=1", "reward.num_workers=1", f"trainer.rollout_data_dir={folder}/samples"]
    own += [f"data.val_files={digits}", "trainer.val_before_train=false", f"trainer.validation_data_dir={folder}/val"]
    return folder, on_ranks(2, train_damage_and_resume, [*small_run(model, digits, folder), *own], folder)


def test_training_goes_on_while_the_checkpoint_before_gets_its_checksums(model, digits, tmp_path, here, monkeypatch):
    checksum, logged = saver.checksum, []

    def after_step_2(path, progress):
        deadline = time.monotonic() + 60
        while path.parent.name == ".step_1.tmp" and 2 not in steps_logged(tmp_path) and time.monotonic() < deadline:
            time.sleep(0.02)
        logged.append(steps_logged(tmp_path))
        return checksum(path, progress)

    monkeypatch.setattr(saver, "checksum", after_step_2)
    own = ["trainer.save_freq=1", "trainer.max_actor_ckpt_to_keep=3"]
    here("train", *small_run(model, digits, tmp_path), *own, "trainer.total_training_steps=3")
    assert logged[0] == [1, 2]  # a step's line follows its copy to the host
    folders = [Checkpoint.open(tmp_path / f"checkpoints/step_{step}").folder for step in (1, 2, 3)]
    assert len({(folder / "__0_0.distcp").read_bytes() for folder in folders}) == 3


@pytest.mark.gpu
def test_a_checkpoint_holds_the_weights_of_its_step_though_the_gpu_lags_behind(ranks, tmp_path):
    folder = RunFolder(tmp_path)
    folder.record.touch()
    writer = saver.CheckpointSaver(folder, None, ranks)
    live = {"large": torch.zeros(2**24, device=ranks.device), "small": torch.zeros(8, device=ranks.device)}
    for step in (1, 2):
        torch.cuda._sleep(2**31)  # about a second, in which the host runs ahead
        for tensor in live.values():
            tensor.fill_(step)
        writer.stage(live, {"step": step})
        writer.write_staged()
        for tensor in live.values():
            tensor.fill_(-1)
    writer.wait()
    for step in (1, 2):
        Checkpoint.open(folder.checkpoints / f"step_{step}").load_into(live, None)
        assert all((tensor == step).all() for tensor in live.values())


def test_outputs_that_share_a_folder_are_all_whole(on_two_ranks):
    folder, _ = on_two_ranks
    assert [len(read_jsonl(folder / f"samples/{step}.jsonl")) for step in (1, 2, 3)] == [16] * 3
    assert [len(read_jsonl(folder / f"val/{step}.jsonl")) for step in (2, 3)] == [12] * 2


def test_a_changed_byte_leads_to_the_checkpoint_before(on_two_ranks):
    folder, _ = on_two_ranks
    assert steps_logged(folder) == [1, 2, 3]
    with pytest.raises(DamagedCheckpoint, match=r"__1_0\.distcp does not match"):
        Checkpoint.open(folder / "set_aside_1/checkpoints/step_2")


def test_each_shard_is_read_by_its_writer_and_once_on_resume(on_two_ranks):
    _, reads = on_two_ranks
    for rank, (saving, _) in enumerate(reads):
        assert [name for name in saving if "distcp" in name] == [f".step_{n}.tmp/__{rank}_0.distcp" for n in (1, 2)]
    shares = [[name for name in resuming if name.startswith("step_1/__")] for _, resuming in reads]
    assert sorted(shares) == [["step_1/__0_0.distcp"], ["step_1/__1_0.distcp"]]


def test_a_changed_byte_in_any_file_is_named(on_two_ranks, tmp_path):
    folder = shutil.copytree(on_two_ranks[0] / "checkpoints/step_3", tmp_path / "step_3")
    files = [path for path in folder.rglob("*") if path.is_file()]
    listed = json.loads((folder / "checkpoint.json").read_text())["checksums"]
    assert len(listed) == len(files) - 1
    assert listed == {name: zlib.crc32((folder / name).read_bytes()) for name in listed}
    for path in files:
        flip_a_byte(path)
        with pytest.raises(UsageError, match=f"no whole checkpoint: {path.relative_to(folder)} "):
            export(str(folder), str(tmp_path / "out"), "auto", False)
        flip_a_byte(path)


def test_a_checkpoint_without_checksums_that_cannot_be_loaded_is_named(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "released/files/grpo/checkpoints/step_2", tmp_path / "step_2")
    shard = folder / "__1_0.distcp"
    shard.write_bytes(bytes(shard.stat().st_size))
    with pytest.raises(RunError, match=r"cannot load .*step_2"):
        export(str(folder), str(tmp_path / "out"), "auto", False)


@pytest.fixture
def command(model, digits, tmp_path):
    return ["train", *small_run(model, digits, tmp_path / "run"), "trainer.total_training_steps=2"]


def test_failed_validations_end_nothing_and_make_no_best(command, here, tmp_path, monkeypatch):
    """The reward reads the file that the ground truth names. At step 1 one is gone, and at step 2 both."""
    files = [tmp_path / name for name in ("a", "b", "train")]
    for file in files:
        file.write_text("0")
    rows = [{"question": "1", "answer": str(file)} for file in files]
    step = Trainer.step

    def step_and_lose_a_file(trainer, number):
        files[1].write_text("9")
        files[number - 1].unlink()
        (tmp_path / f"val/.{number}.jsonl.parts").touch()  # so the samples cannot be written either
        return step(trainer, number)

    monkeypatch.setattr(Trainer, "step", step_and_lose_a_file)
    own = [f"data.train_files={write_jsonl(tmp_path / 't.jsonl', rows[2:])}", f"rollout.stop_token_ids={[*range(64)]}"]
    own += [f"data.val_files={write_jsonl(tmp_path / 'v.jsonl', rows[:2])}", "trainer.test_freq=1"]
    own += ["reward.custom_reward_function.name=reads_a_file", "trainer.save_best=true"]
    said = here(*command, *own, f"trainer.validation_data_dir={tmp_path}/val").err
    metrics = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert [row["val-aux/default/failed"] for row in metrics] == [0, 0.5, 1]
    assert [row.get("val-aux/reward/mean") for row in metrics] == [0, 9, None]
    assert json.loads((tmp_path / "run/best/spmd_rl.json").read_text())["step"] == 0
    assert "failed for every sample" in said and "passes over step 1" in said and "could not be written" in said
    assert weights(tmp_path / "run/model")


def test_weights_are_saved_before_the_last_validation_which_is_made_up_for(command, digits, here, tmp_path):
    command += [f"data.val_files={digits}", "trainer.val_before_train=false"]
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "validate", lambda trainer, step: 1 / 0)
        here(*command)
    assert weights(tmp_path / "run/model") and Checkpoint.open(tmp_path / "run/checkpoints/step_2").step == 2
    assert "validation at step 2" in here(*command).err
    assert {"actor/lr", "val-aux/reward/mean"} <= read_jsonl(tmp_path / "run/metrics.jsonl")[-1].keys()
    assert "has finished already" in here(*command).err


def test_a_best_model_that_cannot_be_compared_is_set_aside(command, digits, here, tmp_path, monkeypatch):
    note = tmp_path / "run/best/spmd_rl.json"
    damage = ['{"step": 0, "mer', "[]", '{"merit": null}', '{"merit": 9.0, "validation_rows": "others"}']
    step = Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda trainer, n: note.write_text(damage[n - 1]) and step(trainer, n))
    own = [
        f"data.val_files={digits}",
        "trainer.save_best=true",
        "trainer.test_freq=1",
        "trainer.total_training_steps=4",
    ]
    said = here(*command, *own).err
    assert said.count(f"{note} is damaged") == 3 and said.count("the validation rows have changed") == 1
    assert [(tmp_path / f"run/set_aside_{n}/best/spmd_rl.json").read_text() for n in (1, 2, 3, 4)] == damage
    assert weights(tmp_path / "run/set_aside_1/best") and json.loads(note.read_text())["step"] == 4


def test_a_new_start_sets_aside_samples_outside_the_run_folder(command, digits, here, tmp_path):
    command += [f"data.val_files={digits}", "trainer.resume_mode=disable"]
    command += [f"trainer.{kind}_data_dir={tmp_path}/{kind}/out" for kind in ("rollout", "validation")]
    here(*command)
    earlier = sorted(path.read_bytes() for path in tmp_path.glob("*/out/*.jsonl"))
    (tmp_path / "rollout/out/notes.jsonl").touch()
    here(*command, "trainer.total_training_steps=1", "trainer.seed=5")
    assert len(earlier) == 4
    assert sorted(path.read_bytes() for path in tmp_path.glob("run/set_aside_1/out*/*.jsonl")) == earlier
    assert sorted(path.name for path in (tmp_path / "rollout/out").iterdir()) == ["1.jsonl", "notes.jsonl"]


@pytest.mark.parametrize("place", ["model", "best/all", "checkpoints/step_1", "metrics.jsonl", "STOP"])
def test_samples_may_not_go_where_the_run_would_replace_them(command, here, tmp_path, place):
    with pytest.raises(UsageError, match=r"trainer\.rollout_data_dir: the run itself writes"):
        here(*command, f"trainer.rollout_data_dir={tmp_path}/run/{place}")


@pytest.mark.parametrize("place", ["run/samples", "link", "all/../all/"])
def test_validation_samples_may_not_replace_those_of_training(command, digits, here, tmp_path, place):
    (tmp_path / "link").symlink_to(tmp_path / "all")
    folders = [f"trainer.rollout_data_dir={tmp_path}/all", f"trainer.validation_data_dir={tmp_path}/{place}"]
    with pytest.raises(UsageError, match=r"trainer\.validation_data_dir"):
        here(*command, f"data.val_files={digits}", *folders)


@pytest.mark.parametrize(("owner", "name"), [(Trainer, "step"), (saver.CheckpointSaver, "_gather_checksums")])
def test_a_deleted_run_folder_is_named(command, here, tmp_path, monkeypatch, owner, name):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: shutil.rmtree(tmp_path / "run") or original(*arguments))
    with pytest.raises(RunError, match=r"the run folder .* was deleted"):
        here(*command)


def test_validation_gets_the_sandboxes_of_paused_episodes(command, here, tmp_path):
    (tmp_path / "sandboxes.py").write_text(SANDBOXES)
    own = [f"rollout.custom_episode.path={tmp_path}/sandboxes.py", "rollout.custom_episode.name=episode"]
    own += ["rollout.max_staleness=1", "rollout.n=2", "data.train_batch_size=2", "rollout.ignore_eos=true"]
    own += [f"data.val_files={write_jsonl(tmp_path / 'v.jsonl', [{'question': '1', 'answer': 'val'}])}"]
    own += ["trainer.test_freq=1", "trainer.val_before_train=false"]
    here(*command, *own, f"trainer.rollout_data_dir={tmp_path}/all")
    assert [row["val-aux/default/failed"] for row in read_jsonl(tmp_path / "run/metrics.jsonl")] == [0, 0]
    assert [row["uid"] for row in read_jsonl(tmp_path / "all/2.jsonl")] == [2, 2, 3, 3]


@pytest.mark.parametrize("pieces", [["1a", "bc23"], ["1a", "b", "", "c23"], ["1abc", "23"], ["1ab", "2c", "ab", "c3"]])
def test_a_stop_string_across_pauses_is_found(model, pieces):
    """Each piece but the last ends in a pause. The same string in the prompt stops nothing."""
    source = ModelSource(ModelConfig(str(model)))
    left = [source.tokenizer.encode(piece, add_special_tokens=False) for piece in pieces]

    async def generate(request):
        return Completion.of(left.pop(0), "abort" if left else "length", 0)

    group = Group.new(0, Task([]), source.tokenizer.encode("abc"), 1)
    settings = SamplingSettings(1, SamplingParams(stop=("abc",)), 50, 100, 0)
    episode = Episode(
        SimpleNamespace(generate=generate, clock=Clock()), ChatFormat(source, {}, None), settings, group, 0
    )
    turn = asyncio.run(episode.generate())
    assert (turn.text, turn.finish_reason) == ("".join(pieces).partition("abc")[0] + "abc", "stop")


def episode_run(model, digits, folder, *settings):
    own = ["data.train_batch_size=2", "rollout.n=2", "trainer.total_training_steps=3", "reward.num_workers=1"]
    return [*small_run(model, digits, folder), *own, *settings]


@pytest.mark.parametrize(("estimator", "failing"), [("grpo", (0, 1)), ("remax", (2,))])
def test_open_groups_that_an_outage_failed_begin_again(model, digits, tmp_path, estimator, failing):
    async def episode(episode):
        await episode.generate()
        if episode.draw >= 2 and not (tmp_path / "healthy").exists():
            await asyncio.sleep(episode.draw < 4)  # so that the next batch has failed by then
            if episode.index in failing:
                raise ConnectionError
        return episode.index

    line = episode_run(model, digits, tmp_path / "run", "rollout.max_staleness=1", "trainer.total_training_steps=4")
    line.append(f"algorithm.adv_estimator={estimator}")
    with pytest.raises(RunError, match="every sample"):
        spmd_rl.train(*line, episode=episode)
    (tmp_path / "healthy").touch()
    assert [row["reward/failed_ratio"] for row in spmd_rl.train(*line, episode=episode).metrics] == [0] * 4


def test_an_open_group_whose_row_cannot_be_pickled_is_saved_and_resumed(model, digits, tmp_path):
    (tmp_path / "rows.py").write_text("import re\ndef transform(row): return row | {'match': re.match('', '')}")
    line = episode_run(model, digits, tmp_path / "run", "rollout.max_staleness=1", "trainer.save_freq=1")
    line += [f"data.transform.path={tmp_path}/rows.py", "trainer.max_actor_ckpt_to_keep=null"]
    first = spmd_rl.train(*line).folder / "checkpoints/step_1"
    assert list((first / "rollouts").iterdir())
    run = spmd_rl.train(*line, f"trainer.default_local_dir={tmp_path}/again", f"trainer.resume_from_path={first}")
    assert run.metrics[0]["rollout/staleness/mean"] > 0


def test_remax_counts_groups_whose_baseline_failed_and_saves_when_all_did(model, digits, tmp_path):
    async def episode(episode):
        await episode.generate()
        return float("nan") if episode.index == 2 and episode.draw in (1, 2, 3) else episode.index

    line = episode_run(model, digits, tmp_path, "algorithm.adv_estimator=remax")
    with pytest.raises(RunError, match="every sample"):
        spmd_rl.train(*line, episode=episode)
    assert [row["reward/failed_ratio"] for row in spmd_rl.train(*line, episode=episode).metrics] == [0.5, 0, 0]


@pytest.mark.parametrize("style", ["sample", "group"])
def test_a_reward_whose_child_the_stop_killed_is_asked_again(model, digits, tmp_path, style):
    job, folder, stopped = os.getpid(), tmp_path / "run", tmp_path / "stopped"

    async def of_sample(ground_truth):
        if ground_truth != 3 or stopped.exists():
            return 1
        stopped.touch()
        while not (folder / "samples").exists():  # until the first step's end
            await asyncio.sleep(0.01)
        os.kill(job, signal.SIGTERM)
        return 0

    async def of_group(completions, answer, **others):
        return [await of_sample(each) for each in answer]

    line = episode_run(model, digits, folder, "rollout.max_staleness=1", "data.shuffle=false")
    line = [each for each in line if "custom_reward_function" not in each]
    reward = of_sample if style == "sample" else of_group
    given = {"data": [{"question": "1", "answer": n} for n in range(6)], "rewards": reward}
    with pytest.raises(Stopped):
        spmd_rl.train(*line, **given)
    assert [row["critic/score/mean"] for row in spmd_rl.train(*line, **given).metrics] == [1, 1, 1]


def test_an_episode_whose_child_the_stop_killed_is_not_scored(model, digits, tmp_path):
    async def episode(episode):
        await episode.generate()
        if episode.draw < 2 or (tmp_path / "stopped").exists():
            return 1
        while 1 not in steps_logged(tmp_path / "run"):
            await asyncio.sleep(0.01)
        episode.sampler.gate.status.stop_requested.set()
        return 0

    line = episode_run(model, digits, tmp_path / "run", "rollout.max_staleness=1")
    with pytest.raises(Stopped):
        spmd_rl.train(*line, episode=episode)
    (tmp_path / "stopped").touch()
    assert [row["critic/score/mean"] for row in spmd_rl.train(*line, episode=episode).metrics] == [1, 1, 1]
