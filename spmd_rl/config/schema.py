"""Every config key, with its default, its limits and its line in the manual."""

import copy
from collections.abc import Iterator
from dataclasses import Field, dataclass, field, fields, is_dataclass
from functools import reduce
from typing import Any

LOGGERS = ("console", "tensorboard", "wandb", "mlflow")
DTYPES = ("auto", "bfloat16", "float16", "float32")
_OUTPUT_FIELDS = ("token_counts", "finish_reasons", "token_ids", "log_probs", "reward_details")
_TRUNCATIONS = ("error", "left", "right", "middle")
_CHECK_MODES = ("strict", "ignore_strippable", "disable")
_LOSS_AGG_MODES = ("token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm")
_KL_FORMS = ("k1", "kl", "abs", "k2", "mse", "k3", "low_var_kl")
_REINFORCE_FORMS = ("reinforce_plus_plus", "reinforce_plus_plus_baseline")
_ESTIMATORS = (
    *("grpo", "rloo", "opo", *_REINFORCE_FORMS, "remax", "gae", "distillation"),
    *("gdpo", "gpg", "grpo_passk", "optimal_token_baseline", "tir_optimal_token_baseline"),
)
_LOSSES = ("vanilla", "gspo", "cispo", "sapo", "gpg", "geo_mean", "dppo_tv", "dppo_kl", "clip_cov", "kl_cov")
MOST_KEPT_TOKENS = 2048  # SGLang reports the tokens that it kept only under a top-k, and 4096 at most with ties
_RESUME_MODES = ("auto", "force", "disable", "resume_path")


def key(default: Any, doc: str, **rules: Any) -> Any:
    """A key that changes results, so a resume must match it. The rules are `choices`, `least`, `above` and `most`."""
    return field(default_factory=lambda: copy.deepcopy(default), metadata={"doc": doc, "affects_resume": True, **rules})


def option(default: Any, doc: str, **rules: Any) -> Any:
    """A key that may change when a run is resumed."""
    return key(default, doc, affects_resume=False, **rules)


def section(kind: type, **defaults: Any) -> Any:
    return field(default_factory=lambda: kind(**defaults))


def leaves(node: Any, prefix: str = "") -> Iterator[tuple[str, Field[Any], Any]]:
    """Yields (dotted name, definition, value) for each key under a section."""
    for definition in fields(node):
        value = getattr(node, definition.name)
        if is_dataclass(value):
            yield from leaves(value, f"{prefix}{definition.name}.")
        else:
            yield prefix + definition.name, definition, value


def set_key(node: Any, name: str, value: Any) -> None:
    *sections, last = name.split(".")
    setattr(reduce(getattr, sections, node), last, value)


@dataclass
class PluginConfig:
    path: str | None = option(None, "A Python file with [your own](algorithms.md#your-own).")
    name: str = key("", "The function in it.")


@dataclass
class ModelConfig:
    path: str | None = option(None, "A Hugging Face model: a folder, a hub name or an fsspec URL.")
    trust_remote_code: bool = option(False, "Run Python code that comes with the model.")
    enable_gradient_checkpointing: bool = option(False, "Recompute layers in backward to save memory.")
    custom_chat_template: str | None = key(None, "A Jinja template that replaces the tokenizer's.")
    override_config: dict[str, Any] = key({}, "Changes to the model's config.json, for trainer and engine.")
    use_vision_tower: bool | None = key(None, "Show the model [images](images.md); by default if a row has one.")
    lora_rank: int = key(0, "Train LoRA adapters of this rank; 0 trains all weights.", least=0)
    lora_alpha: int = key(16, "An adapter is scaled by this over `lora_rank`.", least=1)
    target_modules: list[str] = key(
        ["all-linear"], "Layers with adapters: `[q_proj,v_proj]`, or one regex, as in peft."
    )
    exclude_modules: list[str] = key([], "Of those, the layers that get none, named in the same way.")
    lora_adapter_path: str | None = option(None, "Go on training [this adapter](algorithms.md#lora) of `model.path`.")


