"""TRL's reward functions and data, against what TRL's own trainer makes of them."""

import functools
import json
import math
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoTokenizer

import spmd_rl
from spmd_rl.algorithms.choice import group_filter
from spmd_rl.algorithms.estimator import AdvantageEstimator
from spmd_rl.config.schema import AlgorithmConfig, RewardConfig
from spmd_rl.errors import RunError, UsageError
from spmd_rl.in_memory import InMemory
from spmd_rl.types import Group, Score, Task, Trajectory
from tests.support.jobs import read_jsonl, write_jsonl

trl = pytest.importorskip("trl")
QUICK = {"reward.num_workers": 1, "reward.timeout": 300}
RESPONSES = [
    r"<think>a third</think> \boxed{\frac{1}{3}}",
    r"\boxed{\frac{2}{6}}",
    r"<think>no</think> \boxed{\frac{1}{2}}",
    r"<think>\boxed{\frac{1}{3}}",
]
IDS = [[1, 2, 3], [5] * 9, [1, 2, 1, 2, 1, 2, 3], [4] * 12]


def trl_scores(functions, weights, rows, completions, ids):
    """Each function's scores from GRPOTrainer's own method, and their sum as its docs define it."""
    trainer = SimpleNamespace(
        accelerator=SimpleNamespace(device="cpu", is_main_process=True),
        args=SimpleNamespace(report_to=[]),
        state=SimpleNamespace(global_step=0),
        reward_funcs=functions,
        reward_func_names=list(map(str, functions)),
        reward_processing_classes=[None] * len(functions),
        environments=None,
        _metrics=defaultdict(lambda: defaultdict(list)),
        _log_completion_extra=lambda *_: None,
        _log_metric=lambda *_: None,
    )
    calculate = trl.GRPOTrainer._calculate_rewards.__wrapped__
    parts = calculate(trainer, rows, [row["prompt"] for row in rows], completions, ids)
    return parts, (parts * torch.tensor(weights)).nansum(1).tolist()


def test_trls_own_rewards_by_import_name_give_trls_values(tmp_path):
    from trl import rewards

    kwargs = {
        "think_format_reward": {},
        "reasoning_accuracy_reward": {},
        "get_cosine_scaled_reward": {"max_len": 10},
        "get_repetition_penalty_reward": {"ngram_size": 2},
        "get_soft_overlong_punishment": {"max_completion_len": 10, "soft_punish_cache": 4},
    }
    weights = dict(zip(["custom", *kwargs], [2, 0.5, 1, -1, 3, 0.25], strict=True))
    own = {"path": "pkg://trl.rewards"}
    settings = {
        "reward.custom_reward_function": own | {"name": "accuracy_reward"},
        "reward.functions": {name: own | {"name": name, "reward_kwargs": each} for name, each in kwargs.items()},
        "reward.weights": weights,
        "data.output_path": f"{tmp_path}/out.jsonl",
    }
    prompt = [{"role": "user", "content": "a third?"}]
    rows = [{"prompt": prompt, "solution": solution} for solution in (r"$\frac{1}{3}$", "nothing to parse")]
    figures = spmd_rl.evaluate(QUICK, settings, data=[row | {"responses": RESPONSES, "token_ids": IDS} for row in rows])
    functions = [getattr(rewards, name)(**each) if each else getattr(rewards, name) for name, each in kwargs.items()]
    completions = [[{"role": "assistant", "content": text}] for text in RESPONSES]
    repeated = [row for row in rows for _ in RESPONSES]
    try:
        parts, sums = trl_scores(
            [rewards.accuracy_reward, *functions], list(weights.values()), repeated, completions * 2, IDS * 2
        )
    finally:
        rewards.accuracy_rewards._grader._process.kill()
    assert parts[4:, 0].isnan().all() and parts[:4, 0].tolist() == [1, 1, 0, 1]
    assert [score for row in read_jsonl(tmp_path / "out.jsonl") for score in row["scores"]] == pytest.approx(sums)
    assert figures["reward_extra/custom/default"] == figures["reward_extra/acc/default"] == 0.75
    assert figures["reward_extra/get_soft_overlong_punishment/default"] == pytest.approx(parts[:, 5].mean().item())


