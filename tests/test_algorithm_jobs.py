"""Whole runs of the algorithms: learning, resuming, dynamic sampling, and users' own functions."""

import json
import re
import statistics

import pytest

from spmd_rl.config.load import load_config
from spmd_rl.errors import NothingToLearn, RunError, Stopped, UsageError
from tests.support.jobs import (
    ROOT,
    job_on,
    largest_difference,
    on_ranks,
    read_jsonl,
    read_samples,
    small_run,
    steps_logged,
    stopping_at,
    write_jsonl,
)
from tests.support.models import make_model, make_tokenizer, plain_greedy, plain_log_probs, plain_model
from tests.support.next_digit import EXAMPLES, NextDigit, rewards
from tests.support.rewards import checksum

PPO = [
    *("algorithm.adv_estimator=gae", "algorithm.lam=0.9", "critic.optim.lr=1e-3", "trainer.critic_warmup=2"),
    *("algorithm.use_kl_in_reward=true", "algorithm.kl_ctrl={type: adaptive, kl_coef: 0.1, horizon: 16}"),
    *("trainer.total_training_steps=4", "trainer.snapshot_freq=1"),
]


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return NextDigit(tmp_path_factory.mktemp("task"))


def groups_of(folder, step):
    samples = read_samples(folder / f"all/{step}.jsonl")
    return {uid: [s for s in samples if s["uid"] == uid] for uid in dict.fromkeys(s["uid"] for s in samples)}


def train_each(ranks, commands):
    for arguments in commands:
        job_on(ranks, "train", [*arguments, "reward.num_workers=1"])


@pytest.mark.parametrize("example", EXAMPLES)
def test_each_example_raises_reward(task, here, tmp_path, example):
    load_config([str(ROOT / "examples/gsm8k.yaml"), str(ROOT / f"examples/{example}.yaml")])
    here("train", *task.settings(example, tmp_path, steps=14))
    curve = rewards(tmp_path)
    assert curve[0] < 0.35 and statistics.mean(curve[-3:]) > 0.55


def test_ppo_warms_its_critic_up_and_resumes_exactly(model, digits, here, tmp_path):
    whole, broken, plain = (tmp_path / name for name in ("whole", "broken", "plain"))
    here("train", *small_run(model, digits, whole), *PPO)
    assert (
        largest_difference(whole / "snapshots/step_1", model)
        == 0
        < largest_difference(whole / "snapshots/step_2", model)
    )
    rows = read_jsonl(whole / "metrics.jsonl")
    assert rows[0]["rollout/logprob_gap"] < 1e-4 and rows[0]["critic/values/mean"] == 0 < rows[1]["critic/values/mean"]
    assert [row["actor/reward_kl_penalty_coeff"] for row in rows[:3]] == pytest.approx([0.1, 0.08, 0.064])
    with pytest.raises(Stopped):
        here("train", *small_run(model, digits, broken), *PPO, episode=stopping_at(8))
    here("train", *small_run(model, digits, broken), *PPO)
    assert largest_difference(whole / "model", broken / "model") == 0

    other = f"critic.model.path={make_model(tmp_path / 'other', hidden_size=16)}"
    with pytest.raises(UsageError, match=r"another architecture.*critic\.model"):
        here("check", *small_run(model, digits, whole), *PPO, other, "trainer.resume_mode=force")
    here("train", *small_run(model, digits, plain), "trainer.total_training_steps=1")
    assert "a new one starts" in here("train", *small_run(model, digits, plain), *PPO, "trainer.resume_mode=force").err


def test_dynamic_sampling_and_a_resumed_critic_do_not_depend_on_the_ranks(task, model, digits, here, tmp_path):
    def sampling(name, *more):
        own = ["rollout.n=3", "data.train_batch_size=6", f"trainer.rollout_data_dir={tmp_path / name}/all", *more]
        return [*task.settings("dr_grpo", tmp_path / name, steps=3), "algorithm.filter_groups.enable=true", *own]

    ppo = {name: [*small_run(model, digits, tmp_path / name), *PPO] for name in ("ppo-whole", "ppo-moved")}
    here("train", *ppo["ppo-whole"])
    with pytest.raises(Stopped):
        here("train", *ppo["ppo-moved"], episode=stopping_at(8))
    here("train", *sampling("one"))
    on_ranks(2, train_each, [sampling("two"), sampling("stale", "rollout.max_staleness=1"), ppo["ppo-moved"]])

    assert largest_difference(tmp_path / "ppo-whole/model", tmp_path / "ppo-moved/model") < 1e-4
    steps = {name: [groups_of(tmp_path / name, step) for step in (1, 2, 3)] for name in ("one", "two", "stale")}
    assert steps["one"] == steps["two"]
    for groups in (*steps["one"], *steps["stale"]):
        assert [{sample["score"] for sample in group} for group in groups.values()] == [{0, 1}] * 6
    assert len({uid for groups in steps["stale"] for uid in groups}) == 18
    assert max(row["rollout/staleness/max"] for row in read_jsonl(tmp_path / "stale/metrics.jsonl")) <= 1

    # A draw's samples do not depend on the filter, so a plain run shows which ones should have passed.
    here("train", *sampling("plain", "algorithm.filter_groups.enable=false", "data.train_batch_size=30"))
    mixed = [uid for uid, group in groups_of(tmp_path / "plain", 1).items() if len({s["score"] for s in group}) > 1]
    assert list(steps["one"][0]) == mixed[:6] != list(range(6))
    assert read_jsonl(tmp_path / "two/metrics.jsonl")[0]["filter/dropped"] == pytest.approx(1 - 6 / (mixed[5] + 1))


