model:
  path: model
  trust_remote_code: false
  enable_gradient_checkpointing: false
  custom_chat_template: null
  override_config: {}
  lora_rank: 0
  lora_alpha: 16
  target_modules:
  - all-linear
data:
  train_files:
  - rows.jsonl
  val_files: []
  path: []
  output_path: null
  overwrite: false
  output_fields: []
  prompt_key: prompt
  answer_key: answer
  prompt_template: null
  transform:
    path: null
    name: transform
  apply_chat_template_kwargs: {}
  train_batch_size: 4
  batch_size: null
  max_prompt_length: 32
  max_response_length: 8
  filter_overlong_prompts: false
  truncation: error
  shuffle: true
rollout:
  name: auto
  n: 4
  temperature: 1.0
  top_p: 1.0
  top_k: -1
  presence_penalty: 0.0
  frequency_penalty: 0.0
  repetition_penalty: 1.0
  ignore_eos: false
  stop: []
  stop_token_ids:
  - 5
  - 6
  skip_special_tokens: true
  dtype: auto
  max_model_len: null
  max_num_seqs: null
  max_num_batched_tokens: null
  gpu_memory_utilization: 0.8
  enforce_eager: false
  free_cache_engine: true
  load_format: null
  update_weights_bucket_megabytes: 512
  engine_kwargs: {}
  max_logprob_gap: 0.2
  max_staleness: 0
  ranks: 0
  tensor_model_parallel_size: 1
  multi_turn:
    enable: false
    tool_config_path: null
    function_tool_path: null
    interaction_config_path: null
    format: hermes
    max_assistant_turns: null
    max_user_turns: null
    max_parallel_calls: 8
    max_tool_response_length: 4096
    max_concurrent_calls: 256
    tool_timeout: 60.0
    tokenization_sanity_check_mode: strict
  custom_episode:
    path: null
    name: run_episode
  val_kwargs:
    n: 1
    temperature: 0.0
    top_p: 1.0
    top_k: -1
    max_response_length: null
actor:
  optim:
    lr: 0.003
    weight_decay: 0.01
    betas:
    - 0.9
    - 0.999
    lr_warmup_steps: 0
    lr_warmup_steps_ratio: 0.0
    lr_scheduler_type: constant
    min_lr_ratio: 0.0
  fsdp_config:
    param_offload: false
    optimizer_offload: false
    fsdp_size: -1
  grad_clip: 1.0
  ppo_mini_batch_size: 2
  ppo_epochs: 1
  ppo_max_token_len_per_gpu: null
  loss_agg_mode: token-mean
  policy_loss:
    loss_mode: vanilla
  custom_loss:
    path: null
    name: compute_loss
  clip_ratio_low: 0.2
  clip_ratio_high: 0.2
  clip_ratio_c: 3.0
  tau_pos: 1.0
  tau_neg: 1.05
  entropy_coeff: 0.0
  use_kl_loss: false
  kl_loss_coef: 0.001
  kl_loss_type: low_var_kl
  ulysses_sequence_parallel_size: 1
  share_prefix: true
  use_torch_compile: true
  max_skipped_updates: 3
ref:
  fsdp_config:
    param_offload: false
critic:
  model:
    path: null
  optim:
    lr: 0.003
    weight_decay: 0.01
    betas:
    - 0.9
    - 0.999
    lr_warmup_steps: 0
    lr_warmup_steps_ratio: 0.0
    lr_scheduler_type: constant
    min_lr_ratio: 0.0
  fsdp_config:
    param_offload: false
    optimizer_offload: false
  grad_clip: 1.0
  cliprange_value: 0.5
algorithm:
  adv_estimator: gae
  custom_advantage:
    path: null
    name: compute_advantage
  norm_adv_by_std_in_grpo: true
  gamma: 1.0
  lam: 1.0
  use_kl_in_reward: true
  kl_penalty: kl
  kl_ctrl:
    type: adaptive
    kl_coef: 0.1
    target_kl: 0.1
    horizon: 20
  rollout_correction:
    rollout_is: null
    rollout_is_threshold: 2.0
  filter_groups:
    enable: false
    metric: score
    max_num_gen_batches: 10
  custom_filter:
    path: null
    name: keep_group
distillation:
  teacher_path: null
reward:
  grader: builtin
  custom_reward_function:
    path: reward.py
    name: compute_score
    reward_kwargs: {}
  custom_group_function:
    path: null
    name: score_group
    reward_kwargs: {}
  reward_model:
    model_path: null
  functions: {}
  weights: {}
  overlong_buffer:
    len: 0
    penalty_factor: 1.0
  timeout: 30.0
  num_workers: 1
  max_concurrency: 64
trainer:
  project_name: spmd_rl
  experiment_name: default
  default_local_dir: ppo
  total_epochs: 1
  total_training_steps: 4
  seed: 0
  critic_warmup: 0
  logger:
  - console
  val_before_train: true
  test_freq: -1
  save_freq: null
  max_actor_ckpt_to_keep: 2
  snapshot_freq: -1
  save_best: false
  resume_mode: auto
  resume_from_path: null
  rollout_data_dir: ppo/all
  validation_data_dir: null
  profile_steps: []
  stall_timeout: 1800.0
