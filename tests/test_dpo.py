"""`dpo`, against TRL's DPOTrainer on the same data."""

import pytest
import torch

import spmd_rl
from spmd_rl.config.schema import DataConfig, ModelConfig
from spmd_rl.data.branches import BranchTokeniser, PairReader
from spmd_rl.errors import UsageError
from spmd_rl.models.chat import ChatFormat
from spmd_rl.models.source import ModelSource
from tests.support.jobs import job_on, largest_difference, on_ranks, read_jsonl, run, write_jsonl
from tests.support.models import GPU_SHAPE, TURNS_TEMPLATE, make_model, plain_model

trl = pytest.importorskip("trl")
PAIRS = [("is 1+1 two or three?", " 2", " it is 3"), ("ab", " cd ef", " ce"), ("the sky is", " blue.", " green")]
STEPS, LR, BETA = 3, 1e-3, 0.3


def said(*texts, first=0):
    return [{"role": ("user", "assistant")[(first + n) % 2], "content": text} for n, text in enumerate(texts)]


FORMS = {
    "standard": lambda p, c, r: {"prompt": p, "chosen": c, "rejected": r},
    "standard, implicit": lambda p, c, r: {"chosen": p + c, "rejected": p + r},
    "chat": lambda p, c, r: {"prompt": said("a", "b", p), "chosen": said(c, first=1), "rejected": said(r, first=1)},
    "chat, implicit": lambda p, c, r: {"chosen": said("a", "b", p, c), "rejected": said("a", "b", p, r)},
}


def rows(form):
    return [FORMS[form](*pair) for pair in PAIRS]


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("start"), template=TURNS_TEMPLATE)


def line(start, folder, *more):
    common = [f"model.path={start}", f"trainer.default_local_dir={folder}", "data.train_batch_size=3"]
    common += [f"actor.optim.lr={LR}", f"dpo.beta={BETA}", f"trainer.total_training_steps={STEPS}"]
    return [*common, "data.max_prompt_length=30", "data.max_response_length=10", *more]