def test_dynamic_sampling_is_bounded_and_saves_when_nothing_passes(model, here, tmp_path):
    rows = [{"question": "1", "answer": "1", "extra_info": {"keep": number == 2}} for number in range(30)]
    (tmp_path / "keep.py").write_text("def keep_group(scores, responses, extra_info): return extra_info['keep']")
    settings = [*small_run(model, write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "run"), "data.shuffle=false"]
    settings += ["algorithm.filter_groups={enable: true, max_num_gen_batches: 2}"]
    with pytest.raises(NothingToLearn, match="no group passed the filter in 2 batches"):
        here("train", *settings, f"algorithm.custom_filter.path={tmp_path}/keep.py")
    assert {sample["uid"] for sample in read_jsonl(tmp_path / "run/samples/1.jsonl")} == {2}
    assert json.loads((tmp_path / "run/checkpoints/step_1/checkpoint.json").read_text())["state"]["draws"] == 16
    with pytest.raises(RunError, match="a reward has no entry 'accuracy', only score"):
        here("train", *settings, "algorithm.filter_groups.metric=accuracy", "trainer.resume_mode=disable")


def test_remax_compares_with_the_greedy_response(model, digits, here, tmp_path):
    own = ["algorithm.adv_estimator=remax", "actor.loss_agg_mode=seq-mean-token-mean", "rollout.ignore_eos=true"]
    own += ["trainer.total_training_steps=1", f"trainer.rollout_data_dir={tmp_path}/all"]
    here("train", *small_run(model, digits, tmp_path), *own)
    start, tokenizer, gains = plain_model(model), make_tokenizer(), []
    for group in groups_of(tmp_path, 1).values():
        greedy = [token for token in plain_greedy(start, group[0]["prompt_ids"], 8) if token < len(tokenizer)]
        baseline = checksum(
            "", tokenizer.decode(greedy, skip_special_tokens=True, clean_up_tokenization_spaces=False), 0, 0
        )
        gains += [sample["score"] - baseline for sample in group]
    [row] = read_jsonl(tmp_path / "metrics.jsonl")
    assert len(gains) == 16 and row["actor/pg_loss"] == pytest.approx(-statistics.mean(gains), abs=1e-6)


def test_the_overlong_penalty_follows_the_room_that_a_response_has(model, digits, here, tmp_path):
    own = ["rollout.max_model_len=9", "reward.overlong_buffer.len=4"]
    own += ["algorithm.adv_estimator=rloo", "rollout.n=1", "rollout.ignore_eos=true", "trainer.total_training_steps=1"]
    here("train", *small_run(model, digits, tmp_path), *own)
    [row] = read_jsonl(tmp_path / "metrics.jsonl")
    assert row["response_length/mean"] == 5 and row["actor/pg_loss"] == pytest.approx(1 - row["critic/score/mean"])


def test_distillation_needs_no_answers_but_the_same_tokenizer(model, here, tmp_path):
    teacher, data = (
        make_model(tmp_path / "teacher", "qwen3", seed=1),
        write_jsonl(tmp_path / "d.jsonl", [{"prompt": "1"}]),
    )
    settings = [
        *small_run(model, data, tmp_path / "run"),
        "reward.custom_reward_function={path: null, name: compute_score}",
    ]
    settings += ["algorithm.adv_estimator=distillation", f"distillation.teacher_path={teacher}"]
    here("train", *settings, f"trainer.rollout_data_dir={tmp_path}/all")
    gaps = []
    for sample in read_jsonl(tmp_path / "all/1.jsonl"):
        ids = sample["response_ids"]
        rated = plain_log_probs(plain_model(teacher), sample["prompt_ids"], ids)[range(len(ids)), ids].tolist()
        gaps += [ours - theirs for ours, theirs in zip(sample["log_probs"], rated, strict=True)]
    assert read_jsonl(tmp_path / "run/metrics.jsonl")[0]["distillation/kl"] == pytest.approx(
        statistics.mean(gaps), abs=1e-4
    )

    make_model(teacher, "qwen3", seed=2)
    with pytest.raises(UsageError, match=r"content of distillation\.teacher_path"):
        here("check", *settings)
    for changes, message in (
        ({"vocab_size": 60}, "smaller vocab_size"),
        ({"max_position_embeddings": 9}, "9 positions"),
    ):
        make_model(teacher, "qwen3", **changes)
        with pytest.raises(UsageError, match=message):
            here("check", *settings)
    file = tmp_path / "teacher/tokenizer.json"
    file.write_text(file.read_text().replace('"z":', '"Z":'))
    with pytest.raises(UsageError, match=r"distillation\.teacher_path: .* another tokenizer .* id 40 is not 'z'"):
        here("check", *settings)


