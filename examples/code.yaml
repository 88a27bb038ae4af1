# Small programs, graded by their tests in the sandbox. Small enough for a CPU:
#   spmd_rl train examples/code.yaml
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train_files: examples/code/tasks.jsonl
  answer_key: tests
  prompt_template: "{prompt} Put the code in a fenced Python block."
  train_batch_size: 3
  max_response_length: 128
reward:
  grader: code
  code: {timeout: 2}
actor:
  optim: {lr: 1e-5}
trainer:
  experiment_name: code
  total_training_steps: 20
