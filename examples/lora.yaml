# GRPO on LoRA adapters, which want a higher learning rate. It needs peft, which the `lora` extra installs.
#   torchrun --nproc_per_node=8 -m spmd_rl train examples/gsm8k.yaml examples/lora.yaml
model:
  lora_rank: 32
  lora_alpha: 32
actor:
  optim: {lr: 1e-5}
  use_kl_loss: true
trainer:
  experiment_name: gsm8k_lora
