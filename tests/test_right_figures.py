"""Scores, figures and advice that would mislead if they were wrong."""

import json
import statistics

import pytest
from transformers import AutoTokenizer

from spmd_rl.config.keys import TRL_NAMES, is_key, nearest_key
from spmd_rl.config.schema import DataConfig, ModelConfig
from spmd_rl.data.conversations import ConversationTokeniser
from spmd_rl.data.limits import RowError
from spmd_rl.data.rows import Tokeniser
from spmd_rl.models.chat import ChatFormat
from spmd_rl.models.source import ModelSource
from spmd_rl.rollout.backends.hf import engine as hf
from spmd_rl.rollout.backends.protocol import Completion
from tests.support.jobs import read_jsonl, small_run, write_jsonl
from tests.support.models import EOS, TEMPLATE, make_model
from tests.test_episodes import models, stage  # noqa: F401

JUDGE = """
def score_group(solution_strs, **rest):
    assert len(solution_strs) > 1
    return [100] * len(solution_strs)

def compute_score(solution_str, ground_truth, **rest):
    return sum(solution_str.encode()) % 7 if ground_truth == "0" else 1
"""


def test_a_thought_that_the_template_opened_must_end(here, tmp_path, monkeypatch):
    model = make_model(tmp_path / "model", template=TEMPLATE.replace("<a>", "<a><think>\n"))
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    tokenizer.save_pretrained(model)
    said = {"1": "it is 12", "2": "hm</think>12", "3": "#### 12</think>no idea"}

    async def generate(self, request):
        question = tokenizer.decode(request.prompt_ids, skip_special_tokens=True).strip()
        return Completion.of([*tokenizer.encode(said[question], add_special_tokens=False), EOS], "stop", 0)

    monkeypatch.setattr(hf.HFEngine, "generate", generate)
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"question": question, "answer": "12"} for question in said])
    here("eval", f"model.path={model}", f"data.path={rows}", f"data.output_path={tmp_path / 'out.jsonl'}")
    output = read_jsonl(tmp_path / "out.jsonl")
    assert [row["responses"] for row in output] == [[text] for text in said.values()]
    assert [(*row["scores"], *row["extracted_answers"]) for row in output] == [(0, None), (1, "12"), (0, None)]
    (tmp_path / "reward.py").write_text("def compute_score(extra_info, **rest): return extra_info['starts_in_thought']")
    custom = f"reward.custom_reward_function.path={tmp_path / 'reward.py'}"
    figures = json.loads(here("eval", f"data.path={tmp_path / 'out.jsonl'}", custom).out)
    assert (figures["test_score/default"], figures["no_answer/default"]) == (1, pytest.approx(2 / 3))


def test_the_last_turns_prompt_says_whether_a_thought_is_open(stage, tmp_path):  # noqa: F811
    template = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}{{ '<think>\n' if messages | length > 1 }}"
    turns = (
        "await episode.generate()\n    if episode.draw:\n        episode.add_messages({'role': 'user', 'content': 'x'})"
    )
    (tmp_path / "episode.py").write_text(
        f"async def run_episode(episode):\n    {turns}\n        await episode.generate()"
    )
    settings = [
        f"model.custom_chat_template={json.dumps(template)}",
        f"rollout.custom_episode.path={tmp_path}/episode.py",
    ]
    samples = stage(*settings, partner=()).play(["a"], ["a", "b"])
    assert {len(sample.messages): sample.starts_in_thought for sample in samples} == {1: False, 3: True}


def test_entropy_large_truths_and_a_group_function_in_validation(here, model, tmp_path):
    truths = ["0", "1", "2", "x" * 20_000]
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"question": truth[0], "answer": truth} for truth in truths])
    (tmp_path / "judge.py").write_text(JUDGE)
    line = [*small_run(model, rows, tmp_path / "run"), f"data.val_files={rows}", "trainer.total_training_steps=1"]
    line += [f"reward.custom_{kind}_function.path={tmp_path / 'judge.py'}" for kind in ("reward", "group")]
    line += ["reward.custom_reward_function.name=compute_score", "reward.custom_group_function.name=score_group"]
    shown = here("train", *line, f"trainer.rollout_data_dir={tmp_path / 'all'}", "trainer.val_before_train=false").err
    metrics = read_jsonl(tmp_path / "run/metrics.jsonl")[-1]
    samples = read_jsonl(tmp_path / "all/1.jsonl")

    assert "custom_group_function is left out of validation" in shown
    assert metrics["val-aux/default/failed"] == 0
    assert metrics["val-aux/reward/mean"] < 100 <= metrics["critic/score/min"]

    entropy = -statistics.mean(log_prob for sample in samples for log_prob in sample["log_probs"])
    assert metrics["rollout/entropy"] == pytest.approx(entropy) and f"entropy {entropy:.3f}" in shown

    written = {row: [sample["gts"] for sample in samples if sample["row"] == row] for row in (0, 3)}
    assert written == {0: ["0"] * 4, 3: [truths[3]] * 4}
    row = {"question": "x", "answer": truths[3]}
    line += [f"data.train_files={write_jsonl(tmp_path / 'large.jsonl', [row])}", "trainer.save_best=true"]
    here("train", *line, "trainer.resume_mode=disable", "rollout.val_kwargs={n: 2, temperature: 1}")
    assert [sample["gts"] for sample in read_jsonl(tmp_path / "run/samples/1.jsonl")][:4] == [truths[3], *[None] * 3]
    shown = here("train", *line, "trainer.total_training_steps=2").err
    assert "save_best starts anew" in shown


def test_trls_names_lead_to_ours():
    assert all(map(is_key, TRL_NAMES.values()))
    expected = {"learning_rate": "actor.optim.lr", "num_generations": "rollout.n", "critic.lr": "critic.optim.lr"}
    expected |= {"trainer.max_steps": "trainer.total_training_steps", "critic.learning_rate": "critic.optim.lr"}
    assert {name: nearest_key(name) for name in expected} == expected


@pytest.mark.parametrize(
    ("max_prompt_length", "max_model_len", "tokens", "advice"),
    [
        (10, None, 20, "Raise data.max_prompt_length,"),
        (100, 16, 20, "Raise rollout.max_model_len,"),
        (18, 16, 20, "Raise data.max_prompt_length and rollout.max_model_len,"),
        (10, 16, 20, "Raise data.max_prompt_length and rollout.max_model_len,"),
        (1000, None, 512, "only 512 positions"),
    ],
)
def test_a_long_prompt_names_the_limit_that_binds(model, max_prompt_length, max_model_len, tokens, advice):
    chat = ChatFormat(ModelSource(ModelConfig(model)), {})
    with pytest.raises(RowError, match=advice):
        Tokeniser.for_prompts(chat, DataConfig(max_prompt_length=max_prompt_length), max_model_len).fit([5] * tokens)


def test_a_long_conversation_names_the_limit_that_binds(model):
    chat = ChatFormat(ModelSource(ModelConfig(model)), {})
    with pytest.raises(RowError, match=r"Raise rollout\.max_model_len,"):
        ConversationTokeniser(chat, DataConfig(), 16).fit([5] * 20)
