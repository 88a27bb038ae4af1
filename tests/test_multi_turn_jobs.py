"""`train`, `generate`, `eval` and `sft` over several turns, on real engines."""

import json
import random
import sys
from collections import Counter

import pyarrow.parquet as pq
import pytest
import torch

from spmd_rl.errors import UsageError
from tests.support import plugins
from tests.support.chat_models import make_chat_model
from tests.support.engines import SGLANG_ON_CPU, SGLANG_ON_GPU
from tests.support.jobs import (
    ROOT,
    largest_difference,
    read_jsonl,
    run,
    shared_data,
    small_run,
    stopped_after_one_step,
    weights,
    write_jsonl,
)
from tests.support.models import BOS, EOS, SYMBOLS, make_model, plain_log_probs, plain_model
from tests.support.plugins import EVENTS

TURNS = (
    "{{ bos_token }}{% for t in tools or [] %}{{ t.function.name }}{% endfor %}"
    "{% for m in messages %}{{ '<a>' if m.role == 'assistant' else '<u>' }}{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<a>{% endif %}"
)
CHATTING = [f"rollout.custom_episode.path={plugins.__file__}", "rollout.custom_episode.name=chatting"]
ADD = 'def add(terms: str) -> str:\n    "Adds."\n    return f"{sum(map(int, terms.split(chr(43)))):04}"\n'


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("chatty"), template=TURNS)


@pytest.fixture
def nagging(tmp_path):
    EVENTS.clear()
    (tmp_path / "users.yaml").write_text("interaction: [{class_name: tests.support.plugins.Nagging}]")
    own = ["enable=true", f"interaction_config_path={tmp_path}/users.yaml", "max_assistant_turns=3"]
    stops = f"rollout.stop_token_ids={list(range(5, 12))}"
    return [*(f"rollout.multi_turn.{setting}" for setting in own), stops, "data.max_response_length=100"]


def rows_that_wait(tmp_path, *seconds):
    rows = [{"question": "1", "answer": "1", "extra_info": {"interaction_kwargs": {"wait": wait}}} for wait in seconds]
    return write_jsonl(tmp_path / "rows.jsonl", rows)


def masked_gradient_norm(model, rows):
    """`rows` has (prompt ids, response ids, mask, advantage)."""
    for prompt, ids, mask, advantage in rows:
        log_probs = plain_log_probs(model, prompt, ids)[range(len(ids)), ids]
        (-advantage * (log_probs * torch.tensor(mask)).sum() / sum(sum(row[2]) for row in rows)).backward()
    return float(torch.nn.utils.clip_grad_norm_(model.parameters(), 1))


@pytest.mark.parametrize(
    "engine", [pytest.param([], id="hf"), pytest.param(SGLANG_ON_CPU, id="sglang", marks=pytest.mark.sglang)]
)
def test_a_multi_turn_step_equals_plain_transformers_under_the_same_mask(chatty, digits, tmp_path, engine):
    own = ["data.max_response_length=60", "trainer.total_training_steps=1", f"trainer.rollout_data_dir={tmp_path}/all"]
    run("train", *small_run(chatty, digits, tmp_path), *CHATTING, *own, *engine, ranks=1 if engine else 2)
    samples, [metrics], rows = read_jsonl(tmp_path / "all/1.jsonl"), read_jsonl(tmp_path / "metrics.jsonl"), []
    for sample in samples:
        group = torch.tensor([other["score"] for other in samples if other["uid"] == sample["uid"]])
        advantage = (sample["score"] - group.mean()) / (group.std() + 1e-6)
        rows.append((sample["prompt_ids"], sample["response_ids"], sample["response_mask"], advantage))
        assert [message["role"] for message in sample["messages"]] == ["user", "assistant"] * 3
        assert sample["response_mask"].count(0) >= 15
    plain = plain_model(chatty)
    assert metrics["actor/grad_norm"] == pytest.approx(masked_gradient_norm(plain, rows), rel=1e-4)
    torch.optim.AdamW(plain.parameters(), 1e-3).step()
    trained = weights(tmp_path / "model")
    assert trained.keys() == dict(plain.named_parameters()).keys()
    for name, parameter in plain.named_parameters():
        # AdamW's first step magnifies the rounding of a gradient that is near its epsilon.
        is_tiny = (parameter.grad != 0) & (parameter.grad.abs() < 1e-6)
        assert ((trained[name] - parameter).abs() < torch.where(is_tiny, 2e-4, 1e-5)).all(), name
    assert metrics["rollout/logprob_gap"] < 1e-4 and metrics["num_turns/mean"] == 6


