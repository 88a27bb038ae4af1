"""The kinds of line in verl's examples: SFT, distillation, rollout correction, images and the other algorithms."""

import pytest

from spmd_rl.config.load import load_config, load_translated
from spmd_rl.config.schema import leaves
from spmd_rl.errors import UsageError
from spmd_rl.reward.grader import score_as_verl
from tests.support.jobs import digit_rows, read_jsonl, small_run, write_jsonl

SHORT = {"A.": "actor_rollout_ref.", "C.": "algorithm.rollout_correction.", "L.": "distillation.distillation_loss."}
SHORT |= {"TEACHER": "distillation.enabled=True T.teacher_model.model_path=big", "T.": "distillation.teacher_models."}
SHORT |= {"ALONE": "distillation.distillation_loss={use_task_rewards:False,use_policy_gradient:True,loss_mode:k1}"}
GRPO = "A.model.path=m data.train_files=d algorithm.adv_estimator=grpo"
SFT = "model.path=m data.train_files=d"


def spelled_out(line):
    for short, long in SHORT.items():
        line = line.replace(short, long)
    return line.split()


def changes(line, base, command):
    """What the line changes in the config, by the last part of each key's name."""
    before, after = (leaves(load_config(spelled_out(each), command)) for each in (base, f"{base} {line}"))
    return {name.rpartition(".")[2]: new for (name, _, old), (*_, new) in zip(before, after, strict=True) if old != new}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "A.actor.policy_loss.loss_mode=sapo +A.actor.policy_loss.tau_pos=0.9 +A.actor.policy_loss.tau_neg=2",
            {"loss_mode": "sapo", "tau_pos": 0.9, "tau_neg": 2},
        ),
        (
            'algorithm.adv_estimator=gdpo +algorithm.gdpo_reward_keys=["a","b"] reward.reward_manager.name=gdpo '
            "algorithm.kl_ctrl.kl_coef=0.01 trainer.experiment_name=x",
            {"adv_estimator": "gdpo", "gdpo_reward_keys": ["a", "b"], "experiment_name": "x"}
            | {"extra_info": {"experiment_name": "x"}},
        ),
        (
            "data.image_key=pictures data.image_patch_size=16 A.model.lora_rank=8 A.model.exclude_modules=.*visual.*",
            {"image_key": "pictures", "lora_rank": 8, "exclude_modules": [".*visual.*"]},
        ),
        (
            "C.rollout_is=token C.rollout_is_threshold=0.5_5.0 C.loss_type=reinforce",
            {"rollout_is": "token", "rollout_is_lower": 0.5, "rollout_is_threshold": 5},
        ),
        (
            "C.bypass_mode=true C.loss_type=reinforce C.rollout_is=sequence C.rollout_is_batch_normalize=true",
            {"bypass_mode": True, "loss_mode": "gpg", "rollout_is": "sequence", "rollout_is_batch_normalize": True},
        ),
        (
            "C.bypass_mode=true C.rollout_is=token C.rollout_rs='token_k1,seq_max_k3' C.rollout_rs_threshold='0.5_2,3'",
            {"bypass_mode": True, "rollout_rs": "token_k1,seq_max_k3", "rollout_rs_threshold": "0.5_2,3"},
        ),
        (
            "A.actor.policy_loss.loss_mode=bypass_mode +A.actor.policy_loss.rollout_correction.bypass_mode=true",
            {"bypass_mode": True},
        ),
        (
            "TEACHER T.teacher_model.inference.name=vllm distillation.nnodes=1 L.topk=8",
            {"teacher_path": "big", "loss_mode": "k3", "use_policy_gradient": False, "distillation_loss_coef": 1},
        ),
        (
            "TEACHER ALONE L.loss_max_clamp=5 L.clip_ratio_high=0.3 A.actor.clip_ratio=0.1 A.actor.use_kl_loss=True",
            {"teacher_path": "big", "loss_mode": "k1", "adv_estimator": "distillation"}
            | {"loss_max_clamp": 5, "clip_ratio_high": 0.3},
        ),
        ("distillation.enabled=False T.teacher_model.model_path=big L.loss_mode=forward_kl_topk", {}),
        ("trainer.resume_from_path=nowhere/", {}),
        (
            "trainer.resume_from_path=there trainer.resume_mode=resume_path",
            {"resume_from_path": "there", "resume_mode": "resume_path"},
        ),
    ],
)
def test_ppo_lines(line, expected):
    assert changes(line, GRPO, "train") == expected


def test_a_checkpoint_of_ours_is_resumed_from_in_any_mode(tmp_path):
    (tmp_path / ".metadata").touch()
    assert changes(f"trainer.resume_from_path={tmp_path}", GRPO, "train") == {"resume_from_path": str(tmp_path)}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("TEACHER +T.a.model_path=one +T.b.model_path=two", "names 2 teachers"),
        ("distillation.enabled=True", "needs distillation.teacher_models.teacher_model.model_path"),
        ("TEACHER L.loss_mode=forward_kl_topk", "only the sampled tokens"),
        ("TEACHER L.use_task_rewards=no", "true or false"),
        ("TEACHER A.rollout.temperature=0.7", "always scores at 1"),
        ("TEACHER L.use_policy_gradient=True A.actor.clip_ratio_high=0.28", "share one loss"),
        ("A.actor.policy_loss.loss_mode=bypass_mode", "needs algorithm.rollout_correction.bypass_mode"),
        ("C.bypass_mode=true C.loss_type=gspo", "ppo_clip or reinforce"),
        ("C.rollout_is=token C.rollout_is_threshold=low_high", "rollout_is_"),
        ("data.custom_cls.path=mine.py", "data.custom_cls.path=mine.py is refused"),
        ("critic.model.lora_adapter_path=a", "all of its weights"),
        ("data.messages_key=messages", "for `spmd_rl sft`"),
    ],
)
def test_refusals(line, message):
    with pytest.raises(UsageError, match=message):
        changes(line, GRPO, "train")


