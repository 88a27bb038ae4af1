"""verl's keys: each is mapped to one of ours, ignored as having no meaning here, or refused with the reason.

Names in the tables lack the `actor_rollout_ref.` prefix. A name also covers the keys under it, `*` is any text, and
spaces separate several names.
"""

from fnmatch import fnmatchcase
from typing import Any

from spmd_rl.config.keys import is_key, keys_under
from spmd_rl.config.schema import ALIASES

PREFIX = "actor_rollout_ref."
# A command line that sets one of these is verl's, so verl's defaults hold.
MARKS = "actor_rollout_ref data.response_key data.data_source_key data.reward_model_key"
# Likewise for verl's SFT trainer, which has other names and other defaults.
SFT_MARKS = "engine optim checkpoint data.messages_key data.max_length data.pad_mode trainer.max_ckpt_to_keep"
# Stand-ins for verl's own config files, which need not exist. Each marks the line as verl's, or gets it refused.
VERL_FILES: dict[str, dict[str, Any]] = {
    **{name: {"actor_rollout_ref": None} for name in ("ppo_trainer", "_generated_ppo_trainer", "evaluation")},
    "generation": {},
    "sft_trainer_engine": {"engine": None},
    "ppo_megatron_trainer": {"model_engine": "megatron"},
}
DEFAULTS_BY_COMMAND = {"generate": "rollout", "eval": "rollout reward", "sft": ""}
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
SFT_DEFAULTS: dict[str, Any] = {
    "data.prompt_key": "messages",
    "data.train_batch_size": 256,
    "actor.optim.lr": 1e-3,
    "model.enable_gradient_checkpointing": True,
    "trainer.total_epochs": 4,
    "trainer.seed": 1,
    "trainer.project_name": "gsm8k-sft",
    "trainer.experiment_name": "test",
    "trainer.logger": ["console", "wandb"],
    "trainer.val_before_train": False,
    "trainer.save_freq": -1,
    "trainer.max_actor_ckpt_to_keep": None,
}