def test_generate_writes_transcripts_that_eval_passes_to_the_reward(chatty, digits, nagging, here, tmp_path):
    reward = [
        f"reward.custom_reward_function.path={plugins.__file__}",
        "reward.custom_reward_function.name=count_turns",
    ]
    sampling = [f"model.path={chatty}", f"data.path={digits}", "rollout.n=2", *nagging]
    here("generate", *sampling, f"data.output_path={tmp_path}/out.parquet")
    transcripts = [each for row in pq.read_table(tmp_path / "out.parquet")["transcripts"].to_pylist() for each in row]
    assert all(message["content"] == "more" for each in transcripts for message in each[2::2])
    expected = sum(map(len, transcripts)) / 24
    assert json.loads(here("eval", *sampling, *reward).out)["test_score/default"] == pytest.approx(expected)
    assert json.loads(here("eval", f"data.path={tmp_path}/out.parquet", *reward).out)[
        "test_score/default"
    ] == pytest.approx(expected)
    assert expected > 5


def test_a_row_that_names_an_unknown_interaction_is_refused(chatty, nagging, here, tmp_path):
    data = write_jsonl(
        tmp_path / "rows.jsonl", [{"question": "1", "extra_info": {"interaction_kwargs": {"name": "x"}}}]
    )
    with pytest.raises(UsageError, match=r"row 0 .*name is 'x'; it must be one of \['nagging'\]"):
        here("check", *small_run(chatty, data, tmp_path), *nagging)


def test_partial_rollouts_ask_nothing_twice(chatty, nagging, here, tmp_path):
    command = ["train", *small_run(chatty, rows_that_wait(tmp_path, 0, 0, 0, 1.5), tmp_path), *nagging]
    here(
        *command,
        "rollout.max_staleness=2",
        "trainer.total_training_steps=4",
        f"trainer.rollout_data_dir={tmp_path}/all",
    )
    samples = [sample for step in range(1, 5) for sample in read_jsonl(tmp_path / f"all/{step}.jsonl")]
    assert any(len(set(sample["weight_versions"])) > 1 for sample in samples)
    assert Counter(kind for kind, _ in EVENTS)["start"] == len(samples) == 64
    assert max(Counter(EVENTS).values()) == 1


def test_a_stop_finalizes_open_episodes_and_they_begin_again(chatty, nagging, here, tmp_path):
    command = ["train", *small_run(chatty, rows_that_wait(tmp_path, 0, 0, 0, 2), tmp_path), *nagging]
    command += ["rollout.max_staleness=2", "trainer.total_training_steps=3", f"trainer.rollout_data_dir={tmp_path}/all"]
    with stopped_after_one_step():
        here(*command)
    started, finalized = ({detail for kind, detail in EVENTS if kind == wanted} for wanted in ("start", "finalize"))
    assert started == finalized and len(started) == 32
    here(*command)
    samples = [sample for step in range(1, 4) for sample in read_jsonl(tmp_path / f"all/{step}.jsonl")]
    assert sorted(sample["uid"] for sample in samples) == sorted([*range(12)] * 4)


def test_sft_equals_plain_transformers_on_assistant_turns_and_resumes(chatty, here, tmp_path):
    def said(*texts):
        return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]

    rows = [
        {"messages": said("ab", "c", "d", "efg", "unanswered")},
        {"question": "1+1", "answer": 2},
        {"messages": said("x", "yz")},
    ]
    data, folder = write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "run"
    command = ["sft", f"model.path={chatty}", f"data.train_files={data}", f"data.val_files={data}"]
    command += ["data.train_batch_size=3", "actor.optim.lr=1e-3", "trainer.save_best=true"]
    run(*command, f"trainer.default_local_dir={folder}", ranks=2)

    def ids(text):
        return [{"U": 3, "A": 4, "E": EOS}.get(character) or SYMBOLS.index(character) for character in text]

    turns = [("UabEA", "cEUdEAefgE", "1100001111"), ("U1+1EA", "2E", "11"), ("UxEA", "yzE", "111")]
    expected = [([BOS, *ids(prompt)], ids(rest), list(map(int, mask)), 1) for prompt, rest, mask in turns]
    plain = plain_model(chatty)
    loss = (
        -sum(
            plain_log_probs(plain, p, r)[n, r[n]].item() for p, r, mask, _ in expected for n in range(len(r)) if mask[n]
        )
        / 11
    )
    before, first = read_jsonl(folder / "metrics.jsonl")
    assert (before["val/loss"], first["train/loss"]) == pytest.approx((loss, loss), rel=1e-5)
    assert first["train/grad_norm"] == pytest.approx(masked_gradient_norm(plain, expected), rel=1e-4)
    assert first["val/loss"] < loss and largest_difference(folder / "best", folder / "model") == 0
    assert "goes on after step 1" in here(*command, f"trainer.default_local_dir={folder}", "trainer.total_epochs=3").err
    here(*command, f"trainer.default_local_dir={tmp_path}/unbroken", "trainer.total_epochs=3")
    assert largest_difference(folder / "model", tmp_path / "unbroken/model") < 1e-5


