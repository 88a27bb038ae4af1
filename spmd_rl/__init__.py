"""RL post-training for language models: one program per GPU, and no orchestrator."""

from importlib import import_module
from typing import Any

# Resolved on first use, so that `--help` and reward workers never import torch.
_NAMES = {
    "api": "train sft dpo generate evaluate Run",
    "types": "Task TaskResult TaskSource",
    "errors": "UsageError RunError Stopped OutOfRoom",
    "batch": "DataProto",
    "reward.judge": "Judge",
    "parallel.sharded": "map_sharded",
    "compat.verl.tools": "BaseInteraction BaseTool OpenAIFunctionToolSchema ToolResponse function_tool "
    "rollout_trace_op",
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"spmd_rl.{_HOMES[name]}"), name)
    if name in ("balance", "padding", "sandbox"):
        return import_module(f"spmd_rl.{name}")
    raise AttributeError(f"module 'spmd_rl' has no attribute {name!r}")
