# DAPO: a higher upper clip, a penalty on overlong responses, and only groups with mixed scores.
#   torchrun --nproc_per_node=8 -m spmd_rl train examples/gsm8k.yaml examples/dapo.yaml
algorithm:
  filter_groups: {enable: true}
actor:
  ppo_mini_batch_size: 32
  clip_ratio_high: 0.28
  clip_ratio_c: 10
reward:
  overlong_buffer: {len: 128, penalty_factor: 1}
trainer:
  experiment_name: gsm8k_dapo
