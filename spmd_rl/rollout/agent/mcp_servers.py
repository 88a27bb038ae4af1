"""Offers the tools of MCP servers, through the official SDK.

A server runs once at start, to list its tools, and again from its first call. So a job that never samples holds none.
"""

import asyncio
import functools
import json
import logging
import os
import re
import sys
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import IO, Any

import httpx2
from anyio.from_thread import start_blocking_portal
from mcp import Client, MCPError, StdioServerParameters, types
from mcp.client.stdio import get_default_environment, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from spmd_rl.console import warn
from spmd_rl.errors import UsageError
from spmd_rl.rollout.agent import mcp_guard
from spmd_rl.rollout.agent.mcp_config import KEY, ServerEntry, read_servers
from spmd_rl.rollout.agent.user_calls import ToolFailure
from spmd_rl.rollout.pool import EPISODE_TASKS

_LEAST_START_SECONDS = 60
_SHOWN_LOG_BYTES = 4000
_LONGEST_LOG_BYTES = 1 << 20


def _skip_stray_output(record: logging.LogRecord) -> bool:
    """The SDK logs a traceback for each line that a server prints to its standard output."""
    if is_stray := record.getMessage().startswith("Failed to parse JSONRPC"):
        _warn_of_stray_output()
    return not is_stray


@functools.cache
def _warn_of_stray_output() -> None:
    warn(f"{KEY}: a server prints lines that are not MCP, which are ignored. It should log to its standard error")


logging.getLogger("mcp.client.stdio").addFilter(_skip_stray_output)


def load_mcp_tools(path: str, timeout: float, taken: list[str]) -> list[tuple[Any, dict[str, Any]]]:
    """Each tool's function and schema. A name that is `taken` or shared gets its server's name in front."""
    servers = [_Server(name, entry, timeout) for name, entry in read_servers(path).items()]
    with start_blocking_portal() as portal:  # a thread, since a notebook's main thread has a loop already
        listings = [portal.start_task_soon(server.list_tools) for server in servers]
        found = [(server, tool) for server, tools in zip(servers, listings, strict=True) for tool in tools.result()]
    uses = Counter([*taken, *(tool.name for _, tool in found)])
    tools = []
    for server, tool in found:
        name = tool.name if uses[tool.name] == 1 else re.sub(r"[^\w-]", "_", server.name) + f"_{tool.name}"
        function = {"name": name, "description": tool.description or "", "parameters": tool.input_schema}
        tools.append((server.function(tool.name), {"type": "function", "function": function}))
    return tools


class _Server:
    """A server that a rank's episodes share. One that dies, or lets a call time out, is replaced at the next call."""

    def __init__(self, name: str, entry: ServerEntry, timeout: float) -> None:
        self.name = name
        self._entry = entry
        self._timeout = timeout
        self._start_seconds = max(timeout, _LEAST_START_SECONDS)
        self._connection: _Connection | None = None

    async def list_tools(self) -> list[types.Tool]:
        where = f"{KEY}: the server {self.name!r}"
        with tempfile.TemporaryFile("a+") as log:
            try:
                async with asyncio.timeout(self._start_seconds), _connect(self._entry, log) as client:
                    tools = await _all_tools(client)
            except Exception as error:
                raise UsageError(f"{where} did not start: {_explain(error, log)}") from None
        if not tools:
            raise UsageError(f"{where} has no tools")
        return [tool for tool in tools if tool.name not in self._entry.disabled_tools]

    def function(self, tool: str) -> Callable[..., Awaitable[Any]]:
        async def call(**arguments: Any) -> Any:
            try:
                result = await self._current().call(tool, arguments, self._timeout)
            except SessionNotFoundError:  # an idle session has expired, so the call was not made
                result = await self._current().call(tool, arguments, self._timeout)
            if result.is_error:
                raise ToolFailure(_text_of(result))
            if any(isinstance(block, types.ImageContent) for block in result.content):
                return list(map(_block_part, result.content))
            return _text_of(result)

        return call

    def _current(self) -> "_Connection":
        if self._connection is None or self._connection.is_retired:
            self._connection = _Connection(self.name, self._entry, self._start_seconds)
        return self._connection


