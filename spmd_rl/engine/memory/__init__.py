"""GPU memory: token budgets, estimates and offload."""