@dataclass
class TransformConfig:
    path: str | None = option(None, "A Python file with a function that is applied to each row.")
    name: str = key("transform", "That function: it takes a row, and returns a row or None to drop it.")


@dataclass
class SourceConfig:
    path: str | None = option(None, "A Python file with [a TaskSource](tasks.md#your-own-source) to train on.")
    name: str = key("Source", "That class, or a function that returns the source.")
    kwargs: dict[str, Any] = key({}, "Keyword arguments for it.")


@dataclass
class CurriculumConfig:
    enable: bool = key(False, "Draw tasks [by their recent pass rate](tasks.md#a-curriculum).")
    pass_score: float = key(1.0, "A sample passes with this score or more.")
    decay: float = key(0.5, "The weight of a task's earlier pass rate against its newest group's.", least=0, most=1)
    min_weight: float = key(0.05, "The weight of a task that always or never passes.", least=0.001, most=1)


@dataclass
class DataConfig:
    train_files: list[str] = option(
        [], "Prompt files for `train`: paths, globs, folders, URLs or `reasoning_gym://NAME`."
    )
    train_weights: list[float] = key([], "Each entry of `train_files` gets this share of the draws.", least=0)
    source: SourceConfig = section(SourceConfig)
    curriculum: CurriculumConfig = section(CurriculumConfig)
    val_files: list[str] = option([], "Prompt files for validation.")
    path: list[str] = option([], "Prompt files for `generate` and `eval`.")
    output_path: str | None = option(None, "The .parquet or .jsonl that `generate` or `eval` writes.")
    overwrite: bool = option(False, "Let `generate` or `eval` replace another job's output.")
    output_fields: list[str] = key([], "More output columns.", choices=_OUTPUT_FIELDS)
    prompt_key: str = key("prompt", "The prompt's column; the default also finds `question` and others.")
    answer_key: str = key("answer", "The ground truth's column; the default prefers verl's `reward_model`.")
    image_key: str = key("images", "The column of [images](images.md); the default also finds `image`.")
    mm_processor_kwargs: dict[str, Any] = key({}, "Passed to the model's image processor: `{max_pixels: 262144}`.")
    extra_info: dict[str, Any] = key({}, "Entries that each row's `extra_info` gets, unless it has them.")
    prompt_template: str | None = key(None, "Text around a plain prompt, which replaces `{prompt}` in it.")
    transform: TransformConfig = section(TransformConfig)
    min_score: float | None = key(
        None, "`sft`: [rejection sampling](supervised.md#rejection-sampling), on responses that score this or more."
    )
    apply_chat_template: bool | None = key(
        None, "False gives the model a prompt's text as it is, [as TRL does](trl.md#data); so does `dpo` by default."
    )
    apply_chat_template_kwargs: dict[str, Any] = key({}, "Passed to the chat template.")
    train_batch_size: int = key(32, "Prompts per step, over all ranks.", least=1)
    batch_size: int | None = option(
        None, "Rows in flight per rank outside training; by default enough to fill the engine.", least=1
    )
    max_prompt_length: int = key(512, "Most tokens in a prompt, after the chat template.", least=1)
    max_response_length: int = key(512, "Most tokens in a response.", least=1)
    filter_overlong_prompts: bool = key(False, "Drop and count longer prompts.")
    truncation: str = key("error", "Which part of a longer prompt to cut.", choices=_TRUNCATIONS)
    shuffle: bool = key(True, "Visit training rows in a new seeded order each epoch.")


@dataclass
class ValidationConfig:
    n: int = option(1, "Samples per validation prompt.", least=1)
    temperature: float = option(0.0, "Validation temperature; 0 is greedy.", least=0)
    top_p: float = option(1.0, "Validation top-p.", above=0, most=1)
    top_k: int = option(-1, "Validation top-k; -1 or 0 is off.", least=-1)
    max_response_length: int | None = option(None, "Replaces `data.max_response_length`.", least=1)


