"""Loads tools and interactions: classes by verl's contract, plain functions, our own tools and MCP servers'."""

import inspect
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from transformers.utils import chat_template_utils

from spmd_rl.compat.verl.tools import FunctionTool, OpenAIFunctionToolSchema
from spmd_rl.config.schema import MultiTurnConfig
from spmd_rl.config.yaml_text import read_yaml
from spmd_rl.errors import UsageError
from spmd_rl.rollout.agent.python_tool import load_python_tool
from spmd_rl.rollout.agent.user_calls import DirectCalls, UserCalls
from spmd_rl.usercode import describe_failure, import_by_name, load_module

_KEY = "rollout.multi_turn"


@dataclass(frozen=True)
class Plugin:
    """A tool or an interaction. `target` is an instance of the user's class, or a function."""

    target: Any
    call: UserCalls | DirectCalls
    schema: dict[str, Any] | None = None


def load_tools(config: MultiTurnConfig) -> dict[str, Plugin]:
    found = [_class_tool(entry) for entry in _entries(config.tool_config_path, "tool_config_path", "tools")]
    if config.function_tool_path:
        found += [(function, _schema_of(function)) for function in _public_functions(config.function_tool_path)]
    tools: dict[str, Plugin] = {}

    def add(target: Any, schema: dict[str, Any], is_ours: bool = False) -> None:
        if (name := schema["function"]["name"]) in tools:
            raise UsageError(f"{_KEY}: two tools are named {name!r}")
        tools[name] = Plugin(target, DirectCalls() if is_ours else UserCalls(name, target, config.tool_timeout), schema)

    for target, schema in found:
        add(target, schema)
    if "python" in config.builtin_tools:
        add(*load_python_tool(config.tool_timeout), is_ours=True)
    for target, schema in _mcp_tools(config, taken=list(tools)):
        add(target, schema, is_ours=True)
    return tools


def load_interactions(config: MultiTurnConfig) -> dict[str, Plugin]:
    key = "interaction_config_path"
    interactions: dict[str, Plugin] = {}
    for entry in _entries(config.interaction_config_path, key, "interaction"):
        default = re.sub(r".*\.|Interaction$", "", entry["class_name"]).lower()  # as in verl: Gsm8kInteraction is gsm8k
        if (name := str(entry.get("name") or default)) in interactions:
            raise UsageError(f"{_KEY}: two interactions are named {name!r}")
        target = _instantiate(entry, key, ("start_interaction", "generate_response", "finalize_interaction"))
        interactions[name] = Plugin(target, UserCalls(name, target, config.tool_timeout))
    return interactions


def _mcp_tools(config: MultiTurnConfig, taken: list[str]) -> list[tuple[Any, dict[str, Any]]]:
    if not config.mcp_config_path:
        return []
    try:
        from spmd_rl.rollout.agent.mcp_servers import load_mcp_tools
    except ImportError as error:
        advice = "Install it from the project's folder with `pip install '.[mcp]'`"
        raise UsageError(f"{_KEY}.mcp_config_path needs the package mcp, 2.4 or later ({error}). {advice}") from None
    return load_mcp_tools(config.mcp_config_path, config.tool_timeout, taken)


def _entries(path: str | None, key: str, section: str) -> list[dict[str, Any]]:
    if not path:
        return []
    entries = read_yaml(path).get(section)
    if not (entries and isinstance(entries, list)):
        raise UsageError(f"{_KEY}.{key}: {path} needs a list under `{section}:`")
    for number, entry in enumerate(entries):
        if not (isinstance(entry, dict) and isinstance(entry.get("class_name"), str)):
            raise UsageError(f"{_KEY}.{key}: {path}: {section}[{number}] has no class_name")
    return entries


def _class_tool(entry: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The tool and its schema. A class may make its own schema, where the file gives none."""
    given = entry.get("tool_schema")
    typed = OpenAIFunctionToolSchema({"type": "function"} | given) if isinstance(given, dict) else None
    wanted = f"{_KEY}.tool_config_path: {entry['class_name']} needs a tool_schema with function.name"
    try:
        tool = _instantiate(entry, "tool_config_path", ("create", "execute", "release"), typed)
    except UsageError as error:
        if typed:
            raise
        raise UsageError(f"{error}\n{wanted}, unless it makes its own") from error
    schema = given or getattr(tool, "tool_schema", None)
    function = schema.get("function") if isinstance(schema, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise UsageError(wanted)
    return tool, {"type": "function", "function": function}


def _instantiate(entry: dict[str, Any], key: str, methods: tuple[str, ...], *more: Any) -> Any:
    name = entry["class_name"]
    try:
        instance = import_by_name(name)(entry.get("config") or {}, *more)
    except Exception as error:
        raise UsageError(f"{_KEY}.{key}: cannot make a {name}: {describe_failure(error)}") from error
    if missing := [method for method in methods if not hasattr(instance, method)]:
        raise UsageError(f"{_KEY}.{key}: {name} lacks {', '.join(missing)}")
    return instance


def _public_functions(path: str) -> list[Callable[..., Any]]:
    module = load_module(path, f"{_KEY}.function_tool_path")
    functions: list[Callable[..., Any]] = [
        value
        for name, value in vars(module).items()
        if callable(value)
        and inspect.isfunction(inspect.unwrap(value))
        and value.__module__ == module.__name__
        and not name.startswith("_")
    ]
    if not functions:
        raise UsageError(f"{_KEY}.function_tool_path: {path} defines no function")
    return [function for function in functions if hasattr(function, "as_tool")] or functions


def _schema_of(function: Callable[..., Any]) -> dict[str, Any]:
    mark = getattr(function, "as_tool", FunctionTool(None, None))
    described = dict((mark.schema or _inferred_schema(function))["function"])
    return {"type": "function", "function": described | {"name": mark.name or described["name"]}}


def _inferred_schema(function: Callable[..., Any]) -> dict[str, Any]:
    """The schema from type hints and docstring. It adds a missing `Args:` section, which transformers wants."""
    doc = inspect.getdoc(function)
    if doc and "Args:" not in doc:
        arguments = "".join(f"    {name}: {name}\n" for name in inspect.signature(function).parameters)
        function.__doc__ = f"{doc.partition('Returns:')[0]}\n\nArgs:\n{arguments}"
    try:
        schema = chat_template_utils.get_json_schema(function)
    except Exception as error:
        advice = "A tool needs type hints and a docstring; a helper's name begins with _"
        raise UsageError(f"{_KEY}.function_tool_path: {function.__name__}: {error} {advice}") from error
    schema["function"].pop("return", None)
    return json.loads(json.dumps(schema))
