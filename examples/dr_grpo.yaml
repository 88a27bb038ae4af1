# Dr. GRPO: no division by a group's standard deviation, or by a response's length.
#   torchrun --nproc_per_node=8 -m spmd_rl train examples/gsm8k.yaml examples/dr_grpo.yaml
algorithm:
  norm_adv_by_std_in_grpo: false
actor:
  loss_agg_mode: seq-mean-token-sum-norm
trainer:
  experiment_name: gsm8k_dr_grpo
