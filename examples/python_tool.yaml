# GSM8K with the built-in python tool, whose code runs in the sandbox.
#   torchrun --nproc_per_node=8 -m spmd_rl train examples/gsm8k.yaml examples/python_tool.yaml
rollout:
  multi_turn:
    enable: true
    builtin_tools: [python]
    tool_timeout: 10
    max_assistant_turns: 6
data:
  max_prompt_length: 768
  max_response_length: 1024
trainer:
  experiment_name: python_tool
