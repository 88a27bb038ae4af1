"""Training: FSDP2, packing, attention, the head and the optimizer. Engines that sample are in rollout/backends."""