def trls_steps(start, data, folder):
    from datasets import Dataset
    from transformers import AutoTokenizer

    settings = {"learning_rate": LR, "lr_scheduler_type": "constant", "weight_decay": 0.01, "max_steps": STEPS}
    settings |= {"per_device_train_batch_size": 3, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    config = trl.DPOConfig(str(folder), beta=BETA, use_cpu=True, bf16=False, **settings)
    parts = {"train_dataset": Dataset.from_list(data), "processing_class": AutoTokenizer.from_pretrained(start)}
    trainer = trl.DPOTrainer(plain_model(start), plain_model(start), config, **parts)
    trainer.train()
    return trainer.state.log_history[:STEPS]


@pytest.mark.parametrize("form", FORMS)
def test_each_step_has_trls_loss_rewards_and_gradient_norm(start, tmp_path, form):
    ours = spmd_rl.dpo(*line(start, tmp_path / "ours"), data=rows(form), val_data=rows(form)[:2]).metrics
    names = {"loss": "loss", "grad_norm": "grad_norm", "rewards/margins": "margin", "rewards/chosen": "reward_chosen"}
    for step, theirs in enumerate(trls_steps(start, rows(form), tmp_path / "trl"), 1):
        found = {name: ours[step][f"train/{own}"] for name, own in names.items()}
        assert found == pytest.approx({name: theirs[name] for name in names}, rel=2e-3, abs=1e-4)
    assert ours[0]["val/loss"] == pytest.approx(torch.tensor(2.0).log().item())
    assert ours[-1]["val/loss"] < 0.5 and ours[-1]["val/accuracy"] == 1


@pytest.mark.gpu
@pytest.mark.parametrize("lora_rank", [0, 4])
def test_on_a_gpu_it_begins_as_trl_does_and_learns(tmp_path, lora_rank):
    start = make_model(tmp_path / "start", template=TURNS_TEMPLATE, initializer_range=0.02, **GPU_SHAPE)
    data = f"data.train_files={write_jsonl(tmp_path / 'pairs.jsonl', rows('chat'))}"
    run("dpo", *line(start, tmp_path / "ours", data, f"model.lora_rank={lora_rank}"))
    ours, theirs = read_jsonl(tmp_path / "ours/metrics.jsonl"), trls_steps(start, rows("chat"), tmp_path / "trl")
    losses = [row["train/loss"] for row in ours]
    print(losses, [row["loss"] for row in theirs], ours[0]["train/grad_norm"], theirs[0]["grad_norm"])
    assert losses[0] == pytest.approx(theirs[0]["loss"], abs=0.01) and losses[0] > losses[1] > losses[2]
    if not lora_rank:
        assert losses == pytest.approx([row["loss"] for row in theirs], abs=0.02)
        assert ours[0]["train/grad_norm"] == pytest.approx(theirs[0]["grad_norm"], rel=0.03)


def _on_ranks(ranks, lines):
    for arguments in lines:
        job_on(ranks, "dpo", arguments)


def test_pairs_that_are_split_and_a_resume_on_other_ranks_change_nothing(start, tmp_path, here):
    data = f"data.train_files={write_jsonl(tmp_path / 'pairs.jsonl', rows('chat'))}"
    apart = ["actor.share_prefix=false", "actor.ppo_max_token_len_per_gpu=40", "trainer.total_training_steps=2"]
    on_ranks(2, _on_ranks, [line(start, tmp_path / "apart", data, *apart)])
    assert "goes on after step 2" in here("dpo", *line(start, tmp_path / "apart", data)).err
    here("dpo", *line(start, tmp_path / "whole", data))
    assert largest_difference(tmp_path / "apart/model", tmp_path / "whole/model") < 1e-4
    split, whole = (read_jsonl(tmp_path / name / "metrics.jsonl")[1] for name in ("apart", "whole"))
    assert split["train/loss"] == pytest.approx(whole["train/loss"], rel=1e-4)
    prompts = sum(len("<" + "uaE" + "abE" + "uE" + "a") + len(prompt) for prompt, _, _ in PAIRS)
    assert split["perf/computed_tokens"] - whole["perf/computed_tokens"] >= prompts  # each is computed once


def test_with_lora_the_reference_is_the_model_without_adapters(start, tmp_path):
    result = spmd_rl.dpo(*line(start, tmp_path, "model.lora_rank=4", "actor.optim.lr=1e-2"), data=rows("standard"))
    margins = [row["train/margin"] for row in result.metrics]
    assert margins[0] == 0 < margins[1] < margins[2] and (result.model / "lora_adapter").is_dir()


def test_text_gets_the_chat_template_on_request_and_a_repeated_prompt_counts_once(start, tmp_path):
    repeated = [{"prompt": p, "chosen": said(p, c), "rejected": said(p, r)} for p, c, r in PAIRS]
    first = spmd_rl.dpo(*line(start, tmp_path / "a"), data=repeated)
    second = spmd_rl.dpo(*line(start, tmp_path / "b", "data.apply_chat_template=true"), data=rows("standard"))
    assert largest_difference(first.model, second.model) == 0


def test_a_system_message_is_kept_or_its_loss_is_noted(start):
    read = PairReader(DataConfig(), True, False).read
    system = [{"role": "system", "content": "s"}]
    for prompt, before in ((system, []), (system + said("a"), []), (system, system)):
        row = {"prompt": prompt, "chosen": before + said("a", "b"), "rejected": before + said("a", "c")}
        assert read(0, row).messages == system + said("a")
    tokeniser = BranchTokeniser(ChatFormat(ModelSource(ModelConfig(start)), {}), DataConfig(), 9)
    lost, same = tokeniser.doubts(read(0, {"system": "s", "question": "a", "chosen": "b", "rejected": "b"}))
    assert "system message" in lost and "two sides are the same" in same


def test_sides_that_go_on_from_the_prompt_keep_it_and_odd_prompts_are_noted(start):
    read = PairReader(DataConfig(), True, False).read
    row = {"prompt": said("a", "b"), "chosen": said("c", "d"), "rejected": said("c", "e")}
    assert read(0, row).messages == said("a", "b") + said("c")
    doubts = BranchTokeniser(ChatFormat(ModelSource(ModelConfig(start)), {}), DataConfig(), 9).doubts
    assert "repeat the prompt" in doubts(read(0, {"question": "a?", "chosen": "a? b", "rejected": "a? c"}))[0]
    assert "ends with an assistant" in doubts(read(0, {"messages": said("a", "b"), "chosen": "b", "rejected": "c"}))[0]


@pytest.mark.parametrize(
    ("row", "setting", "message"),
    [
        ({"prompt": "a", "chosen": "b"}, "", "row 1: a pair needs a `rejected` side; the row has prompt, chosen"),
        ({"prompt": "a", "chosen": None, "rejected": "b"}, "", "a pair needs a `chosen` side"),
        ({"prompt": "a", "chosen": " ", "rejected": "b"}, "", "a pair needs a `chosen` side"),
        ({"chosen": "a", "rejected": "b"}, "", "there is no prompt"),
        ({"chosen": said("a", "b"), "rejected": said("c", "d")}, "", "answers to the same prompt"),
        ({"chosen": said("a", "b"), "rejected": "d"}, "", "one side of the pair is text"),
        ({"prompt": "a", "chosen": "b" * 50, "rejected": "c"}, "", "and the limit is 40"),
        ({"chosen": "a bc", "rejected": "a bd"}, "data.apply_chat_template=true", "a template needs a `prompt` column"),
        ({"chosen": "a bc", "rejected": "a bd"}, "data.prompt_key=query", "no column 'query'"),
        ({}, "actor.use_kl_loss=true", "has no place in dpo"),
        ({}, "dpo.beta=0", "must be above 0"),
    ],
)
def test_a_bad_pair_or_setting_is_named(start, tmp_path, row, setting, message):
    with pytest.raises(UsageError, match=message):
        spmd_rl.dpo(*line(start, tmp_path, *setting.split()), data=[rows("standard")[0], row])