@dataclass
class MultiTurnConfig:
    enable: bool = key(False, "Let tools or an interaction answer the model.")
    tool_config_path: str | None = option(None, "A YAML file with tool classes and their schemas.")
    function_tool_path: str | None = option(None, "A Python file whose public functions are tools.")
    builtin_tools: list[str] = key(
        [], "Tools of ours: `python` runs code in [the sandbox](sandbox.md).", choices=("python",)
    )
    mcp_config_path: str | None = option(None, "An `mcpServers` JSON file; [their tools](environments.md) are offered.")
    interaction_config_path: str | None = option(None, "A YAML file with interaction classes.")
    format: str = key("hermes", "How [calls](agents.md#tools) are written. The default gives way to the template's.")
    max_assistant_turns: int | None = key(None, "Most turns by the model.", least=1)
    max_user_turns: int | None = key(None, "Most turns by tools and the interaction together.", least=0)
    max_parallel_calls: int = key(8, "Most calls in a turn; further ones get an error message.", least=1)
    max_tool_response_length: int = key(4096, "Characters of a reply; the middle of a longer one is cut.", least=1)
    max_concurrent_calls: int = option(256, "Most tool calls at once per rank.", least=1)
    tool_timeout: float = option(60.0, "Seconds that a call of a tool or an interaction may take.", above=0)
    tokenization_sanity_check_mode: str = option(
        "strict", "Warn once if an episode's tokens differ from the render of its messages.", choices=_CHECK_MODES
    )


@dataclass
class EpisodeConfig:
    path: str | None = option(None, "A Python file with an async function that replaces the episode.")
    name: str = key("run_episode", "That function's name.")
    timeout: float | None = option(None, "Seconds that an episode may take, not counting pauses.", above=0)


@dataclass
class RolloutConfig:
    name: str = option("auto", "The engine; `auto` is SGLang on a GPU.", choices=("auto", "sglang", "hf"))
    n: int = key(8, "Samples per prompt; 1 by default in `generate` and `eval`.", least=1)
    temperature: float = key(1.0, "Sampling temperature; 0 is greedy, and refused in `train`.", least=0)
    top_p: float = key(1.0, "Sample from the likeliest tokens with this much mass.", above=0, most=1)
    top_k: int = key(-1, "Sample from this many likeliest tokens; -1 or 0 is off.", least=-1)
    renormalize: bool = key(
        False, "Train on log-probs [among the tokens kept](algorithms.md#top-p-and-top-k) by those."
    )
    presence_penalty: float = key(0.0, "Subtracted for a token already sampled.", least=-2, most=2)
    frequency_penalty: float = key(0.0, "Subtracted each time a token was sampled.", least=-2, most=2)
    repetition_penalty: float = key(1.0, "Scales down a token already sampled.", above=0, most=2)
    ignore_eos: bool = key(False, "Sample past end-of-sequence tokens.")
    stop: list[str] = key([], "Strings that end a response, and stay in it.")
    stop_token_ids: list[int] = key([], "Tokens that end a response, besides the model's own.", least=0)
    skip_special_tokens: bool = key(True, "Leave special tokens out of a response's text.")
    dtype: str = key(
        "auto", "The engine's precision; `auto` is bfloat16 on a GPU and float32 on a CPU.", choices=DTYPES
    )
    quantization: str | None = key(None, "SGLang: sample [in FP8](scaling.md#fp8).", choices=("fp8",))
    max_model_len: int | None = key(None, "Most tokens in prompt plus response; at most the model's.", least=2)
    max_num_seqs: int | None = option(
        None, "Most sequences that an engine decodes at once: 1024 (SGLang), 32 (hf).", least=1
    )
    max_num_batched_tokens: int | None = option(None, "SGLang: most tokens in a prefill.", least=1)
    gpu_memory_utilization: float = option(
        0.8, "SGLang: its largest share of the memory that the trainer leaves.", above=0, most=1
    )
    decode_steps: int | None = option(
        None, "SGLang: tokens [decoded at a time](performance.md#decoding); 8 where it can.", least=1
    )
    cascade_attention: bool | None = option(
        None, "SGLang: [read a shared prefix once](performance.md#decoding) a step; on where it can."
    )
    enforce_eager: bool = option(False, "SGLang: use no CUDA graphs.")
    free_cache_engine: bool = option(True, "Free the engine's memory during the update.")
    load_format: str | None = option(None, "SGLang: its load format; by default `dummy` in `train` without a draft.")
    update_weights_bucket_megabytes: int = option(512, "Size of one weight transfer.", least=1)
    engine_kwargs: dict[str, Any] = option({}, "SGLang: arguments passed to `sglang.Engine`.")
    max_logprob_gap: float = option(0.2, "Stop when the mean log-prob gap is larger.", above=0)
    enable_rollout_routing_replay: bool = key(
        False, "Train through [the experts](moe.md#replay) that the engine chose."
    )
    max_staleness: int = key(0, "Steps that a response may lag the weights; 0 is strictly on-policy.", least=0)
    ranks: int = option(0, "In `train`, the last so many ranks only sample; with 0 all do both.", least=0)
    tensor_model_parallel_size: int = option(1, "SGLang: ranks that share one engine.", least=1)
    multi_turn: MultiTurnConfig = section(MultiTurnConfig)
    custom_episode: EpisodeConfig = section(EpisodeConfig)
    val_kwargs: ValidationConfig = section(ValidationConfig)


