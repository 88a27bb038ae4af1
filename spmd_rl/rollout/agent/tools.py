"""One episode's use of tools. Whatever goes wrong with a call becomes its reply, and is counted."""

import asyncio
import copy
import inspect
import json
import traceback
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

from spmd_rl.compat.verl.tools import ToolResponse
from spmd_rl.config.schema import MultiTurnConfig
from spmd_rl.images import Image, content_of
from spmd_rl.rollout.agent.conversation import is_image_part, read_image
from spmd_rl.rollout.agent.parsers import ToolCall
from spmd_rl.rollout.agent.plugins import Plugin
from spmd_rl.rollout.agent.user_calls import ToolFailure, UserCalls
from spmd_rl.rollout.episode import Episode
from spmd_rl.types import Message

COUNTS = ("calls", "malformed", "unknown", "errors", "timeouts", "truncated")
Parts = list[str | Image]


class ToolSession:
    def __init__(
        self,
        tools: dict[str, Plugin],
        episode: Episode,
        config: MultiTurnConfig,
        slots: asyncio.Semaphore,
        report: Callable[[str, str], None],
    ) -> None:
        """`report` takes a failure's headline and traceback."""
        self._report = report
        self._tools = tools
        self._episode = episode
        self._config = config
        self._slots = slots
        self._instances: dict[str, asyncio.Task[Any]] = {}
        self._counts = episode.trajectory.metrics
        self._counts |= {f"tools/{name}": 0 for name in COUNTS if tools}
        self.rewards: list[float] = []

    async def answer(self, calls: list[ToolCall]) -> list[Message]:
        """Makes the calls at once, and replies in their order."""
        most = self._config.max_parallel_calls
        calls = calls[:most] + [call._replace(problem=f"at most {most} calls a turn") for call in calls[most:]]
        results = await asyncio.gather(*map(self._result, calls))
        self.rewards += [reward for _, reward in results if reward is not None]
        return [self._reply(call, parts) for call, (parts, _) in zip(calls, results, strict=True)]

    async def release(self) -> None:
        async def release_one(name: str, creation: asyncio.Task[Any]) -> None:
            await asyncio.wait([creation])
            if not creation.exception():
                try:
                    await self._tools[name].call(self._tools[name].target.release, creation.result())
                except Exception:
                    self._counts["tools/errors"] += 1
                    self._report(f"releasing the tool {name} failed (tools/errors)", traceback.format_exc())

        await asyncio.gather(*(release_one(*entry) for entry in self._instances.items()))

    async def _result(self, call: ToolCall) -> tuple[Parts, float | None]:
        self._counts["tools/calls"] += 1
        if call.problem:
            return self._failure("malformed", call.problem)
        if call.name not in self._tools:
            return self._failure("unknown", f"there is no tool {call.name!r}; the tools are {', '.join(self._tools)}")
        try:
            async with self._slots:
                return await self._execute(call, self._tools[call.name])
        except TimeoutError:
            self._report(
                f"the tool {call.name} timed out; the model is told so (tools/timeouts)", traceback.format_exc()
            )
            return self._failure("timeouts", f"{call.name} did not answer in time")
        except ToolFailure as error:
            self._report(f"the tool {call.name} reported an error; the model is told so (tools/errors)", str(error))
            return self._failure("errors", str(error))
        except Exception as error:
            self._report(f"the tool {call.name} failed; the model is told so (tools/errors)", traceback.format_exc())
            return self._failure("errors", f"{call.name} failed: {type(error).__name__}: {error}")

    async def _execute(self, call: ToolCall, tool: Plugin) -> tuple[Parts, float | None]:
        is_function = inspect.isfunction(inspect.unwrap(tool.target))
        response, reward, metrics = await (_call_function if is_function else self._call_instance)(call, tool)
        for name, value in (metrics or {}).items():
            if isinstance(value, Real):
                key = f"tools/{call.name}/{name}"
                self._counts[key] = self._counts.get(key, 0) + float(value)
        return await self._parts(call.name, response), None if reward is None else float(reward)

    async def _parts(self, tool: str, response: Any) -> Parts:
        """A response is text, any value for JSON, an image, or a list of images and texts."""
        items = list(response) if isinstance(response, list | tuple) else [response]
        if not any(map(_is_picture, items)):
            return [_as_text(response)]
        items = [item["text"] if _is_text_part(item) else item for item in items]
        if self._episode.chat_format.source.sees:
            read = (self._image(item) if _is_picture(item) else _as_text(item) for item in items)
            return await asyncio.to_thread(list, read)
        advice = "Set model.use_vision_tower=true, for a model that can see"
        self._report(f"the tool {tool} replied with an image, which is left out. {advice}", "")
        return [f"[{_media_type(item)} left out]" if _is_picture(item) else _as_text(item) for item in items]

    def _image(self, item: Any) -> Image:
        image = read_image(item, "its reply")
        self._episode.chat_format.source.vision.layout(image)  # so that a size that it refuses is the tool's error
        return image

    async def _call_instance(self, call: ToolCall, tool: Plugin) -> tuple[Any, ...]:
        if call.name not in self._instances:
            self._instances[call.name] = asyncio.create_task(self._create(call.name, tool))
        instance_id = await asyncio.shield(self._instances[call.name])  # so that an abort still leads to a release
        arguments = self._row_arguments(call.name, "execute_kwargs")
        response, reward, metrics = await tool.call(tool.target.execute, instance_id, call.arguments, **arguments)
        return _unwrapped(response), reward, metrics

    async def _create(self, name: str, tool: Plugin) -> Any:
        """Makes an instance. The row's arguments go in both of the places where verl's tools look for them."""
        arguments = self._row_arguments(name, "create_kwargs")
        if inspect.getfullargspec(tool.target.create).varkw:
            arguments = arguments | {"create_kwargs": arguments}
        assert isinstance(tool.call, UserCalls)
        # It may wait for a sandbox that a paused episode holds, so an update does not count towards its time.
        created = await tool.call.within(self._episode.time_limit, partial(tool.target.create, **arguments))
        return created[0] if isinstance(created, tuple) else created

    def _row_arguments(self, tool: str, kind: str) -> dict[str, Any]:
        """A copy of these arguments alone: the rest of `extra_info` may be large."""
        tools = present(self._episode.task.extra_info.get("tools_kwargs"))
        return copy.deepcopy(present(present(tools.get(tool)).get(kind)))

    def _reply(self, call: ToolCall, parts: Parts) -> Message:
        """A tool's message. Some templates print its name, so that is never one that the model made up."""
        name = call.name if call.name in self._tools else "unknown"
        if not any(isinstance(part, Image) for part in parts):
            parts = ["\n".join(map(str, parts))]
        most = self._config.max_tool_response_length
        if sum(lengths := [len(part) for part in parts if isinstance(part, str)]) > most:
            self._counts["tools/truncated"] += 1
            most //= len(lengths)
        parts = [_shortened(part, most) if isinstance(part, str) else part for part in parts]
        return {"role": "tool", "name": name, **content_of(parts)}

    def _failure(self, kind: str, cause: str) -> tuple[Parts, None]:
        self._counts[f"tools/{kind}"] += 1
        return [f"Error: {cause}"], None


