# GSM8K, where a wrong answer gets another try. From the project's folder:
#   torchrun --nproc_per_node=8 -m spmd_rl train examples/gsm8k.yaml examples/try_again.yaml
rollout:
  multi_turn:
    enable: true
    interaction_config_path: examples/agents/interactions.yaml
    max_assistant_turns: 2
data:
  transform: {path: examples/agents/try_again.py}
  max_response_length: 1024
trainer:
  experiment_name: try_again