@dataclass
class OptimConfig:
    optimizer: str = key("adamw", "[The optimizer](scaling.md#optimizers).", choices=("adamw", "adamw_8bit", "muon"))
    lr: float = key(1e-6, "The peak learning rate.", least=0)
    weight_decay: float = key(0.01, "Decoupled weight decay.", least=0)
    betas: list[float] = key([0.9, 0.999], "AdamW's two betas.", least=0, most=1)
    lr_warmup_steps: int = key(0, "Steps of linear warm-up.", least=0)
    lr_warmup_steps_ratio: float = key(0.0, "Warm-up as a share of all steps.", least=0, most=1)
    lr_scheduler_type: str = key("constant", "After warm-up.", choices=("constant", "cosine", "linear"))
    min_lr_ratio: float = key(0.0, "Where a decay ends, as a share of `lr`.", least=0, most=1)


@dataclass
class FrozenOffloadConfig:
    param_offload: bool = option(False, "Keep the weights in host memory while the model does not run.")


@dataclass
class OffloadConfig(FrozenOffloadConfig):
    optimizer_offload: bool = option(False, "Keep the optimizer's moments in host memory.")


@dataclass
class FsdpConfig(OffloadConfig):
    fsdp_size: int = option(-1, "Shard each model over so many ranks, and copy it across; -1 is all.", least=-1)
    keep_gathered: bool = option(False, "The policy [stays gathered](scaling.md#communication) for a whole update.")


@dataclass
class PolicyLossConfig:
    loss_mode: str = key("vanilla", "The policy's loss.", choices=_LOSSES)
    clip_cov_ratio: float = key(
        0.0002, "`clip_cov`: the share of an update's tokens that get no loss.", above=0, most=1
    )
    clip_cov_lb: float = key(1.0, "`clip_cov`: they are drawn from those with a covariance above this,")
    clip_cov_ub: float = key(5.0, "and below this.")
    kl_cov_ratio: float = key(0.0002, "`kl_cov`: the share of an update's tokens that get a penalty.", above=0, most=1)
    ppo_kl_coef: float = key(0.1, "`kl_cov`: that penalty's weight.", least=0)


