"""`eval` of a run's snapshots, and rejection sampling."""

import json

import pytest

import spmd_rl
from spmd_rl.config.schema import DataConfig, ModelConfig
from spmd_rl.data.branches import BranchTokeniser, ScoredReader
from spmd_rl.data.limits import RowError
from spmd_rl.errors import UsageError
from spmd_rl.models.chat import ChatFormat
from spmd_rl.models.source import ModelSource
from spmd_rl.rollout.worker import RolloutWorker
from tests.support.jobs import REWARDS, digit_rows, largest_difference, read_jsonl, run, small_run, write_jsonl
from tests.support.models import TURNS_TEMPLATE, make_model
from tests.test_dpo import said

CHECKSUM = [f"reward.custom_reward_function.path={REWARDS}", "reward.custom_reward_function.name=checksum"]


def test_a_runs_snapshots_score_as_the_run_validated_them(model, digits, tmp_path, here, monkeypatch):
    own = ["trainer.snapshot_freq=1", "trainer.test_freq=1", f"data.val_files={digits}", "actor.optim.lr=2e-2"]
    here("train", *small_run(model, digits, tmp_path), *own)
    validated = {row["step"]: row["val-core/default/reward/mean@1"] for row in read_jsonl(tmp_path / "metrics.jsonl")}
    del validated[0]
    assert len(set(validated.values())) == 3

    job = run("eval", tmp_path, "reward.num_workers=1", ranks=2)
    scores = {int(step): each["test_score/default"] for step, each in json.loads(job.stdout).items()}
    assert scores == pytest.approx(validated)
    assert "test_score/default" + "".join(f"{score:8.3f}" for score in validated.values()) in job.stderr

    starts = []
    start_engine = RolloutWorker.start_engine
    monkeypatch.setattr(RolloutWorker, "start_engine", lambda *a, **k: starts.append(start_engine(*a, **k)))
    line = [f"data.path={digits}", *CHECKSUM, "data.max_response_length=4", "reward.num_workers=1"]
    by_step = spmd_rl.evaluate(f"model.path={tmp_path}", *line)
    assert len(starts) == 1 and by_step[2] == spmd_rl.evaluate(f"model.path={tmp_path}/snapshots/step_2", *line)
    with pytest.raises(UsageError, match="holds one model's responses"):
        spmd_rl.evaluate(tmp_path, f"data.output_path={tmp_path}/out.jsonl")

    (splits := tmp_path / "splits").mkdir()
    write_jsonl(splits / "train.jsonl", digit_rows(3))
    write_jsonl(splits / "test.jsonl", digit_rows(2))
    changes = [f"data.val_files={splits}", "rollout.val_kwargs={n: 2, temperature: 1}", "reward.num_workers=1"]
    figures = spmd_rl.evaluate(tmp_path, *changes)[3]
    assert figures["rows/default"] == 2 and "pass@2/default" in figures
    for first in (tmp_path, f"data.path={digits}"):
        with pytest.raises(UsageError, match="one run folder, as its first argument"):
            spmd_rl.evaluate(first, tmp_path)


def test_a_run_folder_is_scored_with_the_rewards_and_state_of_its_validation(model, tmp_path):
    def ramp(completions, trainer_state):
        return [trainer_state.global_step / trainer_state.max_steps] * len(completions)

    def passes(completions, tests):
        return [1.0] * len(completions)

    (tmp_path / "group.py").write_text("def compute_score(solution_strs, **_): return [5] * len(solution_strs)")
    maths = [{"prompt": "a", "data_source": "maths"}]
    rows = [*maths, {"prompt": "b", "tests": "x", "data_source": "code"}]
    line = [f"model.path={model}", f"trainer.default_local_dir={tmp_path}/run", "trainer.total_training_steps=2"]
    line += ["data.train_batch_size=2", "rollout.n=2", "data.max_response_length=2", "reward.num_workers=1"]
    line += [f"reward.custom_group_function={{path: {tmp_path}/group.py, name: compute_score}}"]
    line += ["reward.sources={maths: {ramp: 1, group: 1}, code: {passes: 1}}"]
    trained = spmd_rl.train(*line, data=rows, val_data=maths, rewards=[ramp, passes])
    figures = spmd_rl.evaluate(trained.folder, data=maths, rewards=[ramp, passes])
    assert figures[2]["test_score/maths"] == trained.metrics[-1]["val-core/maths/reward/mean@1"] == 1
    with pytest.raises(UsageError, match="given to a run in Python"):
        spmd_rl.evaluate(trained.folder, data=maths)


