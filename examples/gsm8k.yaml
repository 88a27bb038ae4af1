# GRPO on GSM8K, read from the Hugging Face hub and scored by the built-in grader.
#   torchrun --nproc_per_node=8 -m spmd_rl train examples/gsm8k.yaml
model:
  path: Qwen/Qwen2.5-0.5B-Instruct
data:
  train_files: hf://datasets/openai/gsm8k/main/train-00000-of-00001.parquet
  val_files: hf://datasets/openai/gsm8k/main/test-00000-of-00001.parquet
  prompt_template: "{prompt}\nThink step by step, and end with #### and the number."
  train_batch_size: 128
  max_prompt_length: 512
  max_response_length: 512
rollout:
  n: 8
actor:
  optim: {lr: 1e-6}
trainer:
  experiment_name: gsm8k
  total_epochs: 2
  test_freq: 10