@dataclass
class ActorConfig:
    optim: OptimConfig = section(OptimConfig)
    fsdp_config: FsdpConfig = section(FsdpConfig)
    grad_clip: float = key(1.0, "Largest gradient norm.", above=0)
    ppo_mini_batch_size: int | None = key(None, "Prompts per update; by default the whole batch.", least=1)
    ppo_epochs: int = key(1, "Passes over each batch.", least=1)
    ppo_max_token_len_per_gpu: int | None = option(
        None,
        "Most tokens of a micro-batch on one rank; by default what free GPU memory allows, or 2048 on a CPU.",
        least=2,
    )
    loss_agg_mode: str = key("token-mean", "How token losses add up over an update.", choices=_LOSS_AGG_MODES)
    policy_loss: PolicyLossConfig = section(PolicyLossConfig)
    custom_loss: PluginConfig = section(PluginConfig, name="compute_loss")
    clip_ratio_low: float = key(0.2, "The ratio is clipped below at 1 minus this; from 1 on, not at all.", least=0)
    clip_ratio_high: float = key(0.2, "The ratio is clipped above at 1 plus this.", least=0)
    clip_ratio_c: float = key(
        3.0, "Bounds the ratio: in `vanilla` where the advantage is negative; in `dppo_*`.", above=1
    )
    tau_pos: float = key(1.0, "`sapo`: the gate's temperature where the advantage is positive.", above=0)
    tau_neg: float = key(1.05, "`sapo`: the same elsewhere.", above=0)
    freeze_vision_tower: bool = key(False, "Do not train the vision tower and its projection.")
    entropy_coeff: float = key(0.0, "Weight of the entropy bonus.")
    use_kl_loss: bool = key(False, "Add a KL term against the starting model.")
    kl_loss_coef: float = key(0.001, "Weight of the KL term.", least=0)
    kl_loss_type: str = key("low_var_kl", "The KL term's estimator.", choices=_KL_FORMS)
    ulysses_sequence_parallel_size: int = option(1, "Ranks that split each sequence, for all models.", least=1)
    expert_parallel_size: int = option(1, "Ranks that split each layer's [experts](moe.md), for all models.", least=1)
    share_prefix: bool = option(True, "Compute a prompt once for the samples that share it.")
    use_torch_compile: bool = option(True, "Compile the layers and the head, on a GPU.")
    fp8: bool = key(False, "The layers' matrix products [in FP8](scaling.md#fp8), in the policy and its reference.")
    max_skipped_updates: int = option(3, "Stop at this many non-finite gradients in a row.", least=1)


@dataclass
class RefConfig:
    fsdp_config: FrozenOffloadConfig = section(FrozenOffloadConfig)


@dataclass
class CriticModelConfig:
    path: str | None = option(None, "A model with the policy's tokenizer; by default `model.path`.")


@dataclass
class CriticConfig:
    model: CriticModelConfig = section(CriticModelConfig)
    optim: OptimConfig = section(OptimConfig, lr=1e-5)
    fsdp_config: OffloadConfig = section(OffloadConfig)
    grad_clip: float = key(1.0, "Largest gradient norm.", above=0)
    cliprange_value: float = key(0.5, "A value is clipped this far from the one before the update.", above=0)


@dataclass
class DistillationConfig:
    teacher_path: str | None = option(None, "The teacher: a model with the policy's tokenizer.")
    distillation_loss_coef: float | None = key(
        None, "Add distillation to another estimator, with this weight.", above=0
    )
    loss_mode: str | None = key(
        None, "Estimate the KL from the teacher anew in each update; by default it is k1, once.", choices=_KL_FORMS
    )
    loss_max_clamp: float | None = key(None, "Bounds that estimate on both sides.", above=0)
    use_policy_gradient: bool = key(True, "Minus the estimate is an advantage; if false, the estimate is a loss.")


@dataclass
class DpoConfig:
    beta: float | None = key(None, "`dpo`: how firmly the policy is held to its start; 0.1 by default.", above=0)