def test_train_on_standard_data_calls_plain_and_async_functions_as_trl_does(model, tmp_path):
    def echo(prompts, completions, completion_ids, trainer_state, log_extra, log_metric, **columns):
        seen = [prompts, completions, completion_ids, columns["kind"], sorted(columns), vars(trainer_state)]
        log_extra("seen", [seen] * len(prompts))
        log_metric("group_size", len(prompts))
        with (tmp_path / "calls.jsonl").open("a") as file:
            print(json.dumps(seen), file=file)
        return [*map(len, completions)]

    class OnlyMaths:
        async def __call__(self, completions, kind, bonus, scale):
            return [scale * extra if each == "maths" else None for each, extra in zip(kind, bonus, strict=True)]

    rows = [{"prompt": "1+1=", "kind": "maths", "bonus": 5}, {"prompt": "abc", "kind": "words"}]
    settings = {"model.path": model, "rollout.n": 3, "data.train_batch_size": 2, "data.max_response_length": 4}
    settings |= {"trainer.total_training_steps": 2, "trainer.default_local_dir": tmp_path / "run"}
    settings |= {"data.apply_chat_template": False, "trainer.rollout_data_dir": tmp_path / "all"}
    functions = {"echo": echo, "maths": functools.partial(OnlyMaths(), scale=2)}
    run = spmd_rl.train(QUICK, settings, "reward.weights={echo: 0.5, maths: 3}", data=rows, rewards=functions)
    tokenizer = AutoTokenizer.from_pretrained(model)
    calls = read_jsonl(tmp_path / "calls.jsonl")
    assert [state for *_, state in calls] == [{"global_step": step, "max_steps": 2} for step in (0, 0, 1, 1)]
    for prompts, completions, ids, kinds, columns, _ in calls:
        [row] = [row for row in rows if prompts == [row["prompt"]] * 3]
        assert completions == tokenizer.batch_decode(ids, skip_special_tokens=True) and all(ids)
        assert kinds == [row["kind"]] * 3 and columns == ["bonus", "kind"]
    samples = read_jsonl(tmp_path / "all/1.jsonl")
    assert [each["score"] for each in samples] == [len(s["output"]) / 2 + 30 * ("+" in s["input"]) for s in samples]
    metrics = run.metrics[0]
    assert (metrics["reward_extra/maths"], metrics["reward_extra/group_size"], metrics["reward/failed_invalid"]) == (
        10,
        3,
        0,
    )
    assert metrics["prompt_length/mean"] == sum(len(tokenizer(row["prompt"])["input_ids"]) for row in rows) / 2


def test_bad_rewards_name_their_cause(model, here, tmp_path):
    (tmp_path / "own.py").write_text(
        "def short(completions, **_): return [1.0]\n"
        "def needs(completions, solution, **_): return [1.0 for each in completions]\n"
        "def counts(completion_ids, **_): return list(map(len, completion_ids))\n"
        "def picky(completions, **_): return [{'a': 1, 'b': None}.get(each, float('nan')) for each in completions]\n"
        "def get_reward(limit): return short\n"
    )
    data = write_jsonl(tmp_path / "in.jsonl", [{"Question": "q", "answer": "ab", "responses": ["a", "b", "c"]}])

    def score(name, *more, command="eval"):
        own = f"reward.custom_reward_function={{path: {tmp_path}/own.py, name: {name}}}"
        return here(command, own, *more, f"data.{'path' if command == 'eval' else 'train_files'}={data}")

    with pytest.raises(RunError, match="reward custom: returned 1 scores for 3 completions"):
        score("short")
    with pytest.raises(UsageError, match=r"needs completion_ids: .*data\.output_fields"):
        score("counts")
    with pytest.raises(UsageError, match=r"get_reward\(\*\*reward_kwargs\) made no reward: .*'limit'"):
        score("get_reward")
    with pytest.raises(UsageError, match="needs the column 'solution'; the columns are 'Question', 'answer'"):
        score("needs", f"model.path={model}", f"trainer.default_local_dir={tmp_path}/run", command="check")
    rare = write_jsonl(tmp_path / "rare.jsonl", [{"prompt": "q", "solution": "1"}])
    own = [f"model.path={model}", f"trainer.default_local_dir={tmp_path}/run", f"data.val_files={rare}"]
    assert "are in order" in score("needs", *own, command="check").out
    checked = score("counts", f"model.path={model}", f"trainer.default_local_dir={tmp_path}/run", command="check")
    assert "such as 'ab': 2" in checked.out and "TRL gives the model a text prompt as it is" in checked.err
    said = score("picky", f"data.output_path={tmp_path}/out.jsonl").err
    assert read_jsonl(tmp_path / "out.jsonl")[0]["scores"] == [1, None, None] and "no reward applies" in said


