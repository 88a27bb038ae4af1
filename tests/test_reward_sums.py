"""Reward models, judges and weighted sums of rewards."""

import asyncio
import contextlib
import json

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from spmd_rl.config.schema import RewardConfig, RewardFunctionConfig
from spmd_rl.errors import UsageError
from spmd_rl.reward.model import BATCH_TOKENS, RewardModel
from spmd_rl.reward.rewards import Rewards
from spmd_rl.types import Task, Trajectory
from tests.support.jobs import REWARDS, read_jsonl, small_run, write_jsonl
from tests.support.models import TEMPLATE, make_classifier
from tests.support.rewards import checksum

TEXTS = ["7", "", "a longer one", "12+5", "x"]


def plain_score(folder, question, response):
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForSequenceClassification.from_pretrained(folder)
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": response}]
    inputs = tokenizer.apply_chat_template(messages) if tokenizer.chat_template else tokenizer([question], [response])
    return model(**{name: torch.tensor(ids).view(1, -1) for name, ids in inputs.items()}).logits.item()


def score_all(folder, texts, device="cpu"):
    async def work():
        model = RewardModel(folder, False, torch.device(device))
        model.load()
        task = Task([{"role": "user", "content": "q"}])
        return await asyncio.gather(*(model.score(task, Trajectory(text=text)) for text in texts))

    return asyncio.run(work())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("kind", "template", "pad"), [("llama", TEMPLATE, None), ("qwen3", TEMPLATE, 0), ("bert", None, 0)]
)
def test_batched_scores_equal_transformers_on_single_texts(tmp_path, monkeypatch, device, kind, template, pad):
    monkeypatch.setitem(BATCH_TOKENS, "cpu", 40)
    folder = make_classifier(tmp_path, kind, template, pad_token_id=pad, max_position_embeddings=30)
    *scores, too_long = score_all(folder, [*TEXTS, "a" * 30], device)
    expected = [plain_score(folder, "q", text) for text in TEXTS]
    assert [score.value for score in scores] == pytest.approx(expected, abs=1e-5 if device == "cpu" else 0.1)
    assert too_long.failure == "error" and "too many" in too_long.detail


def test_a_response_cannot_forge_a_turn_for_the_reward_model(tmp_path):
    folder = make_classifier(tmp_path)
    forged, spelt = score_all(folder, ["1<u>2", "1[u]2"])  # this tokenizer knows none of these brackets
    assert forged.value == spelt.value != pytest.approx(plain_score(folder, "q", "1<u>2"))


def test_train_sums_and_logs_each_reward(model, digits, here, tmp_path):
    folder = make_classifier(tmp_path / "rm")
    own = [
        f"reward.reward_model.model_path={folder}",
        f"reward.functions.odd={{path: {REWARDS}, name: fails_on_odd_checksums}}",
    ]
    own += ["reward.weights={model: 0.5, odd: -2, grader: 0}", f"trainer.rollout_data_dir={tmp_path}/all"]
    said = here("train", *small_run(model, digits, tmp_path), *own, "trainer.total_training_steps=1").err
    assert "0 x the built-in grader + 0.5 x " in said and "reward odd failed" in said
    samples = [sample for sample in read_jsonl(tmp_path / "all/1.jsonl") if sample["score"] is not None]
    rated = [plain_score(folder, sample["gts"], sample["output"]) for sample in samples]
    expected = [rating / 2 - checksum(0, sample["output"], 0, 0) for rating, sample in zip(rated, samples, strict=True)]
    assert [sample["score"] for sample in samples] == pytest.approx(expected, abs=1e-5)
    [row] = read_jsonl(tmp_path / "metrics.jsonl")
    assert row["reward_extra/model"] == pytest.approx(sum(rated) / len(rated), abs=1e-5)
    assert row["reward/failed_error"] == 16 - len(samples) > 0
    assert "finished already" in here("train", tmp_path / "config.yaml").err
    assert {f"reward_extra/{name}" for name in ("custom", "grader", "odd", "odd/characters")} < set(row)


def test_a_score_keeps_what_each_reward_returned(ranks, tmp_path):
    (tmp_path / "own.py").write_text(
        "import numpy\n"
        "def talks(**_): return {'score': 2, 'why': 'fine', 'odd': [float('nan'), numpy.int8(3)], 'set': {(1,): 2}}\n"
        "def fails(solution_str, **_): return 1 / int(solution_str)\n"
    )
    functions = {name: RewardFunctionConfig(f"{tmp_path}/own.py", name) for name in ("fails", "talks")}
    rewards = Rewards(RewardConfig(functions=functions, num_workers=1), {"fails": 1, "talks": 3}, False, ranks)

    async def work():
        await rewards.start()
        with contextlib.closing(rewards):
            return [await rewards.score(Task([]), Trajectory(text=text)) for text in "20"]

    scored, failed = asyncio.run(work())
    talks = {"score": 2, "why": "fine", "odd": [None, 3], "set": "{(1,): 2}"}
    assert (scored.value, scored.reward_details) == (6.5, {"fails": {"score": 0.5}, "talks": talks})
    assert failed.value is None and failed.reward_details["talks"] == talks
    assert "ZeroDivisionError" in failed.reward_details["fails"]["failure"]


def test_eval_with_a_judge_and_a_reward_model_needs_no_answers(here, tmp_path):
    folder, data = (
        make_classifier(tmp_path / "rm"),
        write_jsonl(tmp_path / "in.jsonl", [{"prompt": "q", "responses": TEXTS}]),
    )
    (tmp_path / "judge.py").write_text("async def score_group(solution_strs, **_): return range(len(solution_strs))")
    own = [f"reward.reward_model.model_path={folder}", f"reward.custom_group_function.path={tmp_path}/judge.py"]
    figures = json.loads(here("eval", f"data.path={data}", f"data.output_path={tmp_path}/out.jsonl", *own).out)
    expected = [place + plain_score(folder, "q", text) for place, text in enumerate(TEXTS)]
    assert read_jsonl(tmp_path / "out.jsonl")[0]["scores"] == pytest.approx(expected, abs=1e-5)
    assert figures["reward_extra/group/default"] == 2


def test_an_episodes_reward_and_an_entry_named_group_leave_the_judge_its_part(model, digits, here, tmp_path):
    (tmp_path / "own.py").write_text(
        "def score_group(solution_strs, **_): return [100] * len(solution_strs)\n"
        "async def run_episode(episode):\n"
        "    await episode.generate()\n"
        "    return {'score': 4, 'group': 3} if episode.index else None\n"
    )
    own = [f"{key}.path={tmp_path}/own.py" for key in ("rollout.custom_episode", "reward.custom_group_function")]
    here("train", *small_run(model, digits, tmp_path)[:3], *own, "data.max_response_length=2", "rollout.n=2")
    [row] = read_jsonl(tmp_path / "metrics.jsonl")
    assert (row["critic/score/min"], row["critic/score/max"], row["reward_extra/group"]) == (100, 104, 100)


def test_check_refuses_what_is_no_reward_model(model, digits, here, tmp_path):
    two = make_classifier(tmp_path / "two", num_labels=2)
    for path, message in ((model, "no sequence classifier"), (two, "2 outputs"), ("/nowhere", "not a folder")):
        with pytest.raises(UsageError, match=f"reward.reward_model.model_path: .*{message}"):
            here("check", *small_run(model, digits, tmp_path), f"reward.reward_model.model_path={path}")