@dataclass
class CorrectionConfig:
    rollout_is: str | None = key(
        None, "Weight all tokens by importance, not only those of older weights.", choices=("token", "sequence")
    )
    rollout_is_threshold: float = key(2.0, "Caps an importance weight.", least=1)
    rollout_is_lower: float | None = key(None, "With this, a weight below it or above the cap is 0.", above=0, most=1)
    rollout_is_batch_normalize: bool = key(False, "Divide importance weights by their mean.")
    rollout_rs: str | None = key(None, "[Reject tokens](algorithms.md#rollout-correction): `token_k1,seq_max_k2`.")
    rollout_rs_threshold: str | None = key(None, "One threshold for all of those, or one for each: `0.5_2,0.1`.")
    bypass_mode: bool = key(False, "Take ratios against the engine's log-probs, which saves a pass.")


@dataclass
class KlControlConfig:
    type: str = key("fixed", "Whether the weight follows `target_kl`.", choices=("fixed", "adaptive"))
    kl_coef: float = key(0.001, "Weight of the KL in the reward, at the start.", least=0)
    target_kl: float = key(0.1, "`adaptive`: the KL per token to aim for.", above=0)
    horizon: int = key(10000, "`adaptive`: samples over which the weight changes by up to a fifth.", least=1)


@dataclass
class FilterConfig:
    enable: bool = key(False, "Replace groups whose samples all score alike.")
    metric: str = key("score", "What is compared: `score`, or another entry of the reward function's result.")
    max_num_gen_batches: int = option(10, "Most batches of prompts that one step may draw.", least=1)


@dataclass
class AlgorithmConfig:
    adv_estimator: str = key("grpo", "How advantages are made.", choices=_ESTIMATORS)
    custom_advantage: PluginConfig = section(PluginConfig, name="compute_advantage")
    norm_adv_by_std_in_grpo: bool = key(True, "`grpo`, `grpo_passk`, `gdpo`: divide by the group's standard deviation.")
    gdpo_reward_keys: list[str] = key([], "`gdpo`: the rewards, or entries of the main reward's result, that it uses.")
    gdpo_reward_weights: list[float] = key([], "`gdpo`: their weights; 1 by default.")
    gamma: float = key(1.0, "`gae`, `reinforce_plus_plus`: the discount per token.", least=0, most=1)
    lam: float = key(1.0, "`gae`: its lambda.", least=0, most=1)
    use_kl_in_reward: bool = key(False, "Subtract each token's KL against the starting model from the reward.")
    kl_penalty: str = key("kl", "That KL's estimator.", choices=_KL_FORMS)
    kl_ctrl: KlControlConfig = section(KlControlConfig)
    rollout_correction: CorrectionConfig = section(CorrectionConfig)
    filter_groups: FilterConfig = section(FilterConfig)
    custom_filter: PluginConfig = section(PluginConfig, name="keep_group")


@dataclass
class RewardFunctionConfig:
    path: str | None = option(
        None, "A Python file with [such a function](data.md#rewards), or with a [judge](judge.md)."
    )
    name: str = key("compute_score", "That function's name.")
    reward_kwargs: dict[str, Any] = key({}, "More keyword arguments for it.")


@dataclass
class RewardModelConfig:
    model_path: str | None = key(None, "A Hugging Face sequence classifier with one output.")


@dataclass
class OverlongConfig:
    len: int = key(0, "Penalise a response in the last so many tokens that it is allowed; 0 is off.", least=0)
    penalty_factor: float = key(1.0, "The penalty at the full length.", least=0)


@dataclass
class CodeConfig:
    timeout: float = key(6.0, "Seconds that a program may take on one test.", above=0)
    memory_mb: int = key(1024, "Its memory.", least=32)