def test_rejection_sampling_trains_on_the_responses_that_pass(digits, tmp_path, here):
    start = make_model(tmp_path / "start", template=TURNS_TEMPLATE)
    sampled, scored = tmp_path / "sampled.parquet", tmp_path / "scored.jsonl"
    sampling = ["rollout.n=12", "rollout.temperature=3", "data.max_response_length=30"]
    sampling += ["data.output_fields=[finish_reasons]"]
    here("generate", f"model.path={start}", f"data.path={digits}", f"data.output_path={sampled}", *sampling)
    here("eval", f"data.path={sampled}", f"data.output_path={scored}", *CHECKSUM)
    rows = read_jsonl(scored)
    kept = [
        {"messages": said(row["question"], text), "row": number}
        for number, row in enumerate(rows)
        for text, score, end in zip(row["responses"], row["scores"], row["finish_reasons"], strict=True)
        if score >= 0.75 and end != "length"
    ]
    left = len({each["row"] for each in kept})
    assert 0 < left < min(len(rows), len(kept))

    common = [f"model.path={start}", "actor.optim.lr=1e-3"]
    line = [*common, f"data.train_files={scored}", f"trainer.default_local_dir={tmp_path}/a"]
    printed = here("sft", *line, "data.min_score=0.75", f"data.train_batch_size={left}").err
    assert f"{len(rows) - left} dropped by data.transform, or with no finished response" in printed
    plain = spmd_rl.sft(
        *common, f"trainer.default_local_dir={tmp_path}/b", f"data.train_batch_size={len(kept)}", data=kept
    )
    assert read_jsonl(tmp_path / "a/metrics.jsonl")[0]["train/loss"] == pytest.approx(plain.metrics[0]["train/loss"])
    assert largest_difference(tmp_path / "a/model", plain.model) < 1e-4

    other = f"trainer.default_local_dir={tmp_path}/c"
    assert "which sft reads only with data.min_score" in here("sft", *line, other).err
    with pytest.raises(UsageError, match="needs `scores`"):
        here("sft", *line, other, f"data.train_files={sampled}", "data.min_score=1")
    with pytest.raises(UsageError, match="no row is left"):
        here("sft", *line, other, "data.min_score=2")


def test_a_stored_thought_and_a_transcript_are_trained_on_whole():
    read = ScoredReader(DataConfig(min_score=1), needs_prompt=True, needs_truth=False).read
    row = {"question": "a", "responses": ["b</think>c"], "scores": [1]}
    task = read(0, row | {"starts_in_thought": [True]})
    assert task.responses[0].transcript(task) == said("a", "<think>\nb</think>c")
    task = read(0, row | {"transcripts": [said("a", "b", "again", "c")]})
    assert task.responses[0].transcript(task) == said("a", "b", "again", "c")
    with pytest.raises(RowError, match="a transcript has an image"):
        read(0, row | {"transcripts": [said("a", "b", "<image>", "c")]})


@pytest.mark.parametrize("template", [None, TURNS_TEMPLATE], ids=["base model", "template turned off"])
def test_responses_to_bare_text_from_a_transform_are_trained_on_as_sampled(tmp_path, template):
    (tmp_path / "rows.py").write_text("def transform(row): return {'prompt': row['query']}")
    config = DataConfig(min_score=1, apply_chat_template=False if template else None)
    config.transform.path = str(tmp_path / "rows.py")
    task = ScoredReader(config, True, False).read(0, {"query": "a", "responses": ["b", "c"], "scores": [0, 1]})
    source = ModelSource(ModelConfig(make_model(tmp_path / "model", template=template)))
    [trajectory] = BranchTokeniser(ChatFormat(source, {}), config, 9).group(0, task).trajectories
    [sequence] = trajectory.sequences
    assert (source.tokenizer.decode(sequence.token_ids), sequence.loss_mask) == ("<s>ac</s>", [0, 0, 1, 1])
