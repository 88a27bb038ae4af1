# An OpenEnv environment, which runs in a virtual environment of its own. Small enough for a CPU:
#   python -m venv .venv-openenv && .venv-openenv/bin/pip install -r requirements/openenv.txt
#   .venv-openenv/bin/uvicorn --app-dir examples/environments openenv_server:app --port 8102 &
#   spmd_rl train examples/openenv.yaml
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train_files: examples/environments/tasks.csv
  train_batch_size: 2
  max_response_length: 256
rollout:
  max_model_len: 2048
  custom_episode: {path: examples/environments/openenv_episode.py}
actor:
  optim: {lr: 1e-5}
trainer:
  experiment_name: openenv
  total_training_steps: 20
