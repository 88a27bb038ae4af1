"""Refuses values out of range and combinations that make no sense. Needs no model and no data."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from spmd_rl.config.combinations import algorithm_problems, changed_keys, reward_problems
from spmd_rl.config.derived import has_partner, is_multi_turn
from spmd_rl.config.schema import Config, RewardFunctionConfig, RolloutConfig, leaves
from spmd_rl.config.tasks import task_problems
from spmd_rl.errors import UsageError
from spmd_rl.storage import is_url
from spmd_rl.text import LOST_BACKSLASH

_PLACEMENT_ARGUMENTS = {"tp_size", "pp_size", "nnodes", "node_rank", "dist_init_addr", "base_gpu_id"}
_CONTROL = re.compile(rf"[\x00-\x08\x0b\x0c\x0e-\x1f]|[\x85\u2028\u2029](?=[a-z])|{LOST_BACKSLASH.pattern}")
_NOT_IN_SFT = (
    *(
        "rollout.temperature",
        "rollout.ranks",
        "rollout.enable_rollout_routing_replay",
        "algorithm.",
        "actor.policy_loss",
        "actor.custom_loss",
    ),
    *("actor.ppo_epochs", "actor.ppo_mini_batch_size", "actor.use_kl_loss", "actor.entropy_coeff"),
)


def check_config(config: Config, command: str) -> None:
    problems = [
        f"{name} {problem}, not {item!r}"
        for name, definition, value in leaves(config)
        for item in (value if isinstance(value, list) else [value])
        if item is not None and (problem := _broken_rule(item, definition.metadata))
    ]
    for name, _, value in leaves(config):
        problems += _control_characters(name, value)
    if not problems:
        problems += [*_shared_problems(config), *_turn_problems(config.rollout), *reward_problems(config)]
        problems += (_offline_problems if command in ("generate", "eval") else _train_problems)(config, command)
        problems += _supervised_problems(config, command) if command in ("sft", "dpo") else ()
        problems += _other_commands_keys(config, command)
    if problems:
        raise UsageError("\n".join(problems))


def _broken_rule(value: Any, rules: Mapping[str, Any]) -> str | None:
    if isinstance(value, float) and not math.isfinite(value):
        return "must be a finite number"
    if value == "":
        return "must not be empty"
    if "choices" in rules and value not in rules["choices"]:
        return f"must be one of {', '.join(rules['choices'])}"
    if "least" in rules and value < rules["least"]:
        return f"must be at least {rules['least']}"
    if "above" in rules and value <= rules["above"]:
        return f"must be above {rules['above']}"
    if "most" in rules and value > rules["most"]:
        return f"must be at most {rules['most']}"
    return None


def _control_characters(name: str, value: Any) -> Iterator[str]:
    """Finds what is left of LaTeX that was written between double quotes. A template may hold no other either."""
    if isinstance(value, RewardFunctionConfig):
        value = vars(value)
    if isinstance(value, dict):
        for inner, item in value.items():
            yield from _control_characters(f"{name}.{inner}", item)
    elif isinstance(value, list):
        for item in value:
            yield from _control_characters(name, item)
    elif isinstance(value, str) and (
        found := (_CONTROL if name.endswith("_template") else LOST_BACKSLASH).search(value)
    ):
        yield (
            f"{name} holds a control character, at {value[found.start() :][:12]!r}. Between double quotes a backslash "
            "begins an escape: use single quotes in YAML, or a raw string in Python"
        )


def _shared_problems(config: Config) -> Iterator[str]:
    template = config.data.prompt_template
    if template is not None and "{prompt}" not in template:
        yield "data.prompt_template must contain {prompt}, where the prompt goes"
    has_chat = is_multi_turn(config.rollout) or config.data.apply_chat_template_kwargs
    if config.data.apply_chat_template is False and has_chat:
        yield "episodes of several turns and data.apply_chat_template_kwargs need data.apply_chat_template=true"
    if config.rollout.ignore_eos and config.rollout.stop_token_ids:
        yield "rollout.ignore_eos turns off every stop token, so rollout.stop_token_ids would do nothing"
    if config.rollout.name == "hf" and config.rollout.tensor_model_parallel_size > 1:
        yield "rollout.tensor_model_parallel_size needs SGLang: the hf engine runs on one rank"
    for name in _PLACEMENT_ARGUMENTS.intersection(config.rollout.engine_kwargs):
        yield f"rollout.engine_kwargs.{name} follows from the ranks: set rollout.tensor_model_parallel_size instead"
    changed = changed_keys(config)
    for name in changed:
        section, _, last = name.rpartition(".")
        if last in ("name", "reward_kwargs", "kwargs") and section != "rollout" and f"{section}.path" not in changed:
            yield f"{section} has {'a name' if last == 'name' else last}, but no path"


def _turn_problems(rollout: RolloutConfig) -> Iterator[str]:
    turns = rollout.multi_turn
    if has_partner(rollout) and not turns.enable:
        yield "tools and interactions need rollout.multi_turn.enable=true"
    if turns.enable and rollout.custom_episode.path:
        yield "rollout.custom_episode replaces the loop of rollout.multi_turn: set only one of them"
    if turns.enable and rollout.ignore_eos:
        yield "with rollout.ignore_eos no turn would end, so rollout.multi_turn would do nothing"


def _other_commands_keys(config: Config, command: str) -> Iterator[str]:
    if config.data.min_score is not None and command != "sft":
        yield f"data.min_score is for sft, not {command}"
    if (config.dpo.beta is None) == (command == "dpo"):
        yield "dpo.beta must be a number" if command == "dpo" else f"dpo.beta is for dpo, not {command}"
    if command == "dpo" and config.model.lora_adapter_path:
        yield "dpo's reference would lack the adapter of model.lora_adapter_path: give the merged model as model.path"
    if command == "dpo" and config.actor.loss_agg_mode != "token-mean":
        yield "actor.loss_agg_mode has no place in dpo, whose loss is a mean over pairs"


def _supervised_problems(config: Config, command: str) -> Iterator[str]:
    if config.data.truncation in ("left", "middle"):
        yield f"{command} can cut a conversation only at its end: data.truncation=right"
    for name in changed_keys(config):
        if name.startswith(_NOT_IN_SFT):
            yield f"{name} has no place in {command}; leave it at its default"


def _train_problems(config: Config, command: str) -> Iterator[str]:
    if not config.model.path:
        yield "model.path is required: a Hugging Face model's folder or name"
    if not (config.data.train_files or config.data.source.path) and command != "check":
        yield "data.train_files is required: the prompts to train on"
    yield from task_problems(config, command)
    yield from _train_sampling_problems(config.rollout)
    yield from _update_problems(config)
    yield from algorithm_problems(config)
    yield from _run_problems(config)


def _train_sampling_problems(rollout: RolloutConfig) -> Iterator[str]:
    if rollout.temperature == 0:
        yield "rollout.temperature must be above 0 in train: greedy samples are all alike, and teach nothing"
    if rollout.val_kwargs.temperature == 0 and rollout.val_kwargs.n > 1:
        yield "rollout.val_kwargs.n above 1 needs rollout.val_kwargs.temperature above 0"
    for name, neutral in (("presence_penalty", 0), ("frequency_penalty", 0), ("repetition_penalty", 1)):
        if getattr(rollout, name) != neutral:
            yield f"rollout.{name} is refused in train: the sampler's log-probs would not be the policy's"


def _update_problems(config: Config) -> Iterator[str]:
    actor = config.actor
    batch = config.data.train_batch_size
    if batch % (actor.ppo_mini_batch_size or batch):
        yield f"actor.ppo_mini_batch_size ({actor.ppo_mini_batch_size}) must divide data.train_batch_size ({batch})"
    for section, optim in (("actor.optim", actor.optim), ("critic.optim", config.critic.optim)):
        if len(optim.betas) != 2 or max(optim.betas) >= 1:
            yield f"{section}.betas must be two numbers below 1, not {optim.betas}"
        if optim.lr_warmup_steps and optim.lr_warmup_steps_ratio:
            yield f"set only one of {section}.lr_warmup_steps and {section}.lr_warmup_steps_ratio"


def _run_problems(config: Config) -> Iterator[str]:
    trainer = config.trainer
    if trainer.save_best and not config.data.val_files:
        yield "trainer.save_best needs data.val_files"
    if trainer.resume_mode == "resume_path" and not trainer.resume_from_path:
        yield "trainer.resume_mode=resume_path needs trainer.resume_from_path"
    if trainer.resume_mode == "disable" and trainer.resume_from_path:
        yield "trainer.resume_mode=disable contradicts trainer.resume_from_path"
    for name in ("default_local_dir", "resume_from_path", "rollout_data_dir", "validation_data_dir"):
        if is_url(getattr(trainer, name) or ""):
            yield f"trainer.{name} must be a folder that every rank has mounted, not a URL"
    if trainer.rollout_data_dir and trainer.rollout_data_dir == trainer.validation_data_dir:
        yield "trainer.rollout_data_dir and trainer.validation_data_dir must differ: both get {step}.jsonl"


def _offline_problems(config: Config, command: str) -> Iterator[str]:
    data = config.data
    rollout = config.rollout
    if rollout.renormalize:
        yield f"rollout.renormalize is for train: in {command}, log-probs are before top-p and top-k"
    if not (data.path or (command == "eval" and data.val_files)):
        yield "data.path is required: the prompt files"
    if command == "generate" and not config.model.path:
        yield "model.path is required: a Hugging Face model's folder or name"
    if command == "generate" and not data.output_path:
        yield "data.output_path is required: a .parquet or .jsonl file"
    if data.output_path and not data.output_path.lower().endswith((".parquet", ".jsonl")):
        yield f"data.output_path must end in .parquet or .jsonl, not {data.output_path!r}"
    if rollout.temperature == 0 and rollout.n > 1:
        yield f"rollout.temperature=0 with rollout.n={rollout.n} would give the same response each time"
    if (rollout.load_format or "").startswith("dummy"):
        yield f"rollout.load_format={rollout.load_format} would sample from random weights in {command}"
