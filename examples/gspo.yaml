# GSPO: one ratio per response, with a narrow clip.
#   torchrun --nproc_per_node=8 -m spmd_rl train examples/gsm8k.yaml examples/gspo.yaml
actor:
  policy_loss: {loss_mode: gspo}
  loss_agg_mode: seq-mean-token-mean
  ppo_mini_batch_size: 32
  clip_ratio_low: 0.0003
  clip_ratio_high: 0.0004
trainer:
  experiment_name: gsm8k_gspo
