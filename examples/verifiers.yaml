# A verifiers environment, which runs in a virtual environment of its own. Small enough for a CPU:
#   python -m venv .venv-verifiers && .venv-verifiers/bin/pip install -r requirements/verifiers.txt
#   (. .venv-verifiers/bin/activate && python examples/environments/verifiers_server.py examples/environments/verifiers.toml) &
#   spmd_rl train examples/verifiers.yaml
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train_files: examples/environments/tasks.csv
  train_batch_size: 2
  max_response_length: 256
rollout:
  max_model_len: 2048
  custom_episode: {path: examples/environments/verifiers_episode.py}
actor:
  optim: {lr: 1e-5}
trainer:
  experiment_name: verifiers
  total_training_steps: 20
