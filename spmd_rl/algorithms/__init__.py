"""Pure tensor functions: no I/O and no collectives. Token tensors are flat, and hold trained tokens only."""