class _Connection:
    """One run of a server. Once it is retired, it ends with its last open call, so that those still get answers."""

    def __init__(self, name: str, entry: ServerEntry, start_seconds: float) -> None:
        self.is_retired = False
        self._name = name
        self._open_calls = 0
        self._client: Client | None = None
        self._has_started = asyncio.Event()
        self._may_end = asyncio.Event()
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115 (it lasts as long as this object)
        self._failure = ""
        # The SDK's contexts must end in the task that entered them. By its name, it is cancelled with the episodes.
        self._task = asyncio.create_task(self._hold(entry, start_seconds), name=EPISODE_TASKS)

    async def call(self, tool: str, arguments: dict[str, Any], timeout: float) -> types.CallToolResult:
        await self._has_started.wait()
        if self._client is None:
            raise self._lost("did not start", self._failure)
        if os.fstat(self._log.fileno()).st_size > _LONGEST_LOG_BYTES:
            self._log.truncate(0)
        self._open_calls += 1
        try:
            async with asyncio.timeout(timeout):
                return await self._client.call_tool(tool, arguments)
        except (TimeoutError, SessionNotFoundError):
            self.is_retired = True
            raise
        except ConnectionClosedError as error:
            self.is_retired = True
            raise self._lost("closed the connection", _explain(error, self._log)) from None
        except MCPError as error:
            raise ToolFailure(error.message) from None
        finally:
            self._open_calls -= 1
            if self.is_retired and not self._open_calls:
                self._may_end.set()

    async def _hold(self, entry: ServerEntry, start_seconds: float) -> None:
        try:
            async with asyncio.timeout(start_seconds) as limit, _connect(entry, self._log) as client:
                await _all_tools(client)  # or the SDK asks after each reply, behind all calls that wait
                limit.reschedule(None)
                self._client = client
                self._has_started.set()
                await self._may_end.wait()
        except Exception as error:
            self._failure = _explain(error, self._log)
        finally:
            self.is_retired = True
            self._has_started.set()

    def _lost(self, event: str, detail: str) -> ConnectionError:
        """The detail is a note, which the user sees and the model does not: a server's log may hold secrets."""
        error = ConnectionError(f"the server {self._name} {event}")
        error.add_note(detail)
        return error


@asynccontextmanager
async def _connect(entry: ServerEntry, log: IO[str]) -> AsyncIterator[Client]:
    async with AsyncExitStack() as stack:
        if entry.url:
            limits = httpx2.Limits(max_connections=None)  # the limits on calls and on time are ours
            http = httpx2.AsyncClient(headers=entry.headers, timeout=None, limits=limits)
            await stack.enter_async_context(http)
            transport = streamable_http_client(entry.url, http_client=http, keep_open_on_network_error=True)
        else:
            transport = stdio_client(_under_guard(entry), errlog=log)  # type: ignore[arg-type]
        yield await stack.enter_async_context(Client(transport))


async def _all_tools(client: Client) -> list[types.Tool]:
    pages = [await client.list_tools()]
    while cursor := pages[-1].next_cursor:
        pages.append(await client.list_tools(cursor=cursor))
    return [tool for page in pages for tool in page.tools]


def _under_guard(entry: ServerEntry) -> StdioServerParameters:
    """The guard gets our environment, which it needs to import us. The server gets the SDK's few variables."""
    server = json.dumps([[entry.command, *entry.args], get_default_environment() | entry.env, entry.cwd])
    environment = os.environ | {mcp_guard.SERVER_VARIABLE: server}
    return StdioServerParameters(command=sys.executable, args=["-m", mcp_guard.__name__], env=environment)


def _explain(error: BaseException, log: IO[str]) -> str:
    """The error, and the end of the server's standard error."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    cause = "it did not answer in time" if isinstance(error, TimeoutError) else str(error.__cause__ or error)
    start = max(0, os.fstat(log.fileno()).st_size - _SHOWN_LOG_BYTES)
    written = os.pread(log.fileno(), _SHOWN_LOG_BYTES, start).decode(errors="replace").strip()
    return f"{cause}. Its standard error:\n{written}" if written else cause


def _text_of(result: types.CallToolResult) -> str:
    text = "\n".join(map(_block_text, result.content))
    if not text.strip() and result.structured_content not in (None, {"result": text}):  # the SDK wraps a plain one so
        return json.dumps(result.structured_content, ensure_ascii=False)
    return text


def _block_part(block: types.ContentBlock) -> Any:
    if isinstance(block, types.ImageContent):
        return {"type": "image", "source": {"media_type": block.mime_type, "data": block.data}}
    return _block_text(block)


def _block_text(block: types.ContentBlock) -> str:
    part = block.resource if isinstance(block, types.EmbeddedResource) else block
    if isinstance(part, types.TextContent | types.TextResourceContents):
        return part.text
    if isinstance(part, types.ResourceLink):
        return str(part.uri)
    return f"[{part.mime_type or 'binary content'} left out]"