def test_the_manuals_own_functions_are_used(model, digits, here, tmp_path):
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/algorithms.md").read_text(), re.S)
    (tmp_path / "own.py").write_text(code)
    settings = [f"{key}={tmp_path}/own.py" for key in re.findall(r"# (\S+)", code)]
    settings += ["algorithm.filter_groups.enable=true", "trainer.total_training_steps=1"]
    here("train", *small_run(model, digits, tmp_path), *settings, f"trainer.rollout_data_dir={tmp_path}/all")
    samples, losses = read_jsonl(tmp_path / "all/1.jsonl"), []
    for group in (samples[start : start + 4] for start in range(0, 16, 4)):
        scores, shortest = [sample["score"] for sample in group], min(len(sample["output"]) for sample in group)
        assert max(scores) - min(scores) > 0.3
        assert [score >= 1 for score in scores] == [len(sample["output"]) == shortest for sample in group]
        losses += [-(s["score"] - statistics.median_low(scores)) * each for s in group for each in s["log_probs"]]
    assert read_jsonl(tmp_path / "metrics.jsonl")[0]["actor/pg_loss"] == pytest.approx(
        statistics.mean(losses), abs=1e-4
    )


@pytest.mark.parametrize(
    ("key", "code", "message"),
    [
        ("algorithm.custom_advantage", "f = lambda scores: scores", "called with the keywords rewards, lengths"),
        ("algorithm.custom_advantage", "f = lambda rewards, lengths: None", "a number per reward, here 4, not None"),
        ("algorithm.custom_advantage", "f = lambda rewards, lengths: rewards / 0", "gave .*inf"),
        ("actor.custom_loss", "f = lambda log_probs, **_: log_probs.mean()", "a number per token"),
        ("actor.custom_loss", "f = lambda old_log_probs, **_: old_log_probs", "no gradient"),
        ("reward.custom_group_function", "f = lambda **_: [1]", "not a list of 4 scores"),
    ],
)
def test_a_wrong_function_is_named(model, digits, here, tmp_path, key, code, message):
    (tmp_path / "own.py").write_text(code)
    with pytest.raises((UsageError, RunError), match=message):
        here("train", *small_run(model, digits, tmp_path), f"{key}.path={tmp_path}/own.py", f"{key}.name=f")
    assert not steps_logged(tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("critic.optim.lr=1", "only algorithm.adv_estimator=gae has a critic"),
        ("trainer.critic_warmup=3", "has a critic"),
        ("algorithm.gamma=0.9 algorithm.adv_estimator=remax", "only gae and reinforce_plus_plus discount"),
        ("algorithm.adv_estimator=distillation", "needs distillation.teacher_path"),
        ("distillation.teacher_path=t", "needs algorithm.adv_estimator=distillation"),
        ("algorithm.adv_estimator=distillation algorithm.use_kl_in_reward=true", "does not train on the reward"),
        ("algorithm.filter_groups.enable=true rollout.n=1", "a group of one"),
        ("algorithm.custom_filter.path=f", "needs algorithm.filter_groups.enable"),
        ("algorithm.custom_advantage.path=f algorithm.adv_estimator=gae", "custom_advantage replaces it"),
        ("actor.custom_loss.name=f", "actor.custom_loss has a name, but no path"),
        ("algorithm.kl_ctrl.type=adaptive", "needs algorithm.use_kl_in_reward"),
        ("algorithm.kl_ctrl.type=adaptive algorithm.kl_ctrl.horizon=50", "must be above 51.2"),
        ("reward.overlong_buffer.len=513", "at most data.max_response_length"),
        ("actor.kl_loss_coef=0.1", "needs actor.use_kl_loss"),
        ("algorithm.kl_ctrl.kl_coef=0.1", "needs algorithm.use_kl_in_reward"),
        ("algorithm.adv_estimator=distillation algorithm.filter_groups.enable=true", "would drop groups"),
        ("reward.weights.grader=0", "all 0"),
        ("model.lora_alpha=8", "model.lora_rank is 0"),
        ("reward.weights.modl=2", "no such reward. In use: grader"),
        ("reward.weights.grader=high", "reward.weights.grader"),
        ("reward.weights={grader:[1]}", "reward.weights.grader must be a finite number"),
        ("reward.functions.model.path=f", "are taken"),
        ("reward.functions.style.name=f", "reward.functions.style needs a path"),
        ("reward.functions.style.pth=f", "Did you mean reward.functions.style.path"),
    ],
)
def test_senseless_combinations_are_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        load_config(["model.path=m", "data.train_files=d", *settings.split()])
