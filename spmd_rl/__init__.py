"""RL post-training for language models: one program per GPU, and no orchestrator."""

from importlib import import_module
from typing import Any

# Resolved on first use, so that `--help` and reward workers never import torch.
_HOMES = {"DataProto": "spmd_rl.batch", "map_sharded": "spmd_rl.parallel.sharded", "OutOfRoom": "spmd_rl.errors"}
_HOMES |= dict.fromkeys(
    ("BaseInteraction", "BaseTool", "OpenAIFunctionToolSchema", "ToolResponse", "function_tool", "rollout_trace_op"),
    "spmd_rl.compat.verl.tools",
)
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if name in ("balance", "padding"):
        return import_module(f"spmd_rl.{name}")
    raise AttributeError(f"module 'spmd_rl' has no attribute {name!r}")