@dataclass
class RewardConfig:
    grader: str = key(
        "builtin",
        "`verl` grades verl's maths sets [by its rules](verl.md#rewards); `code` [runs tests](sandbox.md).",
        choices=("builtin", "verl", "code"),
    )
    code: CodeConfig = section(CodeConfig)
    custom_reward_function: RewardFunctionConfig = section(RewardFunctionConfig)
    custom_group_function: RewardFunctionConfig = section(RewardFunctionConfig, name="score_group")
    reward_model: RewardModelConfig = section(RewardModelConfig)
    functions: dict[str, RewardFunctionConfig] = key(
        {}, "More reward functions: `{NAME: {path, name, reward_kwargs}}`."
    )
    weights: dict[str, float] = key({}, "By [name](data.md#several-rewards); 1 by default.")
    sources: dict[str, dict[str, float]] = key(
        {}, "A data source's [own rewards](tasks.md#rewards-by-source), with their weights: `{SOURCE: {NAME: 1}}`."
    )
    overlong_buffer: OverlongConfig = section(OverlongConfig)
    timeout: float = option(30.0, "Seconds that one call of a reward function may take.", above=0)
    num_workers: int | None = option(None, "Processes per rank and function: its cores, up to 8.", least=1)
    max_concurrency: int = option(64, "Calls at once per rank, for an async function.", least=1)


@dataclass
class TrainerConfig:
    project_name: str = option("spmd_rl", "Part of the default run folder.")
    experiment_name: str = option("default", "Part of the default run folder.")
    default_local_dir: str | None = option(
        None, "The run folder; by default checkpoints/{project_name}/{experiment_name}."
    )
    total_epochs: int = option(1, "Passes over the training rows.", least=1)
    total_training_steps: int | None = option(None, "Steps to take; replaces `total_epochs`.", least=1)
    seed: int = key(0, "Seeds the data order and sampling.", least=0)
    critic_warmup: int = key(0, "The first step that trains the policy; earlier ones train only the critic.", least=0)
    logger: list[str] = option(["console"], "Where metrics go, besides metrics.jsonl.", choices=LOGGERS)
    val_before_train: bool = option(True, "Validate before the first step.")
    test_freq: int = option(-1, "Steps between validations; the last step always has one.", least=-1)
    save_freq: int | None = option(
        None, "Steps between checkpoints; by default one each 30 minutes; -1 only on a stop.", least=-1
    )
    max_actor_ckpt_to_keep: int | None = option(2, "Checkpoints to keep; null keeps all.", least=1)
    snapshot_freq: int = option(-1, "Steps between weights-only snapshots, all of them kept.", least=-1)
    save_best: bool = option(False, "Keep the model with the best validation reward in best/.")
    resume_mode: str = option(
        "auto",
        "`force` resumes despite changes; `disable` sets an earlier run aside and starts anew.",
        choices=_RESUME_MODES,
    )
    resume_from_path: str | None = option(None, "A checkpoint to start from.")
    rollout_data_dir: str | None = option(None, "A folder for all training samples.")
    validation_data_dir: str | None = option(None, "A folder for all validation samples.")
    profile_steps: list[int] = option([], "Steps of which each rank writes a torch profiler trace.", least=1)
    stall_timeout: float = option(1800.0, "Seconds without progress before a rank is stuck.", least=1)


@dataclass
class Config:
    model: ModelConfig = section(ModelConfig)
    data: DataConfig = section(DataConfig)
    rollout: RolloutConfig = section(RolloutConfig)
    actor: ActorConfig = section(ActorConfig)
    ref: RefConfig = section(RefConfig)
    critic: CriticConfig = section(CriticConfig)
    algorithm: AlgorithmConfig = section(AlgorithmConfig)
    distillation: DistillationConfig = section(DistillationConfig)
    dpo: DpoConfig = section(DpoConfig)
    reward: RewardConfig = section(RewardConfig)
    trainer: TrainerConfig = section(TrainerConfig)


ALIASES = {
    "rollout.prompt_length": "data.max_prompt_length",
    "rollout.response_length": "data.max_response_length",
    "data.n_samples": "rollout.n",
}
