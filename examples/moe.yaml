# Qwen3-30B-A3B on 8 GPUs of 80 GB, after a task's config. That it fits is an estimate: see docs/moe.md.
# The node needs about 600 GiB of host memory.
#   torchrun --nproc_per_node=8 -m spmd_rl train examples/gsm8k.yaml examples/moe.yaml
model:
  path: Qwen/Qwen3-30B-A3B
  enable_gradient_checkpointing: true
data:
  max_response_length: 4096
rollout:
  tensor_model_parallel_size: 4
  enable_rollout_routing_replay: true
actor:
  fsdp_config: {optimizer_offload: true}
trainer:
  experiment_name: moe
