# A game as a custom episode. Small enough for a CPU:
#   spmd_rl train examples/guessing_game.yaml
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train_files: examples/agents/secrets.csv
  train_batch_size: 4
  max_response_length: 128
rollout:
  custom_episode: {path: examples/agents/guessing_game.py}
actor:
  optim: {lr: 1e-5}
trainer:
  experiment_name: guessing_game
  total_training_steps: 20
