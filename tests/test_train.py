"""`train` and `check`, from the command line to the files that they leave."""

import gzip
import json
import os
import pty
import re
import select
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from spmd_rl.config.schema import RolloutConfig
from spmd_rl.errors import RunError, UsageError
from spmd_rl.rollout.backends.choice import choose_engine
from spmd_rl.rollout.weight_sync import WeightSync
from tests.support.jobs import (
    ROOT,
    largest_difference,
    read_jsonl,
    read_samples,
    run,
    shared_data,
    small_run,
    weights,
    write_jsonl,
)
from tests.support.models import EOS, TEMPLATE, make_model, plain_log_probs, plain_model
from tests.support.rewards import checksum

METRICS = """critic/score/mean actor/pg_loss actor/grad_norm actor/entropy response_length/mean rollout/logprob_gap
timing_s/step timing_s/gen timing_s/reward timing_s/update_actor timing_s/update_weights perf/throughput"""
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def finished(model, digits, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    settings = [
        *(f"data.val_files={digits}", "rollout.val_kwargs={n: 2, temperature: 1, max_response_length: 3}"),
        *(f"trainer.rollout_data_dir={folder}/all", f"trainer.validation_data_dir={folder}/val"),
        *("trainer.test_freq=2", "trainer.snapshot_freq=2", "trainer.save_best=true"),
    ]
    return folder, run("train", *small_run(model, digits, folder), *settings, ranks=2, is_cold=True)


def test_metrics_and_progress(finished):
    folder, job = finished
    rows = read_jsonl(folder / "metrics.jsonl")
    assert [row["step"] for row in rows] == [0, 1, 2, 3]
    assert ["val-core/default/reward/mean@2" in row for row in rows] == [True, False, True, True]
    assert all(isinstance(row[name], float) for row in rows[1:] for name in METRICS.split())
    assert "timing_s/old_log_prob" not in rows[1] and rows[1]["rollout/logprob_gap"] < 1e-5
    assert re.findall(r"^step (\d)/3  reward 0\.\d+ .* tokens/s  \S+ left$", job.stderr, re.M) == ["1", "2", "3"]
    assert job.stderr.count("scored by checksum") == 2 and "\x1b" not in job.stderr


def test_samples_agree_with_the_metrics(finished):
    folder, _ = finished
    samples, row = read_jsonl(folder / "all/2.jsonl"), read_jsonl(folder / "metrics.jsonl")[2]
    assert [sample["uid"] for sample in samples] == [uid for uid in range(4, 8) for _ in range(4)]
    kept = read_jsonl(folder / "samples/2.jsonl")
    assert all(sample.pop("kept") for sample in kept)
    assert kept == [sample for sample in samples if sample["uid"] in {each["uid"] for each in kept}]
    for sample in samples:
        assert sample["input"] == f"<s><u>{sample['gts']}<a>" and sample["score"] == checksum(0, sample["output"], 0, 0)
        assert sample["response_mask"] == [1] * len(sample["response_ids"])
        assert sample["finish_reason"] == ("stop" if sample["response_ids"][-1] == EOS else "length")
    assert row["critic/score/mean"] == pytest.approx(sum(sample["score"] for sample in samples) / 16)
    assert row["response_length/mean"] == sum(len(sample["response_ids"]) for sample in samples) / 16
    held_out = read_jsonl(folder / "val/2.jsonl")
    assert (len(held_out), max(len(sample["response_ids"]) for sample in held_out)) == (24, 3)
    assert row["val-core/default/reward/mean@2"] == pytest.approx(sum(sample["score"] for sample in held_out) / 24)


def test_final_best_and_snapshot_models(finished, model):
    folder, _ = finished
    rewards = {row["step"]: row.get("val-aux/reward/mean", 0) for row in read_jsonl(folder / "metrics.jsonl")}
    best = max(rewards, key=rewards.get)
    assert (
        json.loads((folder / "best/spmd_rl.json").read_text()).items() >= {"step": best, "merit": rewards[best]}.items()
    )
    assert (
        largest_difference(folder / "best", {0: model, 2: folder / "snapshots/step_2", 3: folder / "model"}[best]) == 0
    )
    assert 1e-3 < largest_difference(folder / "model", model) < 4e-3
    assert plain_model(folder / "model").config.model_type == "llama"


def test_the_stored_config_repeats_the_run_on_another_number_of_ranks(finished, here, tmp_path):
    folder, _ = finished
    elsewhere = [f"trainer.default_local_dir={tmp_path}", f"trainer.rollout_data_dir={tmp_path}/all"]
    here("train", folder / "config.yaml", *elsewhere, "trainer.validation_data_dir=null")
    assert read_samples(tmp_path / "all/3.jsonl") == read_samples(folder / "all/3.jsonl")
    assert largest_difference(tmp_path / "model", folder / "model") < 1e-5


def test_one_step_equals_a_plain_training_loop_on_its_samples(model, digits, here, tmp_path):
    """Half of the rewards fail, and those samples must count for nothing."""
    settings = ["reward.custom_reward_function.name=fails_on_odd_checksums", f"trainer.rollout_data_dir={tmp_path}/all"]
    said = here("train", *small_run(model, digits, tmp_path), *settings, "trainer.total_training_steps=1").err
    samples, [metrics] = read_jsonl(tmp_path / "all/1.jsonl"), read_jsonl(tmp_path / "metrics.jsonl")
    scored, plain = [sample for sample in samples if sample["score"] is not None], plain_model(model)
    for sample in scored:
        group = torch.tensor([other["score"] for other in scored if other["uid"] == sample["uid"]])
        advantage = (sample["score"] - group.mean()) / (group.std() + 1e-6) if len(group) > 1 else sample["score"]
        ids = sample["response_ids"]
        loss = -advantage * plain_log_probs(plain, sample["prompt_ids"], ids)[range(len(ids)), ids].sum()
        (loss / sum(len(other["response_ids"]) for other in scored)).backward()
    norm = float(torch.nn.utils.clip_grad_norm_(plain.parameters(), 1))
    assert metrics["actor/grad_norm"] == pytest.approx(norm, rel=1e-4)
    torch.optim.AdamW(plain.parameters(), 1e-3).step()
    trained = weights(tmp_path / "model")
    assert trained.keys() == dict(plain.named_parameters()).keys()
    for name, parameter in plain.named_parameters():
        # Adam's first step is g / (|g| + 1e-8), which magnifies the rounding of a gradient near 1e-8.
        is_tiny = (parameter.grad != 0) & (parameter.grad.abs() < 1e-6)
        assert ((trained[name] - parameter).abs() < torch.where(is_tiny, 2e-4, 1e-6)).all(), name
    assert metrics["reward/failed_error"] == 16 - len(scored) > 0 and "reward_extra/characters" in metrics
    assert said.count("ValueError: odd one out") == 1


@pytest.mark.parametrize(("architecture", "temperature"), [("gemma2", 0.5), ("qwen3.5", 1), ("qwen3-moe", 1.5)])
def test_the_gap_is_at_rounding_level(digits, here, tmp_path, architecture, temperature):
    model = make_model(tmp_path / "start", architecture)
    here("train", *small_run(model, digits, tmp_path), f"rollout.temperature={temperature}", "rollout.top_k=20")
    assert max(row["rollout/logprob_gap"] for row in read_jsonl(tmp_path / "metrics.jsonl")) < 1e-4
    assert largest_difference(tmp_path / "model", model) > 1e-3


def test_two_stop_tokens_tied_weights_and_the_template_survive(digits, here, tmp_path):
    model = make_model(tmp_path / "start", "llama-tied", pad_token_id=EOS)
    Path(model, "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, 7]}))
    here("train", *small_run(model, digits, tmp_path), "rollout.n=32", f"trainer.rollout_data_dir={tmp_path}/all")
    samples = read_jsonl(tmp_path / "all/1.jsonl")
    assert {s["response_ids"][-1] for s in samples if s["finish_reason"] == "stop"} == {EOS, 7}
    assert {len(s["response_ids"]) for s in samples if s["finish_reason"] == "length"} == {8}
    assert not any({EOS, 7} & set(s["response_ids"][:-1]) for s in samples)
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert exported.generation_config.eos_token_id == [EOS, 7]
    assert exported.lm_head.weight is exported.model.embed_tokens.weight
    assert AutoTokenizer.from_pretrained(tmp_path / "model").chat_template == TEMPLATE


def test_equal_rewards_give_a_zero_gradient(model, digits, here, tmp_path):
    own = ["reward.custom_reward_function.name=echo", f"trainer.rollout_data_dir={tmp_path}/samples"]
    here("train", *small_run(model, digits, tmp_path), *own)
    assert [row["actor/grad_norm"] for row in read_jsonl(tmp_path / "metrics.jsonl")] == [0, 0, 0]
    first, group = read_jsonl(tmp_path / "metrics.jsonl")[0], read_jsonl(tmp_path / "samples/1.jsonl")[:4]
    inputs = [sample["prompt_ids"] + sample["response_ids"][:-1] for sample in group]
    assert first["perf/computed_tokens"] == len({tuple(ids[: end + 1]) for ids in inputs for end in range(len(ids))})
    assert first["rollout/logprob_gap"] < 1e-5


def test_a_trace_of_the_chosen_step(model, digits, here, tmp_path):
    here("train", *small_run(model, digits, tmp_path), "trainer.profile_steps=2")
    [trace] = (tmp_path / "traces").iterdir()
    assert trace.name == "step_2_rank_0.json.gz"
    assert "aten::_fused_adamw_" in {
        event["name"] for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    }


def test_a_reward_that_always_fails_stops_the_run(model, digits, here, tmp_path):
    with pytest.raises(RunError, match=r"(?s)failed for every sample.*no such rubric"):
        here("train", *small_run(model, digits, tmp_path), "reward.custom_reward_function.name=always_fails")


def test_garbled_weights_stop_the_run_before_an_update(model, digits, here, tmp_path, monkeypatch):
    sync = WeightSync.sync
    monkeypatch.setattr(
        WeightSync, "sync", lambda self, w, version: sync(self, ((n, t.flip(0)) for n, t in w), version)
    )
    with pytest.raises(RunError, match="log-probs differ from the sampler's"):
        here("train", *small_run(model, digits, tmp_path))
    assert read_jsonl(tmp_path / "metrics.jsonl") == []


@pytest.mark.parametrize(("sleeps", "message"), [(True, "has no weights"), (False, "weights of step 0, not step 1")])
def test_a_skipped_sync_stops_the_run(model, digits, here, tmp_path, monkeypatch, sleeps, message):
    sync = WeightSync.sync
    monkeypatch.setattr(WeightSync, "sync", lambda self, weights, version: version or sync(self, weights, version))
    with pytest.raises(RunError, match=message):
        here("train", *small_run(model, digits, tmp_path), f"rollout.free_cache_engine={sleeps}")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("actor.ppo_max_token_len_per_gpu=23", r"\(23\) is below the longest allowed sequence \(24\)"),
        ("model.override_config.hiden_size=3", "Did you mean hidden_size"),
        ("model.path=/nowhere", "is not a folder"),
        ("data.answer_key=answr", "no column 'answr'; the columns are"),
        ("trainer.rollout_data_dir=/dev/null/samples", "/dev/null is not a writable folder"),
        ("rollout.stop_token_ids=64", "vocabulary has no"),
        ("rollout.max_model_len=513", "only 512 positions"),
        ("data.val_files=absent.jsonl", "data.val_files: no data file"),
        ("data.val_files=<list>", "was given to a run in Python"),
    ],
)
def test_check_refuses_what_train_would(model, digits, here, tmp_path, setting, message):
    with pytest.raises(UsageError, match=message):
        here("check", *small_run(model, digits, tmp_path), setting)


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 99\n"


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: LFS_POINTER], ids=["cut", "lfs"])
@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "model.safetensors.index.json",
        "model-00001-*.safetensors",
    ],
)
def test_a_damaged_file_of_the_model_is_named(model, digits, here, tmp_path, name, damage):
    start = shutil.copytree(model, tmp_path / "start", ignore=shutil.ignore_patterns("*.safetensors"))
    plain_model(model).save_pretrained(start, max_shard_size="20KB")
    [file] = start.glob(name)
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(UsageError, match=file.name if file.suffix == ".json" else "weights of .* are damaged"):
        here("train", *small_run(start, digits, tmp_path / "run"), "trainer.total_training_steps=1")


