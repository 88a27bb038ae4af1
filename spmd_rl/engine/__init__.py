"""The trainable model: FSDP2, packing, attention, the log-prob head and the optimizer."""
