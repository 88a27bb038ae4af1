# What `make demo` runs, after `python examples/sums.py build/sums`.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train_files: build/sums/train.jsonl
  val_files: build/sums/held_out.jsonl
  train_batch_size: 4
  max_prompt_length: 64
  max_response_length: 12
rollout:
  n: 8
  val_kwargs: {n: 4, temperature: 1.0}
actor:
  optim: {lr: 1e-5}
reward:
  custom_reward_function: {path: examples/sums.py}
trainer:
  experiment_name: demo
  total_training_steps: 16
  save_freq: -1
