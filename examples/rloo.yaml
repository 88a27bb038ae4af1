# RLOO: each reward against the mean of its group's others.
#   torchrun --nproc_per_node=8 -m spmd_rl train examples/gsm8k.yaml examples/rloo.yaml
algorithm:
  adv_estimator: rloo
actor:
  loss_agg_mode: seq-mean-token-sum
trainer:
  experiment_name: gsm8k_rloo
