"""Which dotted names are keys, and of what type."""

import difflib
import re
from dataclasses import fields
from typing import Any, NamedTuple, get_origin

from spmd_rl.config.schema import ALIASES, Config, RewardFunctionConfig, leaves

DEFAULTS: dict[str, Any] = {name: value for name, _, value in leaves(Config())}
NAMED_REWARD = re.compile(r"^reward\.functions\.([^.]+)")
_TYPES: dict[str, Any] = {name: definition.type for name, definition, _ in leaves(Config())}
# What TRL's and transformers' settings are called here.
TRL_NAMES = {
    "model_name_or_path": "model.path",
    "dataset_name": "data.train_files",
    "output_dir": "trainer.default_local_dir",
    "run_name": "trainer.experiment_name",
    "report_to": "trainer.logger",
    "num_train_epochs": "trainer.total_epochs",
    "max_steps": "trainer.total_training_steps",
    "save_steps": "trainer.save_freq",
    "save_total_limit": "trainer.max_actor_ckpt_to_keep",
    "eval_steps": "trainer.test_freq",
    "eval_on_start": "trainer.val_before_train",
    "load_best_model_at_end": "trainer.save_best",
    "resume_from_checkpoint": "trainer.resume_from_path",
    "log_completions": "trainer.rollout_data_dir",
    "learning_rate": "actor.optim.lr",
    "lr": "actor.optim.lr",
    "weight_decay": "actor.optim.weight_decay",
    "lr_scheduler_type": "actor.optim.lr_scheduler_type",
    "warmup_steps": "actor.optim.lr_warmup_steps",
    "warmup_ratio": "actor.optim.lr_warmup_steps_ratio",
    "adam_beta1": "actor.optim.betas",
    "adam_beta2": "actor.optim.betas",
    "max_grad_norm": "actor.grad_clip",
    "num_iterations": "actor.ppo_epochs",
    "steps_per_generation": "actor.ppo_mini_batch_size",
    "delta": "actor.clip_ratio_c",
    "beta": "actor.kl_loss_coef",
    "epsilon": "actor.clip_ratio_low",
    "epsilon_high": "actor.clip_ratio_high",
    "loss_type": "actor.loss_agg_mode",
    "importance_sampling_level": "actor.policy_loss.loss_mode",
    "torch_compile": "actor.use_torch_compile",
    "per_device_train_batch_size": "data.train_batch_size",
    "generation_batch_size": "data.train_batch_size",
    "gradient_accumulation_steps": "data.train_batch_size",
    "max_completion_length": "data.max_response_length",
    "max_new_tokens": "data.max_response_length",
    "max_length": "data.max_response_length",
    "shuffle_dataset": "data.shuffle",
    "chat_template_kwargs": "data.apply_chat_template_kwargs",
    "num_generations": "rollout.n",
    "num_generations_eval": "rollout.val_kwargs.n",
    "use_vllm": "rollout.name",
    "vllm_gpu_memory_utilization": "rollout.gpu_memory_utilization",
    "vllm_tensor_parallel_size": "rollout.tensor_model_parallel_size",
    "vllm_importance_sampling_correction": "algorithm.rollout_correction.rollout_is",
    "scale_rewards": "algorithm.norm_adv_by_std_in_grpo",
    "reward_funcs": "reward.custom_reward_function.path",
    "reward_weights": "reward.weights",
    "gradient_checkpointing": "model.enable_gradient_checkpointing",
    "peft_config": "model.lora_rank",
    "lora_r": "model.lora_rank",
    "lora_target_modules": "model.target_modules",
}


class Setting(NamedTuple):
    name: str
    value: Any
    is_typed: bool = False  # given on the command line or in Python, and not in a file


def type_of(name: str) -> Any:
    """Returns a key's type, or None for a name that the schema does not declare."""
    return _TYPES.get(_schema_name(name))


def is_key(name: str) -> bool:
    """True for the schema's keys, and for any name under a key that takes free-form keys."""
    name = _schema_name(name)
    free_form = (known for known, kind in _TYPES.items() if get_origin(kind) is dict)
    return name in _TYPES or any(name.startswith(f"{known}.") for known in free_form)


def keys_under(section: str) -> list[str]:
    like = _schema_name(section)
    return [known.replace(like, section) for known in _TYPES if known.startswith(f"{like}.")]


def nearest_key(name: str) -> str:
    ending = name.split(".")[-1].lower().lstrip("-").replace("-", "_")
    is_misplaced = "." in name and any(other.endswith(f".{ending}") for other in _TYPES)
    if ending in TRL_NAMES and not is_misplaced:
        ours = TRL_NAMES[ending]
        for_critic = ours.replace("actor.", "critic.")
        return for_critic if name.startswith("critic.") and for_critic in _TYPES else ours
    known = [*_TYPES, *ALIASES]
    if entry := NAMED_REWARD.match(name):
        known = [f"{entry[0]}.{definition.name}" for definition in fields(RewardFunctionConfig)]
    same_ending = [other for other in known if other.split(".")[-1] == ending]
    return difflib.get_close_matches(name.lower(), same_ending or known, n=1, cutoff=0)[0]


def _schema_name(name: str) -> str:
    """Each entry of reward.functions has the keys of the custom reward function."""
    return NAMED_REWARD.sub("reward.custom_reward_function", name)
