"""verl's keys: each is mapped to one of ours, ignored as having no meaning here, or refused with the reason.

Names in the tables lack the `actor_rollout_ref.` prefix. A name also covers the keys under it, `*` is any text, and
spaces part several names.
"""

import re
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from spmd_rl.config.combinations import idle_keys
from spmd_rl.config.keys import DEFAULTS, Setting, is_key, keys_under
from spmd_rl.config.schema import ALIASES, LOGGERS, Config, leaves
from spmd_rl.config.yaml_text import parse_yaml, plain
from spmd_rl.errors import UsageError

PREFIX = "actor_rollout_ref."
# With one of these a line is verl's, and verl's defaults hold.
_MARKS = "actor_rollout_ref data.response_key data.data_source_key data.reward_model_key"
# verl's own config files need not be here. Each stands for what marks a line as verl's, or gets it refused.
VERL_FILES: dict[str, dict[str, Any]] = {
    **{name: {"actor_rollout_ref": None} for name in ("ppo_trainer", "_generated_ppo_trainer", "evaluation")},
    "generation": {},
    "ppo_megatron_trainer": {"model_engine": "megatron"},
}
_DEFAULTS_BY_COMMAND = {"generate": "rollout", "eval": "rollout reward", "sft": ""}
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

_BUFFERS = (
    *("reward_model.overlong_buffer", "custom_reward_function.overlong_buffer"),
    *("reward.reward_kwargs.overlong_buffer_cfg", "reward_model.reward_kwargs.overlong_buffer_cfg"),
)
RENAMED = {
    **ALIASES,
    **dict.fromkeys(_BUFFERS, "reward.overlong_buffer"),
    **{
        f"{role}.optim.{old}": f"{role}.grad_clip" for role in ("actor", "critic") for old in ("clip_grad", "grad_clip")
    },
    **{f"{role}.optim.warmup_style": f"{role}.optim.lr_scheduler_type" for role in ("actor", "critic")},
    **{
        f"critic.{old}.{kind}_offload": f"critic.fsdp_config.{kind}_offload"
        for old in ("fsdp", "model.fsdp_config")
        for kind in ("param", "optimizer")
    },
    "actor.fsdp_config.ulysses_sequence_parallel_size": "actor.ulysses_sequence_parallel_size",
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
# With these values, they set another key whatever the line says.
IMPLIED = {
    ("rollout.do_sample", False): ("rollout.temperature", 0),
    ("rollout.agent.default_agent_loop", "tool_agent"): ("rollout.multi_turn.enable", True),
}
_LISTS = "data.train_files data.val_files data.path trainer.logger model.target_modules"  # which may come in quotes
_EMPTY_COUNTS = "trainer.max_actor_ckpt_to_keep trainer.logger data.val_files"  # elsewhere null is "not given"
_OTHER_LOGGERS = ("mlflow", "swanlab", "vemlp_wandb", "clearml", "trackio", "rl_insight", "file")
_FORMATS = ("dummy_dtensor", "dummy_hf", "dummy_megatron", "dtensor", "hf", "megatron")
VALUES: dict[str, dict[Any, Any]] = {
    "rollout.name": {"vllm": "auto", "trtllm": "auto", "sglang_async": "sglang"},
    "rollout.multi_turn.format": {"qwen": "hermes", "qwen25": "hermes"},
    "trainer.logger": {"tracking": "wandb"},
    "trainer.resume_from_path": {False: None, "False": None},
    "rollout.load_format": dict.fromkeys(_FORMATS),
    "algorithm.adv_estimator": {"grpo_vectorized": "grpo", "rloo_vectorized": "rloo"},
    "algorithm.filter_groups.metric": dict.fromkeys(("reward", "seq_reward", "seq_final_reward"), "score"),
    "algorithm.filter_groups.max_num_gen_batches": {0: _NO_BOUND, -1: _NO_BOUND},
    "*.optim.lr_warmup_steps": {-1: 0},
    "trainer.max_actor_ckpt_to_keep": {0: None, -1: None},
}
# A switch that is off, or that a verl line leaves at this default, turns off the keys beside it.
SWITCHES = {"reward.reward_model.enable": False, "reward.overlong_buffer.enable": True}

_ONLY_FSDP = "only FSDP trains here, not Megatron or another back end"
# (names, the values that change nothing, why any other is refused). Null always passes. The first match counts.
ONLY: list[tuple[str, tuple[Any, ...], str]] = [
    ("*.strategy model_engine *.megatron *.veomni *.torchtitan", ("fsdp", "fsdp2", "dp"), _ONLY_FSDP),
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
    ("*.optim.override_optimizer_config", (1e-8,), "the optimizer is torch's AdamW, with eps 1e-8"),
    ("*.optim.num_cycles", (0.5,), "the cosine schedule is half a cycle"),
    ("rollout.over_sample_rate", (0,), "no response is dropped here; see rollout.max_staleness"),
    ("trainer.v1.trainer_mode", ("sync",), "sampling ahead of training is rollout.max_staleness"),
    ("rollout.multi_turn.tool_response_truncate_side", ("middle",), "a long reply loses its middle"),
    ("rollout.multi_turn.num_repeat_rollouts", (), "set rollout.n"),
    ("rollout.agent.default_agent_loop", ("single_turn_agent", "tool_agent"), "use rollout.custom_episode"),
    ("rollout.agent.agent_loop_config_path rollout.agent.custom_async_server", (), "use rollout.custom_episode"),
    ("data.custom_cls.path data.sampler.class_path data.datagen.path *.custom_sampler.path", (), "use data.transform"),
    ("rollout.use_fire_sampling", (False,), "there is no FIRE sampling"),
    ("actor.use_token_level_loss", (True,), "set actor.loss_agg_mode"),
    ("actor.tis_imp_ratio_cap algorithm.rollout_is*", (-1, False), "set algorithm.rollout_correction.rollout_is"),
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
IGNORED = (
    # Ray and placement
    """hydra hydra/* ray_kwargs ray_init transfer_queue hybrid_engine nccl_timeout *_target_ *.use_shm *.nnodes
    *.n_gpus_per_node trainer.ray_wait_register_center_timeout trainer.device trainer.use_v1 trainer.v1
    trainer.use_legacy_worker_impl rollout.mode rollout.agent rollout.checkpoint_engine rollout.disaggregation
    rollout.router_config_path rollout.multi_stage_wake_up rollout.layered_summon data.*_workers""",
    # Batch sizes and padding, which the token budget replaces
    """*micro_batch_size *micro_batch_size_per_gpu *use_dynamic_bsz *max_token_len_per_gpu *.use_remove_padding
    *.pad_to_length* actor.use_prefix_grouper trainer.balance_batch data.val_batch_size data.gen_batch_size
    algorithm.filter_groups.max_inflight_gen_batches""",
    # Layouts that we lack; and those of other models, which follow the actor's
    """rollout.*_parallel_size *.ulysses_sequence_parallel_size critic.fsdp critic.model.fsdp_config
    *.enable_activation_offload* *.param_offload *.grad_offload *.offload_policy *.fsdp_size *.wrap_policy
    *.reshard_after_forward *.forward_prefetch *.forward_only *.use_orig_params *.use_no_sync_* *.turbo_config""",
    # Kernels, precision and engine options
    """*.use_liger *.use_fused_kernels *.fused_kernel_options *.tiled_mlp *.entropy_from_logits_*
    *.entropy_checkpointing *.optim.optimizer_impl *.full_determinism *.fsdp_config.*dtype *.mixed_precision
    *.fsdp_config.use_torch_compile *.fsdp_config.seed rollout.cudagraph_capture_sizes rollout.enable_chunked_prefill
    rollout.enable_prefix_caching rollout.enable_sleep_mode rollout.scheduling_policy rollout.logprobs_mode
    rollout.skip_tokenizer_init rollout.spaces_between_special_tokens rollout.do_sample rollout.val_kwargs.do_sample""",
    # Logging, profiling and checkpoints
    """global_profiler *.profiler trainer.npu_profile trainer.*val_generations* rollout.trace rollout.prometheus
    rollout.disable_log_stats rollout.moe_load_balance_metrics_interval *.calculate_* reward.overlong_buffer.log
    *.checkpoint trainer.max_critic_ckpt_to_keep trainer.del_local_ckpt_after_load trainer.esi_redundant_time
    trainer.remove_previous_ckpt_in_save""",
    # Follow from other keys, or are fixed here
    """*.rollout_n actor.shuffle critic.shuffle *.data_loader_seed data.validation_shuffle data.return_*
    data.*tool*_path *.optim.total_training_steps *.optim.zero_indexed_step ref reward_model reward.reward_manager
    reward.reward_model.rollout reward.reward_model.enable_resource_pool rollout.multi_turn.use_inference_chat_template
    critic.model.tokenizer_path critic.model.trust_remote_code critic.model.custom_chat_template
    critic.model.enable_gradient_checkpointing""",
    # Details of what ONLY keeps turned off
    """*.qat *.mtp *.router_replay *model.lora critic.model.lora_alpha critic.model.*_modules *sandbox_fusion skip
    distillation.distillation_loss distillation.teacher_model* distillation.teacher_key algorithm.pf_ppo
    algorithm.rollout_correction.loss_type algorithm.rollout_correction.rollout_rs_threshold actor.policy_loss.*_cov_*
    actor.policy_loss.ppo_kl_coef actor.policy_loss.dro_beta actor.freeze_vision_tower rollout.limit_images
    rollout.quantization_config_file data.image_patch_size data.mm_processor_kwargs data.custom_cls data.sampler
    data.datagen""",
)
_REFERENCE = re.compile(r"\$\{(?:oc\.select:([\w.]+)(?:,\s*([^{}]*))?|(\w+\.[\w.]+))\}")
_HYDRAS_OWN_REFERENCE = re.compile(r"\$\{(\.|now:|hydra:)")
_DEEPEST_REFERENCE, _MOST_LISTED = 8, 40


def native_name(name: str) -> str:
    name = name.removeprefix(PREFIX)
    old = next((old for old in RENAMED if f"{name}.".startswith(f"{old}.")), None)
    return RENAMED[old] + name.removeprefix(old) if old else name


class _Entry(NamedTuple):
    given: Setting
    name: str  # ours, or as the tables have it
    value: Any

    @property
    def is_set(self) -> bool:
        return self.value not in (None, {}, [], "???")


@dataclass
class Translation:
    """Our own keys pass through unchanged, and so do unknown ones."""

    command: str
    is_verl_line: bool
    settings: list[Setting] = field(default_factory=list)
    defaults: dict[str, Any] = field(default_factory=dict)  # those of verl's that the line leaves to hold
    ignored: list[Setting] = field(default_factory=list)
    unused: list[Setting] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    tied: dict[str, Any] = field(default_factory=dict)

    def drop_unused(self, config: Config) -> bool:
        """verl lets a line set what the run does not use. True if `config` must be merged again without that."""
        keys = _unused_keys(config) if self.is_verl_line else []
        dropped = [setting for setting in self.settings if _matches(setting.name, " ".join(keys))]
        self.settings = [setting for setting in self.settings if setting not in dropped]
        self.defaults = {name: value for name, value in self.defaults.items() if name not in keys}
        self.unused += dropped
        return bool(keys)

    def check_ties(self, config: Config) -> None:
        ours, reward = {name: value for name, _, value in leaves(config)}, config.reward
        has_critic, has_model = config.algorithm.adv_estimator == "gae", bool(reward.reward_model.model_path)
        for name, value in self.tied.items():
            is_used = has_critic if "critic" in name else reward.overlong_buffer.len if "resp_len" in name else True
            if name in TIED and is_used and value != ours[TIED[name]]:
                raise UsageError(f"{name}={value} is refused: here it is always {TIED[name]} ({ours[TIED[name]]})")
        if self.tied.get("critic.enable", has_critic) != has_critic:
            raise UsageError(f"critic.enable={not has_critic} is refused: there is a critic with gae, and only then")
        if self.tied.get("reward.reward_model.enable") and not has_model:
            raise UsageError("the reward model is enabled, but reward.reward_model.model_path names none")
        if self.is_verl_line and has_model and reward.custom_reward_function.path and not reward.weights:
            raise UsageError(
                "verl lets a reward function call the reward model; here their scores add up. "
                "If that is meant, give one of them a weight, as in reward.weights.model=1"
            )

    def describe_defaults(self) -> str:
        shown = (f"{name}={'null' if value is None else value}" for name, value in self.defaults.items())
        return f"this is read as a verl line, so verl's defaults hold: {', '.join(shown)}" if self.defaults else ""

    def notice(self) -> str:
        lists = {"they have no meaning here": self.ignored, "this run does not turn on what they set": self.unused}
        lines = [f"ignored, as {reason}: {_listed(settings)}" for reason, settings in lists.items() if settings]
        return "\n".join(f"note: {line}" for line in (self.describe_defaults(), *self.remarks, *lines) if line)


def translate(given: list[Setting], command: str) -> Translation:
    result = Translation(command, is_verl_line=any(_matches(setting.name, _MARKS) for setting in given))
    given = _as_hydra_merges(given) if result.is_verl_line else given
    entries = [_Entry(setting, native_name(setting.name), plain(setting.value)) for setting in given]
    if refusals := [f"{e.given.name}={e.value} is refused: {why}" for e in entries if (why := _refusal(e))]:
        raise UsageError("\n".join(refusals))
    values = {entry.name: entry.value for entry in entries if entry.is_set}
    result.tied = {name: value for name, value in values.items() if name in (*TIED, *SWITCHES, "critic.enable")}
    is_on = {name: values.get(name, default or not result.is_verl_line) for name, default in SWITCHES.items()}
    turned_off = " ".join(name.removesuffix(".enable") for name in SWITCHES if not is_on[name])
    implied = {name: Setting(*IMPLIED[name, value]) for name, value in IMPLIED if values.get(name) == value}
    for entry in entries:
        if entry.name not in (*TIED, *SWITCHES, *STAND_INS, *implied, "critic.enable"):
            _place(entry, turned_off, result)
    stand_ins = [Setting(key, values[name]) for name, keys in STAND_INS.items() if name in values for key in keys]
    result.settings = [*stand_ins, *result.settings, *implied.values()]
    if result.is_verl_line:
        named, sections = {setting.name for setting in result.settings}, _DEFAULTS_BY_COMMAND.get(command, "*")
        result.defaults = {n: value for n, value in VERL_DEFAULTS.items() if _matches(n, sections) and n not in named}
    return result


def _matches(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for pattern in patterns.split())


def _listed(settings: list[Setting]) -> str:
    """A whole config of verl's has hundreds."""
    shown = settings if len(settings) <= _MOST_LISTED else [setting for setting in settings if setting.is_typed]
    more = [f"{len(settings) - len(shown)} keys from files"] if len(shown) < len(settings) else []
    return ", ".join([*(setting.name for setting in shown), *more])


def _refusal(entry: _Entry) -> str | None:
    name, value = entry.name, entry.value
    if name.endswith(".rollout_is_threshold") and isinstance(value, str) and "_" in value:
        return "importance weights are only capped, not dropped outside two bounds"
    if not entry.is_set or is_key(name) or _matches(name, "*_target_ reward.reward_model.rollout reward_model.rollout"):
        return None
    if entry.given.is_typed and _matches(name, MEDIA):
        return "only text is supported, not images, video or audio"
    if name in SWITCHES and not isinstance(value, bool):
        return "it takes true or false"
    allowed, reason = next(((values, why) for names, values, why in ONLY if _matches(name, names)), ((value,), ""))
    return None if value in allowed else reason


def _place(entry: _Entry, turned_off: str, result: Translation) -> None:
    name = entry.name
    is_ours = is_key(name) or keys_under(name)
    tables = (IGNORED_INSIDE,) if is_ours else (PREFIX[:-1], MEDIA, *IGNORED, *(names for names, _, _ in ONLY))
    is_ignored = any(_matches(name, names) for names in tables)
    if is_ignored or (is_ours and _matches(name, turned_off)):
        if entry.is_set:
            (result.ignored if is_ignored else result.unused).append(entry.given)
        return
    is_verls = result.is_verl_line or name != entry.given.name
    if entry.is_set or not is_verls or name not in DEFAULTS or _matches(name, _EMPTY_COUNTS):
        if name == "data.train_files" and result.is_verl_line and result.command == "generate":
            name = "data.path"
        result.settings.append(entry.given._replace(name=name, value=_our_value(entry, result)))


def _our_value(entry: _Entry, result: Translation) -> Any:
    name, value = entry.name, entry.given.value
    others = next((table for names, table in VALUES.items() if _matches(name, names)), {})
    if isinstance(value, str) and result.is_verl_line and _HYDRAS_OWN_REFERENCE.search(value):
        raise UsageError(f"{entry.given.name}: {value} needs Hydra. Refer to a key by its whole name, or use the shell")
    if isinstance(value, str) and _matches(name, _LISTS) and re.fullmatch(r"\[.*\]", value, re.DOTALL):
        value = parse_yaml(value, name)
    if name == "trainer.logger" and entry.is_set:
        names = [others.get(each, each) for each in map(str, value if isinstance(value, list) else [value])]
        if missing := [each for each in names if each in _OTHER_LOGGERS]:
            result.remarks.append(f"{name}: there is no {' or '.join(missing)}, only {', '.join(LOGGERS)}")
        return [each for each in names if each not in missing]
    if name == "rollout.name" and value in ("vllm", "trtllm"):
        result.remarks.append(f"{entry.given.name}={value}: our own engine samples instead, SGLang on a GPU")
    if name == "rollout.load_format" and result.is_verl_line and value == "dummy":
        return None  # verl loads real weights later, whatever the command
    return value if isinstance(value, list | dict) else others.get(entry.value, value)


def _unused_keys(config: Config) -> list[str]:
    keys, actor = list(idle_keys(config)), config.actor
    budget = (actor.ppo_max_token_len_per_gpu or 0) * actor.ulysses_sequence_parallel_size
    if 0 < budget < config.data.max_prompt_length + config.data.max_response_length:
        keys.append("actor.ppo_max_token_len_per_gpu")  # verl reads it only with use_dynamic_bsz
    if config.rollout.name == "hf" and config.rollout.tensor_model_parallel_size > 1:
        keys.append("rollout.tensor_model_parallel_size")
    for role, optim in (("actor", config.actor.optim), ("critic", config.critic.optim)):
        if optim.lr_warmup_steps and optim.lr_warmup_steps_ratio:
            keys.append(f"{role}.optim.lr_warmup_steps_ratio")
    return keys


def _as_hydra_merges(given: list[Setting]) -> list[Setting]:
    """Each name's last value, with references filled in.

    A file may hold two names for one key, of which its author changed one. So a file's defaults come first.
    """
    last = {setting.name: setting for setting in given}
    kept = [s for s in given if last[s.name] is s or isinstance(s.value, dict)]
    values = {name: setting.value for name, setting in last.items()}
    kept = [s._replace(value=_resolved(s.value, values)) for s in kept]
    defaults = DEFAULTS | VERL_DEFAULTS
    return sorted(kept, key=lambda s: s.is_typed or plain(s.value) != defaults.get(native_name(s.name), {}))


def _resolved(value: Any, values: dict[str, Any], depth: int = 0) -> Any:
    """A reference to a key that the line leaves out is left to OmegaConf, under our name for it."""

    def target(match: re.Match[str]) -> Any:
        name = match[1] or match[3]
        if name in values and depth < _DEEPEST_REFERENCE:
            return _resolved(values[name], values, depth + 1)
        if match[1]:
            return parse_yaml(match[2] or "null", name)
        return f"${{{native_name(name)}}}" if is_key(native_name(name)) else match[0]

    if isinstance(value, list):
        return [_resolved(item, values, depth) for item in value]
    if not isinstance(value, str) or "${" not in value:
        return value
    whole = _REFERENCE.fullmatch(value)
    return target(whole) if whole else _REFERENCE.sub(lambda match: str(target(match)), value)
