"""An MCP server written with the SDK. `FOLDER` gets a line for each start and clean end; `PORT_FD` serves HTTP."""

import asyncio
import ctypes
import os
import socket
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import uvicorn
from mcp import types
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError


def note(event, pid=None):
    with Path(os.environ["FOLDER"], "events").open("a") as file:
        file.write(f"{event} {pid or os.getpid()}\n")


@asynccontextmanager
async def lifespan(server):
    yield
    note("end")


server = MCPServer("test", lifespan=lifespan)


@server.tool()
def add(a: int, b: int) -> int:
    """Adds."""
    return a + b


@server.tool()
async def act(how: str, context: Context):
    if how == "refuse":
        raise ToolError("not today")
    if how == "die":
        print("my last words", file=sys.stderr, flush=True)
        os._exit(1)
    if how == "freeze":  # holds the GIL, so it notices neither a cancellation nor the end of its input
        note("frozen")
        ctypes.PyDLL(None).sleep(600)
    if how == "wait":
        await asyncio.sleep(600)
    if how == "draw":
        file = types.TextResourceContents(uri="file:///notes", text="notes")
        return ["a plot", Image(data=b"x", format="png"), types.EmbeddedResource(type="resource", resource=file)]
    if how == "header":
        return context.request_context.request.headers["x-token"]
    return f"{Path.cwd()} {os.environ.get('TOKEN')} {os.environ.get('NOT_PASSED')} {sys.argv[1:]}"


if __name__ == "__main__":
    note("start")
    if descriptor := os.environ.get("PORT_FD"):
        web = uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="error"))
        web.run([socket.socket(fileno=int(descriptor))])
    else:
        daemon = subprocess.check_output("setsid sleep 600 <&- >&- 2>&- & echo $!", shell=True)
        note("daemon", int(daemon))
        server.run()
