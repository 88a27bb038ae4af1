"""verl's keys: each is mapped to one of ours, ignored as having no meaning here, or refused with the reason.

Names in the tables lack the `actor_rollout_ref.` prefix. A name also covers the keys under it, `*` is any text, and
spaces part several names.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from spmd_rl.config.keys import DEFAULTS, Setting, is_key, keys_under
from spmd_rl.config.schema import ALIASES, LOGGERS
from spmd_rl.config.yaml_text import parse_yaml, plain
from spmd_rl.errors import UsageError

PREFIX = "actor_rollout_ref."
# With one of these a line is verl's, and verl's defaults hold.
_MARKS = "actor_rollout_ref data.response_key data.data_source_key data.reward_model_key"
_NO_BOUND = 100  # batches that dynamic sampling may draw: with none at all, a step could go on for ever
VERL_DEFAULTS: dict[str, Any] = {
    "rollout.n": 1,
    "rollout.multi_turn.max_parallel_calls": 1,
    "rollout.multi_turn.max_tool_response_length": 256,
    "reward.grader": "verl",
    "algorithm.adv_estimator": "gae",
    "algorithm.filter_groups.max_num_gen_batches": _NO_BOUND,
    "data.train_batch_size": 1024,
    "actor.ppo_mini_batch_size": 256,
    "model.enable_gradient_checkpointing": True,
    "trainer.total_epochs": 30,
    "trainer.project_name": "verl_examples",
    "trainer.experiment_name": "gsm8k",
    "trainer.logger": ["console", "wandb"],
    "trainer.save_freq": -1,
    "trainer.max_actor_ckpt_to_keep": None,
}

_BUFFERS = ("reward_model.overlong_buffer", *(f"reward{s}.reward_kwargs.overlong_buffer_cfg" for s in ("", "_model")))
RENAMED = {
    **ALIASES,
    **dict.fromkeys(_BUFFERS, "reward.overlong_buffer"),
    **{
        f"{role}.optim.{old}": f"{role}.grad_clip" for role in ("actor", "critic") for old in ("clip_grad", "grad_clip")
    },
    **{f"{role}.optim.warmup_style": f"{role}.optim.lr_scheduler_type" for role in ("actor", "critic")},
    "custom_reward_function": "reward.custom_reward_function",
    "reward_model.enable": "reward.reward_model.enable",
    "reward_model.model.path": "reward.reward_model.model_path",
    "reward_model.reward_manager": "reward.reward_manager.name",
    "rollout.max_new_tokens": "data.max_response_length",
    "rollout.engine_kwargs.sglang": "rollout.engine_kwargs",
    "rollout.checkpoint_engine.update_weights_bucket_megabytes": "rollout.update_weights_bucket_megabytes",
    "rollout.multi_turn.max_turns": "rollout.multi_turn.max_assistant_turns",
    "data.seed": "trainer.seed",
    "data.trust_remote_code": "model.trust_remote_code",
    "global_profiler.steps": "trainer.profile_steps",
}
# These set keys that the line leaves out.
STAND_INS = {"actor.clip_ratio": ("actor.clip_ratio_low", "actor.clip_ratio_high"), "rollout.seed": ("trainer.seed",)}
_FORMATS = ("dummy_dtensor", "dummy_hf", "dummy_megatron", "dtensor", "hf", "megatron")
VALUES: dict[str, dict[Any, Any]] = {
    "rollout.name": {"vllm": "auto", "trtllm": "auto"},
    "rollout.load_format": dict.fromkeys(_FORMATS),
    "algorithm.adv_estimator": {"grpo_vectorized": "grpo", "rloo_vectorized": "rloo"},
    "algorithm.filter_groups.metric": dict.fromkeys(("reward", "seq_reward", "seq_final_reward"), "score"),
    "algorithm.filter_groups.max_num_gen_batches": {0: _NO_BOUND, -1: _NO_BOUND},
    "*.optim.lr_warmup_steps": {-1: 0},
    "trainer.max_actor_ckpt_to_keep": {0: None, -1: None},
}
# A switch that is off, or that a verl line leaves at this default, turns off the keys beside it.
SWITCHES = {"reward.reward_model.enable": False, "reward.overlong_buffer.enable": True}

# (names, the values that change nothing, why any other is refused). Null always passes. The first match counts.
ONLY: list[tuple[str, tuple[Any, ...], str]] = [
    ("*.strategy", ("fsdp", "fsdp2"), "only FSDP trains here, not Megatron or another back end"),
    ("model_engine", ("dp",), "only FSDP trains here, not Megatron or another back end"),
    ("*.megatron *.veomni *.torchtitan", (), "only FSDP trains here, not Megatron or another back end"),
    ("model.lora.rank critic.model.lora.rank", (0,), "that is Megatron's LoRA; set model.lora_rank"),
    ("model.exclude_modules", (), "name the layers that get adapters in model.target_modules"),
    ("*model.lora_adapter_path", (), "merge the adapter into a model, and name that"),
    ("critic.model.lora_rank", (0,), "the critic trains all of its weights"),
    ("critic.model.override_config", (), "the critic's config is that of its folder"),
    ("model.tokenizer_path *model.hf_config_path data.tokenizer", (), "these files come from the model's folder"),
    ("model.external_lib critic.model.external_lib", (), "a model's own code needs model.trust_remote_code"),
    ("*.qat.enable rollout.quantization", (False,), "nothing is quantised here"),
    ("*model.mtp.enable", (False,), "there is no multi-token prediction"),
    ("rollout.enable_rollout_routing_replay", (False,), "experts' routing is not replayed"),
    ("*.router_replay.mode", ("disabled",), "experts' routing is not replayed"),
    ("*.optim.optimizer", ("AdamW", "adamw"), "the optimizer is torch's AdamW"),
    ("*.optim.override_optimizer_config", (), "the optimizer is torch's AdamW, with eps 1e-8"),
    ("*.optim.num_cycles", (0.5,), "the cosine schedule is half a cycle"),
    ("rollout.over_sample_rate", (0,), "no response is dropped here; see rollout.max_staleness"),
    ("trainer.v1.trainer_mode", ("sync",), "sampling ahead of training is rollout.max_staleness"),
    ("rollout.multi_turn.tool_response_truncate_side", ("middle",), "a long reply loses its middle"),
    ("rollout.multi_turn.num_repeat_rollouts", (), "set rollout.n"),
    ("rollout.agent.default_agent_loop", ("single_turn_agent", "tool_agent"), "use rollout.custom_episode"),
    ("rollout.agent.agent_loop_config_path rollout.agent.custom_async_server", (), "use rollout.custom_episode"),
    ("data.custom_cls data.sampler data.datagen trainer.v1.sampler.custom_sampler", (), "use data.transform"),
    ("data.train_max_samples data.val_max_samples", (-1,), "all rows are used; drop some with data.transform"),
    ("data.reward_fn_key data.data_source_key", ("data_source",), "rename the column with data.transform"),
    ("data.response_key", ("responses",), "rename the column with data.transform"),
    ("data.reward_model_key", ("reward_model",), "set data.answer_key=COLUMN.ground_truth"),
    ("reward.reward_manager.name", ("naive", "dapo", "prime"), "for several samples use reward.custom_group_function"),
    ("reward.reward_manager.module.path reward_model.reward_loop_module_path", (), "use reward.custom_reward_function"),
    ("*sandbox_fusion.url", (), "call the sandbox from reward.custom_reward_function"),
    ("algorithm.use_pf_ppo", (False,), "samples are not reweighted by reward"),
    ("algorithm.rollout_correction.rollout_rs", (), "there is no rejection sampling; rollout_is weights tokens"),
    ("algorithm.rollout_correction.bypass_mode", (False,), "the ratio is always against the trainer's log-probs"),
    ("algorithm.rollout_correction.rollout_is_batch_normalize", (False,), "importance weights are only capped"),
    ("distillation.enabled", (False,), "ours differs: algorithm.adv_estimator=distillation, distillation.teacher_path"),
    ("trainer.val_only", (False,), "`spmd_rl eval` scores a model without training"),
    ("trainer.default_hdfs_dir", (), "checkpoints go only to trainer.default_local_dir"),
    ("trainer.checkpoint_callback_class", (), "no code is called at a checkpoint"),
    ("skip.*.enable rollout.skip_rollout", (False,), "rollouts are never replayed from a file"),
]
# verl's files hold these by default. Typed, they mean media; in the data, those are refused by column.
MEDIA = "data.image_key data.video_key data.audio_key"
# These are refused unless they equal the other key.
TIED = {
    **{f"critic.{name}": f"actor.{name}" for name in ("ppo_mini_batch_size", "ppo_epochs", "loss_agg_mode")},
    **dict.fromkeys(("actor.loss_scale_factor", "critic.loss_scale_factor"), "data.max_response_length"),
    **{f"reward{s}.reward_kwargs.max_resp_len": "data.max_response_length" for s in ("", "_model")},
    "ref.model.path": "model.path",
}
# Free-form keys of ours under which verl puts its own.
IGNORED_INSIDE = "rollout.engine_kwargs.vllm rollout.engine_kwargs.trtllm model.override_config.attn_implementation"
IGNORED_INSIDE += " model.override_config.embd_pdrop model.override_config.resid_pdrop"
IGNORED = {
    "Ray and placement": """hydra ray_kwargs ray_init transfer_queue hybrid_engine nccl_timeout *_target_ *.use_shm
        *.nnodes *.n_gpus_per_node trainer.ray_wait_register_center_timeout trainer.device trainer.use_v1 trainer.v1
        trainer.use_legacy_worker_impl rollout.mode rollout.agent rollout.checkpoint_engine rollout.disaggregation
        rollout.router_config_path rollout.multi_stage_wake_up rollout.layered_summon data.*_workers""",
    "batch sizes and padding, which the token budget replaces": """*micro_batch_size *micro_batch_size_per_gpu
        *use_dynamic_bsz *max_token_len_per_gpu *.use_remove_padding *.pad_to_length actor.use_prefix_grouper
        trainer.balance_batch data.val_batch_size data.gen_batch_size
        algorithm.filter_groups.max_inflight_gen_batches""",
    "layouts: weights are sharded over all ranks, and each rank has a whole engine": """rollout.*_parallel_size
        *.ulysses_sequence_parallel_size actor.fsdp_config critic.fsdp critic.model.fsdp_config
        *.enable_activation_offload""",
    "kernels and engine options": """*.use_liger *.use_fused_kernels *.fused_kernel_options *.tiled_mlp
        *.entropy_from_logits_* *.entropy_checkpointing *.optim.optimizer_impl rollout.cudagraph_capture_sizes
        rollout.enable_chunked_prefill rollout.enable_prefix_caching rollout.scheduling_policy rollout.logprobs_mode
        rollout.full_determinism rollout.skip_tokenizer_init rollout.spaces_between_special_tokens""",
    "logging and profiling": """global_profiler *.profiler trainer.npu_profile trainer.log_val_generations rollout.trace
        rollout.prometheus rollout.disable_log_stats rollout.moe_load_balance_metrics_interval *.calculate_*
        reward.overlong_buffer.log""",
    "settled here": """*.checkpoint trainer.max_critic_ckpt_to_keep trainer.del_local_ckpt_after_load
        trainer.esi_redundant_time *.rollout_n actor.shuffle critic.shuffle *.data_loader_seed data.validation_shuffle
        data.return_* data.*tool*_path *.optim.total_training_steps *.optim.zero_indexed_step ref critic.model
        rollout.val_kwargs.do_sample rollout.multi_turn.use_inference_chat_template reward_model reward.reward_model
        reward.reward_manager""",
    "parts that are off": """*.qat *.mtp *.router_replay model.lora *sandbox_fusion skip distillation algorithm.pf_ppo
        algorithm.rollout_correction.loss_type algorithm.rollout_correction.rollout_rs_threshold
        actor.policy_loss.*_cov_* actor.policy_loss.ppo_kl_coef actor.policy_loss.dro_beta actor.freeze_vision_tower
        rollout.quantization_config_file data.image_patch_size data.mm_processor_kwargs""",
}
_REFERENCE = re.compile(r"\$\{(?:oc\.select:([\w.]+)(?:,\s*([^{}]*))?|(\w+\.[\w.]+))\}")
_DEEPEST_REFERENCE = 8


def native_name(name: str) -> str:
    name = name.removeprefix(PREFIX)
    old = next((old for old in RENAMED if f"{name}.".startswith(f"{old}.")), None)
    return RENAMED[old] + name.removeprefix(old) if old else name


@dataclass
class Translation:
    """Our own keys pass through unchanged, and so do unknown ones."""

    is_verl_line: bool
    settings: list[Setting] = field(default_factory=list)
    defaults: dict[str, Any] = field(default_factory=dict)  # those of verl's that the line leaves to hold
    ignored: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    tied: list[Setting] = field(default_factory=list)

    def ignore(self, keys: list[str]) -> None:
        named = [setting.name for setting in self.settings if _matches(setting.name, " ".join(keys))]
        self.settings = [setting for setting in self.settings if setting.name not in named]
        self.defaults = {name: value for name, value in self.defaults.items() if name not in keys}
        self.ignored += named

    def check_ties(self, values: dict[str, Any]) -> None:
        """`values` are those of our keys, once all is merged."""
        for name, value, _ in self.tied:
            if name == "critic.enable":
                if value != (values["algorithm.adv_estimator"] == "gae"):
                    raise UsageError(f"{name}={value} is refused: there is a critic with gae, and only then")
            elif value != values[TIED[name]] and (values["algorithm.adv_estimator"] == "gae" or "critic" not in name):
                raise UsageError(f"{name}={value} is refused: here it is always {TIED[name]} ({values[TIED[name]]})")
        if self.is_verl_line and values["reward.reward_model.model_path"]:  # noqa: SIM102
            if values["reward.custom_reward_function.path"] and not values["reward.weights"]:
                raise UsageError(
                    "verl lets a reward function call the reward model; here their scores add up. "
                    "If that is meant, give one of them a weight, as in reward.weights.model=1"
                )

    def describe_defaults(self) -> str:
        shown = (f"{name}={'null' if value is None else value}" for name, value in self.defaults.items())
        return f"this is read as a verl line, so verl's defaults hold: {', '.join(shown)}" if self.defaults else ""

    def notice(self) -> str:
        ignored = [f"ignored, as they have no meaning here: {', '.join(self.ignored)}"] * bool(self.ignored)
        return "\n".join(f"note: {line}" for line in (self.describe_defaults(), *self.remarks, *ignored) if line)


def translate(given: list[Setting], command: str) -> Translation:
    result = Translation(is_verl_line=any(_matches(setting.name, _MARKS) for setting in given))
    if result.is_verl_line:
        given = _as_hydra_merges(given)
    switches = {name: default or not result.is_verl_line for name, default in SWITCHES.items()}
    switches |= {native_name(s.name): plain(s.value) for s in given if native_name(s.name) in SWITCHES and _is_set(s)}
    off = " ".join(name.removesuffix(".enable") for name, is_on in switches.items() if not is_on)
    refusals = [f"{s.name}={plain(s.value)} is refused: {why}" for s in given if (why := _refusal(s))]
    if refusals:
        raise UsageError("\n".join(refusals))
    stand_ins, greedy = [], []
    for setting in given:
        name, value = native_name(setting.name), plain(setting.value)
        if name in STAND_INS:
            stand_ins += [Setting(key, value) for key in STAND_INS[name] if value is not None]
        elif name == "rollout.do_sample":
            greedy = [Setting("rollout.temperature", 0)] * (value is False)
        elif name in TIED or name == "critic.enable":
            result.tied += [Setting(name, value)] * (value is not None)
        elif _matches(name, off) or _is_ignored(name):
            result.ignored += [setting.name] * (_is_set(setting) and name not in SWITCHES)
        else:
            result.settings += _mapped(setting, result, command)
    result.settings = [*stand_ins, *result.settings, *greedy]
    if result.is_verl_line:
        named = {setting.name for setting in result.settings}
        sections = {"generate": "rollout", "eval": "rollout reward", "sft": ""}.get(command, "*")
        result.defaults = {n: value for n, value in VERL_DEFAULTS.items() if _matches(n, sections) and n not in named}
    return result


def _matches(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for pattern in patterns.split())


def _is_set(setting: Setting) -> bool:
    return plain(setting.value) not in (None, {}, [], "???")


def _is_ignored(name: str) -> bool:
    if is_key(name) or keys_under(name):
        return _matches(name, IGNORED_INSIDE)
    tables = (MEDIA, *SWITCHES, *IGNORED.values(), *(names for names, _, _ in ONLY))
    return name == PREFIX[:-1] or any(_matches(name, names) for names in tables)


def _refusal(setting: Setting) -> str | None:
    name, value = native_name(setting.name), plain(setting.value)
    if setting.is_typed and _matches(name, MEDIA) and _is_set(setting):
        return "only text is supported, not images, video or audio"
    if not _is_set(setting) or is_key(name) or _matches(name, "*_target_ reward.reward_model reward_model.rollout"):
        return None
    allowed, reason = next(((values, why) for names, values, why in ONLY if _matches(name, names)), ((value,), ""))
    return None if value in allowed else reason


def _mapped(setting: Setting, result: Translation, command: str) -> Iterator[Setting]:
    name, value = native_name(setting.name), setting.value
    is_verls = result.is_verl_line or name != setting.name
    if is_verls and name in DEFAULTS and not _is_set(setting):
        if name not in ("trainer.max_actor_ckpt_to_keep", "data.val_files"):  # elsewhere verl's null is "not given"
            return
    elif name in ("data.train_files", "data.val_files", "data.path", "trainer.logger", "model.target_modules"):
        is_quoted_list = isinstance(value, str) and re.fullmatch(r"\[.*\]", value, re.DOTALL)
        value = parse_yaml(value, name) if is_quoted_list else value
    if name == "data.train_files" and result.is_verl_line and command == "generate":
        name = "data.path"
    if name == "trainer.logger":
        value = _known_loggers(plain(value), result.remarks.append)
    elif name == "rollout.load_format" and result.is_verl_line and value == "dummy":
        value = None
    elif not isinstance(value, list | dict):
        others = next((table for names, table in VALUES.items() if _matches(name, names)), {})
        value = others.get(plain(value), value)
        if name == "rollout.name" and value != setting.value:
            result.remarks.append(f"{setting.name}={setting.value}: our own engine samples instead, SGLang on a GPU")
    yield Setting(name, value)


def _known_loggers(value: Any, remark: Callable[[str], None]) -> list[Any]:
    names = value if isinstance(value, list) else [value] * (value is not None)
    others = [name for name in names if name in ("mlflow", "swanlab", "vemlp_wandb", "clearml", "trackio", "file")]
    if others:
        remark(f"trainer.logger: there is no {' or '.join(others)}, only {', '.join(LOGGERS)} and metrics.jsonl")
    return [name for name in names if name not in others]


def _as_hydra_merges(given: list[Setting]) -> list[Setting]:
    """Each name's last value, with references filled in. Of two names for one key, a default yields to a change."""
    last = {setting.name: setting for setting in given}
    kept = [s for s in given if last[s.name] is s or isinstance(s.value, dict)]
    values = {name: setting.value for name, setting in last.items()}
    kept = [s._replace(value=_resolved(s.value, values)) for s in kept]
    defaults = DEFAULTS | VERL_DEFAULTS
    return sorted(kept, key=lambda s: plain(s.value) != defaults.get(native_name(s.name), {}))


def _resolved(value: Any, values: dict[str, Any], depth: int = 0) -> Any:
    """A reference to a key that the line leaves out is left to OmegaConf, under our name for it."""

    def target(match: re.Match[str]) -> Any:
        name = match[1] or match[3]
        if name in values and depth < _DEEPEST_REFERENCE:
            return _resolved(values[name], values, depth + 1)
        if is_key(native_name(name)) and not match[1]:
            return f"${{{native_name(name)}}}"
        return parse_yaml(match[2] or "null", name) if match[1] else match[0]

    if isinstance(value, list):
        return [_resolved(item, values, depth) for item in value]
    if not isinstance(value, str) or "${" not in value:
        return value
    whole = _REFERENCE.fullmatch(value)
    return target(whole) if whole else _REFERENCE.sub(lambda match: str(target(match)), value)
