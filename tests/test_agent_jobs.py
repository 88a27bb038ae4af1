"""Agents behind the endpoint in `train`, `generate` and `eval`, on real engines."""

import asyncio
import json

import pyarrow.parquet as pq
import pytest
import torch

import spmd_rl
from spmd_rl.errors import UsageError
from tests.support.chat_models import make_chat_model
from tests.support.engines import SGLANG_ON_CPU, SGLANG_ON_GPU
from tests.support.jobs import ROOT, read_jsonl, run, small_run, stopped_after_one_step, weights, write_jsonl
from tests.support.models import GPU_SHAPE, make_model, plain_model
from tests.test_multi_turn_jobs import TURNS, masked_gradient_norm

pytest.importorskip("openai")
AGENTS = f"rollout.custom_episode.path={ROOT}/tests/support/agents.py"
REWRITING = [AGENTS, "rollout.custom_episode.name=rewriting", "data.max_response_length=20", "rollout.max_model_len=90"]


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("chatty"), template=TURNS)


def rows_without_prompts(folder, waits=(0,) * 10):
    return write_jsonl(folder / "rows.jsonl", [{"digit": digit, "wait": wait} for digit, wait in enumerate(waits)])


@pytest.mark.parametrize(
    ("engine", "ranks"),
    [
        pytest.param([], 3, id="hf"),
        pytest.param(SGLANG_ON_CPU, 1, id="sglang", marks=pytest.mark.sglang),
    ],
)
def test_a_step_on_trees_equals_plain_transformers_on_their_sequences(chatty, tmp_path, engine, ranks):
    own = ["trainer.total_training_steps=1", f"trainer.rollout_data_dir={tmp_path}/all", *REWRITING, *engine]
    own += ["data.max_prompt_length=8"]
    run("train", *small_run(chatty, rows_without_prompts(tmp_path), tmp_path), *own, ranks=ranks)
    samples, [metrics], rows = read_jsonl(tmp_path / "all/1.jsonl"), read_jsonl(tmp_path / "metrics.jsonl"), []
    for sample in samples:
        group = torch.tensor([other["score"] for other in samples if other["uid"] == sample["uid"]])
        advantage = (sample["score"] - group.mean()) / (group.std() + 1e-6)
        sequences = sample["sequences"]
        rows += [(each["token_ids"][:1], each["token_ids"][1:], each["mask"][1:], advantage) for each in sequences]
        assert len(sequences) == 4 and sequences[0]["token_ids"] == sample["prompt_ids"] + sample["response_ids"]
        assert sample["input"].startswith("<s><u>count from ")
    plain = plain_model(chatty)
    assert metrics["actor/grad_norm"] == pytest.approx(masked_gradient_norm(plain, rows), rel=1e-4)
    torch.optim.AdamW(plain.parameters(), 1e-3).step()
    plain.save_pretrained(tmp_path / "plain")
    # By the norm, since AdamW's first step magnifies the rounding of a gradient that is nearly 0.
    start, ours, expected = (weights(folder) for folder in (chatty, tmp_path / "model", tmp_path / "plain"))
    error, step = (torch.cat([(each[n] - expected[n]).flatten() for n in start]).norm() for each in (ours, start))
    assert error < 0.01 * step
    assert metrics["rollout/logprob_gap"] < 1e-4 and metrics["chat/calls"] == 5
    assert metrics["response_length/mean"] == pytest.approx(sum(sum(row[2]) for row in rows) / len(samples))
    assert metrics["perf/computed_tokens"] < 0.7 * sum(len(row[1]) for row in rows)
    assert max(len(row[1]) for row in rows) > 8 + 20  # rollout.max_model_len bounds a call, not the other two keys


def test_agents_wait_through_updates_and_begin_again_after_a_stop(chatty, here, tmp_path):
    rows = rows_without_prompts(tmp_path, (0, 0, 0, 1.5))
    command = ["train", *small_run(chatty, rows, tmp_path), *REWRITING, "rollout.max_staleness=1", "rollout.n=2"]
    command += ["trainer.total_training_steps=4", f"trainer.rollout_data_dir={tmp_path}/all", f"data.val_files={rows}"]
    with stopped_after_one_step():
        here(*command, "trainer.val_before_train=false")
    here(*command)
    samples = [sample for step in range(1, 5) for sample in read_jsonl(tmp_path / f"all/{step}.jsonl")]
    assert sorted(sample["uid"] for sample in samples) == sorted([*range(16)] * 2)
    assert all(len(sample["sequences"]) == 4 and sample["reward_failure"] is None for sample in samples)
    assert max(row["rollout/staleness/max"] for row in read_jsonl(tmp_path / "metrics.jsonl")) == 1


