# GSM8K with a calculator tool.
#   torchrun --nproc_per_node=8 -m spmd_rl train examples/gsm8k.yaml examples/calculator.yaml
rollout:
  multi_turn:
    enable: true
    function_tool_path: examples/agents/calculator.py
    max_assistant_turns: 6
data:
  max_prompt_length: 768
  max_response_length: 1024
trainer:
  experiment_name: calculator
