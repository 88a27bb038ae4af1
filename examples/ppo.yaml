# PPO with a critic, which starts from the policy, and an adaptive KL penalty in the reward.
#   torchrun --nproc_per_node=8 -m spmd_rl train examples/gsm8k.yaml examples/ppo.yaml
algorithm:
  adv_estimator: gae
  use_kl_in_reward: true
  kl_ctrl: {type: adaptive, kl_coef: 0.001}
actor:
  ppo_mini_batch_size: 32
critic:
  optim: {lr: 1e-5}
trainer:
  critic_warmup: 5
  experiment_name: gsm8k_ppo