def test_check_prints_the_plan_and_writes_nothing(model, digits, here, tmp_path):
    said = here("check", *small_run(model, digits, tmp_path / "run"), "trainer.total_epochs=2").out
    assert "6 steps, each of 4 prompts x 4 samples" in said and "default: 12 rows, scored by checksum" in said
    assert not (tmp_path / "run").exists()


def test_a_bad_row_is_reported_once_under_torchrun(model, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", [{"question": "1"}, {"question": "2"}, {"question": "3" * 20}])
    said = run("train", *small_run(model, data, tmp_path / "run"), ranks=2, code=1).stderr
    assert said.count("rows.jsonl, row 2 (line 3): the prompt has 23 tokens") == 1
    assert "exitcode  : 2" in said and "spmd_rl/" not in said and not (tmp_path / "run").exists()


def test_a_missing_model_fails_at_once_when_offline(digits, tmp_path):
    job = run("check", *small_run("nobody/nothing", digits, tmp_path), code=2, env={"HF_HUB_OFFLINE": "1"})
    assert "HF_HUB_OFFLINE is set" in job.stderr and "Traceback" not in job.stderr


@pytest.mark.parametrize(("version", "found"), [(None, "SGLang is not installed"), ("0.4.1", "SGLang 0.4.1 is")])
def test_without_a_supported_sglang(monkeypatch, capsys, version, found):
    monkeypatch.setattr(metadata, "version", lambda _, real=metadata.version: version or real("not-installed"))
    with pytest.raises(UsageError, match=rf"{found}.*pip install"):
        choose_engine(RolloutConfig(name="sglang"), torch.device("cpu"))
    assert choose_engine(RolloutConfig(), torch.device("cuda")) == "hf"
    assert re.search(rf"warning: {found}.*SLOWER", capsys.readouterr().err)


def test_a_terminal_gets_a_bar(model, digits, tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "spmd_rl", "train", *small_run(model, digits, tmp_path)]
    subprocess.run(command, stderr=theirs, cwd=ROOT, check=True, env=os.environ | {"TERM": "xterm", "COLUMNS": "120"})
    shown = b""
    while select.select([ours], [], [], 0.5)[0]:  # a terminal gives 4 KiB at a time
        shown += os.read(ours, 1 << 16)
    assert re.search(r"step 3/3 .*━.* reward 0\.\d+ .* tokens/s .* left", shown.decode())


def test_smollm2_takes_real_steps_on_gsm8k(here, tmp_path):
    """The built-in grader gives so small a model 0 throughout, so the entropy bonus supplies the gradient.

    Both files are checked whole. Then the first step takes a row of verl's copy, and the second one of the original.
    """
    whole = shared_data("verl_gsm8k_test.parquet"), shared_data("gsm8k_train.jsonl")
    pq.write_table(pq.read_table(whole[0]).slice(0, 1), tmp_path / "a.parquet")
    write_jsonl(tmp_path / "b.jsonl", read_jsonl(whole[1])[:1])
    own = [
        ROOT / "examples/gsm8k.yaml",
        f"model.path={SMOL}",
        f"trainer.default_local_dir={tmp_path}",
        "data.val_files=[]",
    ]
    own += ["data.train_batch_size=1", "rollout.n=2", "data.max_response_length=16", "trainer.total_training_steps=2"]
    own += ["trainer.save_freq=-1", "actor.entropy_coeff=0.01", "data.shuffle=false"]
    assert f"{1319 + 7473} rows" in here("check", *own, f"data.train_files=[{','.join(whole)}]").out
    here("train", *own, f"data.train_files=[{tmp_path}/a.parquet,{tmp_path}/b.jsonl]")
    rows = read_jsonl(tmp_path / "metrics.jsonl")
    assert len(rows) == 2 and all(row["actor/grad_norm"] > 0 and row["rollout/logprob_gap"] < 1e-3 for row in rows)
    for step, source in enumerate(("openai/gsm8k", "default"), 1):
        sample = read_jsonl(tmp_path / f"samples/{step}.jsonl")[0]
        assert sample["input"].endswith("<|im_start|>assistant\n") and re.search(r"\d$", sample["gts"])
        assert sample["data_source"] == source


def test_a_step_that_teaches_nothing_says_so_once(model, digits, here, tmp_path):
    (tmp_path / "same.py").write_text("def checksum(solution_str, **others):\n    return 0\n")
    printed = here(
        "train", *small_run(model, digits, tmp_path / "run"), f"reward.custom_reward_function.path={tmp_path}/same.py"
    )
    assert printed.err.count("all samples scored alike") == 1