@pytest.mark.parametrize(
    "value", [r'"C:\dir\q"', "[a,{", r'{a:"\d"}', "{a:1,a:2}", "'it's'", "[!!binary a]", "${oc.select:a.b,[}", "[*a]"]
)
@pytest.mark.parametrize("name", ["ray_kwargs.ray_init.x", "A.rollout.engine_kwargs.vllm.x", "A.actor.profiler.tool"])
def test_an_ignored_key_may_hold_anything(name, value):
    config, translation = load_translated([*spelled_out(GRPO), f"+{spelled_out(name)[0]}={value}"], "train")
    assert config == load_config(spelled_out(GRPO)) and translation.ignored


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "optim=fsdp optim.lr=2e-5 optim.betas=[0.9,0.95] optim.clip_grad=0.5 optim.warmup_style=cosine",
            {"lr": 2e-5, "betas": [0.9, 0.95], "grad_clip": 0.5, "lr_scheduler_type": "cosine"},
        ),
        (
            "engine.ulysses_sequence_parallel_size=2 engine.strategy=fsdp2 engine.fsdp_size=4 engine.dtype=bfloat16",
            {"ulysses_sequence_parallel_size": 2, "fsdp_size": 4},
        ),
        (
            "data.messages_key=turns data.max_length=301 data.pad_mode=right data.max_token_len_per_gpu=900",
            {"prompt_key": "turns", "max_prompt_length": 150, "max_response_length": 151}
            | {"ppo_max_token_len_per_gpu": 900},
        ),
        ("data.enable_thinking_default=false", {"apply_chat_template_kwargs": {"enable_thinking": False}}),
        ("data.enable_thinking_default=none checkpoint.save_contents=[model] data.micro_batch_size_per_gpu=4", {}),
        ("trainer.max_ckpt_to_keep=5", {"max_actor_ckpt_to_keep": 5}),
    ],
)
def test_sft_lines(line, expected):
    assert changes(line, f"{SFT} engine=fsdp", "sft") == expected


def test_the_sft_trainers_defaults_hold_only_on_its_lines():
    for mark in ("engine=fsdp", "data.messages_key=messages", "--config-name=sft_trainer_engine"):
        assert changes(mark, SFT, "sft").items() >= {"lr": 1e-3, "train_batch_size": 256, "total_epochs": 4}.items()
    assert changes("model.use_remove_padding=true", SFT, "sft") == {}
    for line in ("engine=megatron", "optim=veomni", "data.tools_key=functions"):
        with pytest.raises(UsageError, match=f"{line} is refused"):
            changes(line, SFT, "sft")


def test_an_sft_line_trains_as_its_native_twin(model, tmp_path, here):
    turns = [[("user", row["question"]), ("assistant", row["answer"])] for row in digit_rows(8)]
    rows = [{"prompt": "0", "messages": [{"role": role, "content": text} for role, text in each]} for each in turns]
    both = [f"model.path={model}", f"data.train_files={write_jsonl(tmp_path / 'rows.jsonl', rows)}"]
    both += ["data.train_batch_size=4", "trainer.total_epochs=1", "trainer.logger=console"]
    theirs = [*both, "engine=fsdp", "optim.lr=1e-2", f"trainer.default_local_dir={tmp_path}/verl"]
    with pytest.raises(UsageError, match="the limit is 5"):
        here("sft", *theirs, "data.max_length=5")
    here("sft", *theirs, "data.max_length=32")
    ours = ["actor.optim.lr=1e-2", "data.prompt_key=messages", "trainer.seed=1"]
    here("sft", *both, *ours, f"trainer.default_local_dir={tmp_path}/ours")
    losses = [[row["train/loss"] for row in read_jsonl(file)] for file in tmp_path.glob("*/metrics.jsonl")]
    assert len(losses[0]) == 2 and losses[0] == pytest.approx(losses[1])


def test_gdpos_manager_tells_a_reward_the_experiments_name(model, digits, tmp_path, here):
    (tmp_path / "own.py").write_text("def score(extra_info, **row): return len(extra_info['experiment_name'])")
    line = ["reward.reward_manager.name=gdpo", "trainer.experiment_name=abc", "trainer.total_training_steps=1"]
    line += [f"custom_reward_function.path={tmp_path}/own.py", "custom_reward_function.name=score"]
    here("train", *small_run(model, digits, tmp_path / "run"), *line)
    assert read_jsonl(tmp_path / "run/metrics.jsonl")[0]["critic/score/mean"] == 3


@pytest.mark.parametrize(
    ("response", "score"),
    [("<think>a</think> \\boxed{3}", 1), ("\\boxed{3}", 0.9), ("<think>a</think> \\boxed{4}", 0.1), ("3", 0)],
)
def test_geometry3k(response, score):
    assert score_as_verl("hiyouga/geometry3k", response, "3", {})["score"] == pytest.approx(score)