# The SFT trainer's keys, under the names that they have in the PPO trainer or here.
_FROM_SFT = {
    **{name: f"actor.{name}" for name in ("optim", "checkpoint", "profiler")},
    "engine": "actor.fsdp_config",
    "data.messages_key": "data.prompt_key",
    "data.max_token_len_per_gpu": "actor.ppo_max_token_len_per_gpu",
    "data.enable_thinking_default": "data.apply_chat_template_kwargs.enable_thinking",
    "trainer.max_ckpt_to_keep": "trainer.max_actor_ckpt_to_keep",
}
_BUFFERS = (
    *("reward_model.overlong_buffer", "custom_reward_function.overlong_buffer"),
    *("reward.reward_kwargs.overlong_buffer_cfg", "reward_model.reward_kwargs.overlong_buffer_cfg"),
)
_OFFLOADS = ("param_offload", "optimizer_offload")
RENAMED = {
    **ALIASES,
    **dict.fromkeys(_BUFFERS, "reward.overlong_buffer"),
    **dict.fromkeys(("actor.optim.clip_grad", "actor.optim.grad_clip"), "actor.grad_clip"),
    **dict.fromkeys(("critic.optim.clip_grad", "critic.optim.grad_clip"), "critic.grad_clip"),
    **{f"{role}.optim.warmup_style": f"{role}.optim.lr_scheduler_type" for role in ("actor", "critic")},
    **{f"critic.fsdp.{name}": f"critic.fsdp_config.{name}" for name in _OFFLOADS},
    **{f"critic.model.fsdp_config.{name}": f"critic.fsdp_config.{name}" for name in _OFFLOADS},
    "actor.fsdp_config.ulysses_sequence_parallel_size": "actor.ulysses_sequence_parallel_size",
    **{f"actor.policy_loss.{name}": f"actor.{name}" for name in ("tau_pos", "tau_neg")},
    "actor.policy_loss.rollout_correction": "algorithm.rollout_correction",
    "custom_reward_function": "reward.custom_reward_function",
    "reward_model.enable": "reward.reward_model.enable",
    **dict.fromkeys(("sandbox_fusion", "reward_model.sandbox_fusion"), "reward.sandbox_fusion"),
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
# Each gives its value to the keys listed, unless the line sets those too.
STAND_INS = {"actor.clip_ratio": ("actor.clip_ratio_low", "actor.clip_ratio_high"), "rollout.seed": ("trainer.seed",)}
# From (a key, its value) to the (key, value) that it forces, whatever else the line says.
IMPLIED = {
    ("rollout.do_sample", False): ("rollout.temperature", 0),
    ("rollout.agent.default_agent_loop", "tool_agent"): ("rollout.multi_turn.enable", True),
}
LISTS = "data.train_files data.val_files data.path trainer.logger model.*_modules"  # which may come in quotes
EMPTY_COUNTS = "trainer.max_actor_ckpt_to_keep trainer.logger data.val_files"  # for other keys null is unset
OTHER_LOGGERS = ("swanlab", "vemlp_wandb", "clearml", "trackio", "rl_insight", "file")
_FORMATS = ("dummy_dtensor", "dummy_hf", "dummy_megatron", "dtensor", "hf", "megatron")
VALUES: dict[str, dict[Any, Any]] = {
    "rollout.name": {"vllm": "auto", "trtllm": "auto", "sglang_async": "sglang"},
    "*.optim.optimizer": {"AdamW": "adamw", "AdamW8bit": "adamw_8bit", "Muon": "muon"},
    "rollout.multi_turn.format": {"qwen": "hermes", "qwen25": "hermes"},
    "trainer.logger": {"tracking": "wandb"},
    "trainer.resume_from_path": {False: None, "False": None},
    "rollout.quantization": {False: None, "False": None},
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
    ("model.target_parameters model.modules_to_save", (), "LoRA trains only adapters, and only of linear layers"),
    ("critic.model.lora_rank critic.model.lora_adapter_path", (0,), "the critic trains all of its weights"),
    ("critic.model.override_config", (), "the critic's config is that of its folder"),
    ("model.tokenizer_path *model.hf_config_path data.tokenizer", (), "these files come from the model's folder"),
    ("model.external_lib critic.model.external_lib", (), "a model's own code needs model.trust_remote_code"),
    ("*.qat.enable", (False,), "training is not quantisation-aware; see actor.fp8"),
    ("*model.mtp.enable", (False,), "an MTP head is not trained; to sample with it see docs/models.md"),
    ("*.router_replay.mode", ("disabled",), "set rollout.enable_rollout_routing_replay alone"),
    ("*.optim.override_optimizer_config", (1e-8,), "only the keys under optim are passed on, and eps is 1e-8"),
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
    ("data.tools_key", ("tools",), "rename the column with data.transform"),
    ("data.enable_thinking_key", ("enable_thinking",), "rename the column with data.transform"),
    ("data.response_key", ("responses",), "rename the column with data.transform"),
    ("data.reward_model_key", ("reward_model",), "set data.answer_key=COLUMN.ground_truth"),
    ("reward.reward_manager.name", ("naive", "dapo", "prime", "gdpo"), "use reward.custom_group_function"),
    ("reward.reward_manager.module.path reward_model.reward_loop_module_path", (), "use reward.custom_reward_function"),
    ("algorithm.use_pf_ppo", (False,), "samples are not reweighted by reward"),
    ("distillation.enabled *.use_task_rewards *.use_policy_gradient", (False, True), "it takes true or false"),
    ("trainer.val_only", (False,), "`spmd_rl eval` scores a model without training"),
    ("trainer.default_hdfs_dir", (), "checkpoints go only to trainer.default_local_dir"),
    ("trainer.checkpoint_callback_class", (), "no code is called at a checkpoint"),
    ("skip.*.enable rollout.skip_rollout", (False,), "rollouts are never replayed from a file"),
]
# verl's files hold these by default. Typed, they mean media; in the data, those are refused by column.
MEDIA = "data.video_key data.audio_key"
# These are refused unless they equal the other key.
TIED = {
    **{f"critic.{name}": f"actor.{name}" for name in ("ppo_mini_batch_size", "ppo_epochs", "loss_agg_mode")},
    **dict.fromkeys(("actor.loss_scale_factor", "critic.loss_scale_factor"), "data.max_response_length"),
    **{f"reward{s}.reward_kwargs.max_resp_len": "data.max_response_length" for s in ("", "_model")},
    "ref.model.path": "model.path",
}
# Where these would do nothing they are dropped with a notice, on any line. Our other keys are refused then.
MAY_BE_IDLE = "actor.policy_loss.*_cov_* actor.policy_loss.ppo_kl_coef *.rollout_rs_threshold"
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
    algorithm.filter_groups.max_inflight_gen_batches data.pad_mode data.balance_dp_token""",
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
    trainer.remove_previous_ckpt_in_save trainer.profile_interval""",
    # Follow from other keys, or are fixed here
    """*.rollout_n actor.shuffle critic.shuffle *.data_loader_seed data.validation_shuffle data.return_*
    data.*tool*_path *.optim.total_training_steps *.optim.zero_indexed_step ref reward_model reward.reward_manager
    reward.reward_model.rollout reward.reward_model.enable_resource_pool rollout.multi_turn.use_inference_chat_template
    critic.model.tokenizer_path critic.model.trust_remote_code critic.model.custom_chat_template
    critic.model.enable_gradient_checkpointing data.image_patch_size data.ignore_input_ids_mismatch""",
    # Details of what is turned off, and of verl's servers for sandboxes and teachers
    """*.qat *.mtp *.router_replay *model.lora critic.model.lora_alpha critic.model.*_modules *sandbox_fusion skip
    distillation.distillation_loss distillation.teacher_model* distillation.teacher_key algorithm.pf_ppo
    actor.policy_loss.dro_beta rollout.limit_images rollout.quantization_config_file data.custom_cls data.sampler
    data.datagen algorithm.rollout_correction.loss_type""",
)
NOT_OURS = " ".join((PREFIX[:-1], MEDIA, *IGNORED, *(names for names, _, _ in ONLY)))
CHECKED_LAST = (*TIED, *SWITCHES, "critic.enable")  # against the merged config


def native_name(name: str) -> str:
    if name in ("engine", "optim"):  # with a value, each picks one of the SFT trainer's back ends
        return "model_engine"
    return _renamed(_renamed(name, _FROM_SFT).removeprefix(PREFIX), RENAMED)


def _renamed(name: str, table: dict[str, str]) -> str:
    old = next((old for old in table if f"{name}.".startswith(f"{old}.")), None)
    return table[old] + name.removeprefix(old) if old else name


def is_ours(name: str) -> bool:
    return is_key(name) or bool(keys_under(name))


def is_foreign(name: str) -> bool:
    """Whether it is a key of verl's that never reaches our config."""
    return matches(name, IGNORED_INSIDE if is_ours(name) else NOT_OURS)


def matches(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for pattern in patterns.split())
