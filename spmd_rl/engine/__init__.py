"""The training engine (those that sample are in rollout/backends): FSDP2, packing, attention, the log-prob head and the optimizer."""
