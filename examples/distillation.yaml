# On-policy distillation: a teacher with the same tokenizer rates each token that the student samples.
#   torchrun --nproc_per_node=8 -m spmd_rl train examples/gsm8k.yaml examples/distillation.yaml
algorithm:
  adv_estimator: distillation
distillation:
  teacher_path: Qwen/Qwen2.5-1.5B-Instruct
rollout:
  n: 4
trainer:
  experiment_name: gsm8k_distillation
