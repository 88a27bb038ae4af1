"""The built-in `python` tool, which runs the model's code in the sandbox."""

from typing import Any

from spmd_rl import sandbox
from spmd_rl.rollout.agent.user_calls import ToolFailure

_SCHEMA = {
    "name": "python",
    "description": "Runs a Python program and returns what it prints. Nothing is kept from one call to the next.",
    "parameters": {
        "type": "object",
        "properties": {"code": {"type": "string", "description": "The program. Use print() to see a result."}},
        "required": ["code"],
    },
}


def load_python_tool(timeout: float) -> tuple[Any, dict[str, Any]]:
    """The tool's function and schema. Raises UsageError where code cannot be confined."""
    sandbox.check()

    async def python(code: Any = None, **others: Any) -> str:
        if others:
            raise ToolFailure(f"the only argument is code, not {min(others)!r}")
        if not isinstance(code, str):
            raise ToolFailure("code must be a string")
        result = await sandbox.run(code, timeout=timeout)  # which queues programs, and does not count their wait
        if result.timed_out:
            raise TimeoutError
        output = "\n".join(text.rstrip() for text in (result.stdout, result.stderr) if text.strip())
        if result.exit_code:
            raise ToolFailure(f"the program ended with status {result.exit_code}\n{output}".rstrip())
        return output or "The program printed nothing."

    return python, {"type": "function", "function": _SCHEMA}