def test_an_episodes_score_outlasts_a_resume_though_another_reward_was_still_to_come(chatty, tmp_path):
    async def agent(episode):
        await episode.chat([{"role": "user", "content": "hi"}], max_tokens=2)
        return 1.0

    def replaced(solution_str):
        return -5.0

    async def judge(ground_truth):
        await asyncio.sleep(ground_truth)
        return 0.0

    settings = [f"model.path={chatty}", f"trainer.default_local_dir={tmp_path}", "reward.num_workers=1", "rollout.n=2"]
    settings += ["data.train_batch_size=2", "rollout.max_staleness=1", "trainer.total_training_steps=2"]
    settings += ["data.max_response_length=8", "rollout.max_model_len=90"]
    given = {"data": [{"answer": seconds} for seconds in (0, 0, 2, 2)], "episode": agent, "rewards": [replaced, judge]}
    with stopped_after_one_step():
        spmd_rl.train(*settings, **given)
    assert [row["critic/score/mean"] for row in spmd_rl.train(*settings, **given).metrics] == [1, 1]


def test_generate_and_eval_run_an_agent(chatty, here, tmp_path):
    rows = [{"digit": digit, "prompt": [{"role": "user", "content": "unused"}] * 3} for digit in range(3)]
    sampling = [f"model.path={chatty}", f"data.path={write_jsonl(tmp_path / 'rows.jsonl', rows)}", *REWRITING]
    here("generate", *sampling, f"data.output_path={tmp_path}/out.parquet")
    figures = json.loads(here("eval", *sampling, f"data.output_path={tmp_path}/scored.jsonl").out)
    scored = read_jsonl(tmp_path / "scored.jsonl")
    assert figures["test_score/default"] == pytest.approx(sum(row["scores"][0] for row in scored) / 3)
    for row in pq.read_table(tmp_path / "out.parquet").to_pylist():
        [(summary, answer)] = row["transcripts"]
        assert "+" in summary["content"] and (summary["role"], answer["role"]) == ("user", "assistant")
    reward = f"reward.custom_reward_function={{path: {ROOT}/tests/support/plugins.py, name: count_turns}}"
    assert json.loads(here("eval", f"data.path={tmp_path}/out.parquet", reward).out)["test_score/default"] == 2
    with pytest.raises(UsageError, match="no column 'typo'"):
        here("eval", *sampling, "data.prompt_key=typo")


def test_the_example_runs(here, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    own = [f"model.path={make_chat_model(tmp_path / 'start', 'qwen2_5')}", f"trainer.default_local_dir={tmp_path}"]
    own += ["trainer.total_training_steps=1", "data.train_batch_size=2", "rollout.n=2"]
    assert "20 without a prompt" in here("train", "examples/own_agent.yaml", *own).err
    [metrics] = read_jsonl(tmp_path / "metrics.jsonl")
    assert metrics["reward/failed_error"] == 0 and metrics["chat/sequences"] == metrics["chat/calls"] > 1


@pytest.mark.parametrize(
    "engine",
    [
        pytest.param([], id="cpu", marks=pytest.mark.chaos),
        pytest.param(SGLANG_ON_GPU, id="gpu", marks=pytest.mark.gpu),
    ],
)
def test_an_agent_that_rewrites_its_history_learns_through_the_endpoint(tmp_path, engine):
    model = make_model(tmp_path / "start", "qwen2", initializer_range=0.02, tie_word_embeddings=False, **GPU_SHAPE)
    own = [AGENTS, "rollout.custom_episode.name=relaying", "data.train_batch_size=10", "rollout.n=16"]
    own += ["actor.optim.lr=3e-4", "actor.entropy_coeff=0.1", "trainer.total_training_steps=60"]
    run("train", *small_run(model, rows_without_prompts(tmp_path), tmp_path), *own, "rollout.max_num_seqs=160", *engine)
    rewards = [row["critic/score/mean"] for row in read_jsonl(tmp_path / "metrics.jsonl")]
    print([round(sum(rewards[step : step + 10]) / 10, 2) for step in range(0, len(rewards), 10)])
    assert rewards[0] < 0.1 and sum(rewards[-5:]) / 5 > 0.7
