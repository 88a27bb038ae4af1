"""Episodes that `generate` stored mean to `eval`, `sft` and rewards what they meant when they were sampled."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

import spmd_rl
from spmd_rl.data.branches import BranchTokeniser
from tests.support.chat_models import make_chat_model
from tests.support.jobs import read_jsonl

QUESTION = {"role": "user", "content": "what?"}
ROWS = [{"prompt": [QUESTION], "answer": "1"}]
EXAMPLE = [{"role": "user", "content": "so?"}, {"role": "assistant", "content": "GIVEN"}]


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    model = make_chat_model(tmp_path_factory.mktemp("chat"), "qwen3")
    return [f"model.path={model}", "data.max_response_length=300", "rollout.max_model_len=500", "reward.num_workers=1"]


async def shows_an_example(episode):
    await episode.chat([*EXAMPLE, QUESTION], max_tokens=3)


async def edits_its_answer(episode):
    answer = await episode.chat([QUESTION], max_tokens=3)
    await episode.chat([QUESTION, answer | {"content": "GIVEN"}, QUESTION], max_tokens=3)


async def adds_text(episode):
    await episode.generate(1)
    episode.add_text("GIVEN")
    episode.add_messages(QUESTION)
    await episode.generate(3)


async def asks(episode):
    await episode.chat([QUESTION], max_tokens=3)


@pytest.mark.parametrize("episode", [shows_an_example, edits_its_answer, adds_text])
def test_sft_trains_on_no_text_that_the_episode_wrote(settings, tmp_path, monkeypatch, episode):
    [row] = spmd_rl.generate(*settings, data=ROWS, episode=episode).to_pylist()
    trained, tokenise = [], BranchTokeniser.tokens_and_mask

    def watching(tokeniser, task):
        ids, mask = tokenise(tokeniser, task)
        trained.append([tokeniser.chat.source.decode(each) for each in (ids, np.compress(mask, ids))])
        return ids, mask

    monkeypatch.setattr(BranchTokeniser, "tokens_and_mask", watching)
    own = ["data.min_score=1", "data.train_batch_size=1", "trainer.total_training_steps=1"]
    rows = [row | {"scores": [1], "finish_reasons": ["stop"]}]
    spmd_rl.sft(*settings, *own, f"trainer.default_local_dir={tmp_path}", data=rows)
    assert trained and all("GIVEN" in whole and part and "GIVEN" not in part for whole, part in trained)


@pytest.mark.parametrize(("episode", "before"), [(asks, 1), (shows_an_example, 3)])
@pytest.mark.parametrize("rows", [ROWS, [{"answer": "1"}]])
def test_a_trl_rewards_completion_begins_at_the_models_answer(settings, episode, before, rows):
    def reward(prompts, completions, **others):
        pairs = zip(prompts, completions, strict=True)
        return [len(prompt) if [said["role"] for said in own] == ["assistant"] else 0 for prompt, own in pairs]

    stored = spmd_rl.generate(*settings, data=rows, episode=episode)
    assert spmd_rl.evaluate(*settings, data=rows, episode=episode, rewards=reward)["test_score/default"] == before
    assert spmd_rl.evaluate(data=stored, rewards=reward)["test_score/default"] == before


@pytest.mark.parametrize("change", ["tools", "reply", "thought", "answer"])
def test_an_answer_stays_the_models_when_its_context_changes(settings, change):
    tools = [{"type": "function", "function": {"name": "f"}}] * (change == "tools")

    async def episode(episode):
        first = await episode.chat([QUESTION], tools, max_tokens=3)
        second = await episode.chat([QUESTION, first, QUESTION], tools, max_tokens=3)
        first |= {"thought": {"reasoning_content": "other"}, "answer": {"content": "GIVEN"}}.get(change, {})
        reply = QUESTION | {"content": "cut"} if change == "reply" else QUESTION
        await episode.chat([QUESTION, first, reply, second, QUESTION], max_tokens=3)

    def reward(prompts, completions, **others):
        return list(map(len, prompts))

    line = [*settings, "rollout.max_model_len=1500"]
    stored = spmd_rl.generate(*line, data=ROWS, episode=episode)
    assert stored["given_turns"].to_pylist() == [[[1] * (change == "answer")]]
    assert spmd_rl.evaluate(*line, data=ROWS, episode=episode, rewards=reward)["test_score/default"] == 1
    assert spmd_rl.evaluate(data=stored, rewards=reward)["test_score/default"] == 1


def test_sft_refuses_a_response_whose_only_turn_holds_added_text(settings, tmp_path):
    row = ROWS[0] | {"responses": ["a GIVEN"], "scores": [1], "given_turns": [[1]]}
    row["transcripts"] = [[QUESTION, {"role": "assistant", "content": "a GIVEN"}]]
    with pytest.raises(spmd_rl.UsageError, match="added text to every turn"):
        spmd_rl.sft(*settings, "data.min_score=1", f"trainer.default_local_dir={tmp_path}", data=[row])


def test_an_episode_that_failed_is_not_scored_later(settings):
    async def episode(episode):
        await episode.generate(2)
        if episode.index % 2:
            raise ConnectionError

    stored = spmd_rl.generate(*settings, "rollout.n=4", data=ROWS, episode=episode)
    figures = spmd_rl.evaluate(data=stored, rewards=lambda extra_info: extra_info["finish_reason"] != "error")
    assert (figures["test_score/default"], figures["failed/default"]) == (1, 0.5)


@pytest.mark.parametrize("name", ["out.parquet", "out.jsonl"])
def test_odd_replies_reach_the_output_as_text_and_are_trained_after(settings, tmp_path, name):
    contents = (
        5,
        np.int64(6),
        [1, "é"],
        {"a": None},
        [{"type": "text", "text": "in"}, {"type": "text", "text": "parts"}],
    )

    async def episode(episode):
        await episode.generate(2)
        episode.add_messages(*({"role": "tool", "content": content, "name": 2} for content in contents))
        await episode.generate(2)

    table = spmd_rl.generate(*settings, f"data.output_path={tmp_path / name}", data=ROWS, episode=episode)
    [[transcript]] = table["transcripts"].to_pylist()
    assert [said["content"] for said in transcript[2:-1]] == ["5", "6", '[1, "é"]', '{"a": null}', "inparts"]
    [row] = read_jsonl(tmp_path / name) if name.endswith("jsonl") else table.to_pylist()
    own = ["data.min_score=1", "data.train_batch_size=1", "trainer.total_training_steps=1"]
    rows = [row | {"scores": [1], "finish_reasons": ["stop"]}]
    [step] = spmd_rl.sft(*settings, *own, f"trainer.default_local_dir={tmp_path}/run", data=rows).metrics
    assert step["train/grad_norm"] > 0


def test_half_of_a_character_from_a_reward_does_not_lose_the_output(tmp_path):
    own = [f"data.output_path={tmp_path}/out.parquet", "data.output_fields=[reward_details]", "reward.num_workers=1"]
    rows = [{"prompt": "a", "responses": ["b"]}]
    spmd_rl.evaluate(*own, data=rows, rewards=lambda solution_str: {"score": 1, "pred": f"ok {chr(0xD83D)}"})
    [[details]] = pq.read_table(tmp_path / "out.parquet")["reward_details"].to_pylist()
    assert "ok ?" in str(json.loads(details))