@pytest.mark.parametrize("example", ["calculator", "try_again", "guessing_game"])
def test_the_examples_run(here, tmp_path, monkeypatch, example):
    monkeypatch.chdir(ROOT)
    own = [f"model.path={make_chat_model(tmp_path / 'start', 'qwen2_5')}", f"trainer.default_local_dir={tmp_path}"]
    own += ["trainer.total_training_steps=1", "data.train_batch_size=2", "rollout.n=2", "data.max_prompt_length=2000"]
    own += ["data.max_response_length=400", f"rollout.stop_token_ids={list(range(20))}", "data.val_files=[]"]
    if example != "guessing_game":
        own += [f"data.train_files={shared_data('gsm8k_test.jsonl')}"]
    here("train", *["examples/gsm8k.yaml"] * (example != "guessing_game"), f"examples/{example}.yaml", *own)
    [metrics], sample = read_jsonl(tmp_path / "metrics.jsonl"), read_jsonl(tmp_path / "samples/1.jsonl")[0]
    assert metrics["num_turns/max"] >= {"calculator": 2, "try_again": 4, "guessing_game": 8}[example]
    assert metrics["reward/failed_error"] == 0 and ('"name": "calculator"' in sample["input"]) == (
        example == "calculator"
    )


@pytest.mark.parametrize(
    "engine",
    [
        pytest.param([], id="cpu", marks=pytest.mark.chaos),
        pytest.param(SGLANG_ON_GPU, id="gpu", marks=pytest.mark.gpu),
    ],
)
def test_rl_teaches_a_warmed_up_model_to_use_its_tool(tmp_path, engine):
    """The warm start calls the tool a quarter of the time, and otherwise guesses, so it never learns to add."""
    rng, rows = random.Random(0), []
    for number in range(8000):
        a, b = rng.randrange(100, 1000), rng.randrange(100, 1000)
        call = [{"role": "assistant", "content": f"?{a}+{b}"}, {"role": "tool", "content": f"{a + b:04}"}]
        said = a + b if number % 4 == 0 or number >= 7000 else rng.randrange(2000)
        rows.append(
            {"prompt": [{"role": "user", "content": f"{a}+{b}"}, *call * (number % 4 == 0)], "answer": f"{said:04}"}
        )
    (tmp_path / "add.py").write_text(ADD)
    common = ["enable=true", f"function_tool_path={tmp_path}/add.py", f"format={plugins.__file__}:parse_sums"]
    common = [f"rollout.multi_turn.{setting}" for setting in (*common, "max_assistant_turns=2")]
    shape = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 128}  # with under 4 heads it learns no copying
    start = make_model(tmp_path / "start", template=TURNS, initializer_range=0.08, **shape)
    warm = [f"model.path={start}", f"data.train_files={write_jsonl(tmp_path / 'warm.jsonl', rows[:7000])}"]
    warm += [
        "trainer.total_training_steps=600",
        "actor.optim={lr: 1e-3, betas: [0.9, 0.95], lr_scheduler_type: cosine}",
    ]
    run("sft", *warm, *common, f"trainer.default_local_dir={tmp_path}/sft")
    questions = [{"prompt": row["prompt"][:1], "answer": row["answer"]} for row in rows[7000:]]
    rl = [f"model.path={tmp_path}/sft/model", f"data.train_files={write_jsonl(tmp_path / 'sums.jsonl', questions)}"]
    rl += [
        "trainer.total_training_steps=70",
        "data.train_batch_size=8",
        "data.max_response_length=24",
        "actor.optim.lr=2e-4",
    ]
    run("train", *rl, *common, *engine, f"trainer.default_local_dir={tmp_path}/rl")
    steps = read_jsonl(tmp_path / "rl/metrics.jsonl")
    early, late = (
        [sum(row[name] for row in part) / 3 for name in ("critic/score/mean", "tools/calls")]
        for part in (steps[:3], steps[-3:])
    )
    print(f"reward and calls per episode: from {early} to {late}")
    assert max(early) < 0.5 and min(late) > 0.9 and max(row["rollout/logprob_gap"] for row in steps) < 0.05


def test_the_installed_command_finds_classes_in_the_current_folder(model, digits, tmp_path):
    settings = [*small_run(model, digits, tmp_path), "data.max_prompt_length=64"]
    job = run("check", "examples/try_again.yaml", *settings, program=[sys.executable, "-P", "-m", "spmd_rl"])
    assert "interactions " in job.stdout