def test_only_the_main_reward_says_what_is_right(tmp_path, capfd):
    def right(completions, solution, log_metric):
        log_metric("acc", 0.25)
        return [wanted and float(each == wanted) for each, wanted in zip(completions, solution, strict=True)]

    def tidy(completions):
        return [1.0] * len(completions)

    rows = [{"prompt": "q", "solution": each, "responses": ["a", "b"], "data_source": "maths"} for each in ("a", None)]
    output = [f"data.output_path={tmp_path}/out.jsonl", "data.output_fields=[reward_details]"]
    for sources, more in (("math: {tidy: 1}", output), ("maths: {tidy: 1, right: 1}", [])):
        figures = spmd_rl.evaluate(QUICK, f"reward.sources={{{sources}}}", *more, data=rows, rewards=[right, tidy])
        assert (figures["pass@1/maths"], figures["pass@2/maths"], figures["test_score/maths"]) == (0.5, 1, 1.25)
    assert capfd.readouterr().err.count("the data_source maths gets all rewards") == 1
    details = json.loads(read_jsonl(tmp_path / "out.jsonl")[0]["reward_details"][1])
    assert details == {"right": {"mean_acc": 0.25, "score": 0}, "tidy": {"score": 1}}


@pytest.mark.parametrize("metric", ["acc", "right"])
def test_the_filter_and_gdpo_pass_over_samples_to_which_their_reward_does_not_apply(metric):
    def group(*values):
        metrics = [{} if value is None else {"acc": value, "right": value} for value in values]
        scores = [
            Score(1, None, each | {"tidy": 1}, reward_details={"right": {"score": each.get("acc")}}) for each in metrics
        ]
        return Group(0, Task([]), [], [Trajectory(score=score) for score in scores])

    config = AlgorithmConfig(adv_estimator="gdpo", gdpo_reward_keys=[metric])
    config.filter_groups.enable, config.filter_groups.metric = True, metric
    keeps = group_filter(config, ["right", "tidy"])
    assert keeps(group(0, None, 1)) and not keeps(group(1, None, 1)) and not keeps(group(None, None))
    config.filter_groups.metric = "rihgt"
    (other_skipped := group(1)).trajectories[0].score.reward_details["code"] = {"score": None}
    with pytest.raises(RunError, match="no entry 'rihgt'"):
        group_filter(config, ["right", "code"])(other_skipped)
    estimator = AdvantageEstimator(config, RewardConfig().overlong_buffer, None, ["right", "tidy"])
    assert math.isnan(estimator._part(group(None).trajectories[0].score, metric))


def test_a_resume_sees_a_change_to_the_settings_of_trls_rewards():
    from trl.rewards import get_soft_overlong_punishment

    prints = [InMemory("r", get_soft_overlong_punishment(length, 4)).fingerprint for length in (10, 10, 11)]
    assert prints[0] == prints[1] != prints[2]
