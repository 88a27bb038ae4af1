# Learning from pictures on a CPU, after `python examples/shapes.py build/shapes`.
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
data:
  train_files: build/shapes/train.jsonl
  val_files: build/shapes/held_out.jsonl
  mm_processor_kwargs: {do_image_splitting: false}  # one tile of 64 tokens, and not 17
  train_batch_size: 4
  max_prompt_length: 96
  max_response_length: 8
rollout:
  n: 8
  val_kwargs: {n: 4, temperature: 1.0}
actor:
  optim: {lr: 1e-5}
  freeze_vision_tower: true
reward:
  custom_reward_function: {path: examples/shapes.py}
trainer:
  experiment_name: shapes
  total_training_steps: 8
  save_freq: -1
