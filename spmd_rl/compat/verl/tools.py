"""What tools and interactions that were written for verl import. New ones need none of it."""

import copy
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


@dataclass
class ToolResponse:
    """What a tool's `execute` may return. Any object with `text` will do, and so will the text itself."""

    text: str | None = None
    image: Any = None  # or a list of them
    video: None = None

    def __post_init__(self) -> None:
        if self.video:
            raise ValueError("only text and images are supported, not video")


class OpenAIFunctionToolSchema(dict[str, Any]):
    """A dict that can also be read as verl's pydantic model is: `schema.function.name`."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return OpenAIFunctionToolSchema(self[name]) if isinstance(self[name], dict) else self[name]

    @classmethod
    def model_validate(cls, schema: dict[str, Any]) -> "OpenAIFunctionToolSchema":
        return cls(schema)

    def model_dump(self, **options: Any) -> dict[str, Any]:
        return copy.deepcopy(dict(self))


class BaseTool:
    """A subclass adds `execute`."""

    def __init__(self, config: dict[str, Any], tool_schema: OpenAIFunctionToolSchema | None) -> None:
        self.config = config
        self.tool_schema = tool_schema  # get_openai_tool_schema may read it
        self.tool_schema = tool_schema or self.get_openai_tool_schema()
        if not self.tool_schema:
            raise ValueError("it needs a tool_schema, in the YAML file or from get_openai_tool_schema")
        self.name = self.tool_schema["function"]["name"]

    def get_openai_tool_schema(self) -> OpenAIFunctionToolSchema | None:
        return self.tool_schema

    async def create(self, instance_id: str | None = None, **kwargs: Any) -> tuple[str, ToolResponse]:
        return instance_id or uuid.uuid4().hex, ToolResponse()

    async def release(self, instance_id: str, **kwargs: Any) -> None:
        """Has nothing to free."""


class BaseInteraction:
    """A subclass adds `generate_response`."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.config = config
        self.name = config.get("name", "interaction_agent")

    async def start_interaction(self, instance_id: str | None = None, **kwargs: Any) -> str:
        return instance_id or uuid.uuid4().hex

    async def finalize_interaction(self, instance_id: str | None = None, **kwargs: Any) -> None:
        """Has nothing to free."""


@dataclass(frozen=True)
class FunctionTool:
    name: str | None
    schema: dict[str, Any] | None


def function_tool(name: Any = None, *, schema: dict[str, Any] | None = None) -> Any:
    """In a file that uses it, only functions with this decorator are tools. They may return (response, reward)."""

    def mark(function: Any) -> Any:
        function.as_tool = FunctionTool(None if callable(name) else name, schema)
        return function

    return mark(name) if callable(name) else mark


def rollout_trace_op(function: F) -> F:
    """verl traces calls with this decorator. Here they are in the run's samples anyway."""
    return function