async def _call_function(call: ToolCall, tool: Plugin) -> tuple[Any, ...]:
    """Returns (response, reward, metrics). A tuple is read as those only under verl's decorator."""
    result = await tool.call(tool.target, **call.arguments)
    response, *more = result if isinstance(result, tuple) and hasattr(tool.target, "as_tool") else (result,)
    return (_unwrapped(response) if isinstance(response, ToolResponse) else response, *more, None, None)[:3]


def _unwrapped(response: Any) -> Any:
    """What verl's ToolResponse holds: its images, and then its text."""
    text = getattr(response, "text", response)
    images = getattr(response, "image", None) if text is not response else None
    return [*(images if isinstance(images, list) else [images]), *filter(None, [text])] if images else text


def _is_picture(item: Any) -> bool:
    """A search's result may have the type "image" too, with only an address. That stays JSON."""
    if not isinstance(item, dict):
        return is_image_part(item)
    source = item.get("source")
    has_pixels = is_image_part(item.get("image")) or isinstance(item.get("image"), bytes)  # as TRL's tools reply
    return is_image_part(item) and (has_pixels or (isinstance(source, dict) and "data" in source))


def _is_text_part(item: Any) -> bool:
    return isinstance(item, dict) and item.keys() == {"type", "text"}


def _media_type(item: Any) -> str:
    return (item.get("source") or {}).get("media_type", "image") if isinstance(item, dict) else "image"


def present(struct: dict[str, Any] | None) -> dict[str, Any]:
    """The entries that are not null. Parquet gives a row the keys of all others, as nulls."""
    return {name: value for name, value in (struct or {}).items() if value is not None}


def _as_text(result: Any) -> str:
    if result is None or isinstance(result, str):
        return result or ""
    return json.dumps(result, ensure_ascii=False, default=str)


def _shortened(text: str, most: int) -> str:
    text = text.encode(errors="replace").decode()  # a tokenizer refuses half of a character
    return text if len(text) <= most else f"{text[: most // 2]}...(cut)...{text[len(text) - (most - most // 2) :]}"
