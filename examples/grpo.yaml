# GRPO as published, with a KL term against the starting model. Without this file, GRPO has none.
#   torchrun --nproc_per_node=8 -m spmd_rl train examples/gsm8k.yaml examples/grpo.yaml
actor:
  use_kl_loss: true
  kl_loss_coef: 0.001
  loss_agg_mode: seq-mean-token-mean
trainer:
  experiment_name: gsm8k_grpo
