# An agent written against the `openai` client, trained through the endpoint. Small enough for a CPU:
#   pip install openai
#   spmd_rl train examples/own_agent.yaml
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train_files: examples/agents/numbers.csv   # no prompts: the agent writes its own
  train_batch_size: 4
  max_response_length: 64
rollout:
  custom_episode: {path: examples/agents/note_taker.py, timeout: 120}
actor:
  optim: {lr: 1e-5}
trainer:
  experiment_name: own_agent
  total_training_steps: 20
