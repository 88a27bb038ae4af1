"""Reads the `mcpServers` JSON file that MCP clients share."""

import io
import json
import os
import re
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from spmd_rl.errors import UsageError
from spmd_rl.text import read_lines

KEY = "rollout.multi_turn.mcp_config_path"
_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")


class ServerEntry(BaseModel):
    """One server. Other keys, such as `autoApprove`, are for other clients."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    type: Literal["stdio", "http", "streamable-http", "streamable_http", "streamableHttp"] | None = None
    command: str = ""
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str = "."
    url: str = ""
    headers: dict[str, str] = {}
    disabled_tools: list[str] = Field([], alias="disabledTools")


def read_servers(path: str) -> dict[str, ServerEntry]:
    """The servers that are not disabled, by name."""
    try:
        raw = Path(path).expanduser().read_bytes()
        document = json.loads("".join(read_lines(io.BytesIO(raw), path)))
    except OSError as error:
        raise UsageError(f"{KEY}: cannot read {path}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        hint = "JSON allows no comments and no comma after the last item"
        raise UsageError(f"{KEY}: {path}, line {error.lineno}: {error.msg} ({hint})") from None
    entries = document.get("mcpServers", document.get("servers")) if isinstance(document, dict) else None
    if not (isinstance(entries, dict) and all(isinstance(entry, dict) for entry in entries.values())):
        raise UsageError(f'{KEY}: {path} must look like {{"mcpServers": {{"NAME": {{"command": "..."}}}}}}')
    enabled = {name: entry for name, entry in entries.items() if entry.get("disabled") is not True}
    if not enabled:
        raise UsageError(f"{KEY}: {path} has no server that is enabled")
    return {name: _checked(entry, f"{KEY}: {path}: the server {name!r}") for name, entry in enabled.items()}


def _checked(entry: dict[str, Any], where: str) -> ServerEntry:
    """No message quotes a value, which may be a secret."""
    known = [field.alias or name for name, field in ServerEntry.model_fields.items()]
    ours = {key: value for key, value in entry.items() if key in known and value is not None}
    if entry.get("envFile") or "${input:" in json.dumps(ours):
        raise UsageError(
            f"{where}: `envFile` and ${{input:...}} are an editor's. Write ${{NAME}}, and set that variable"
        )
    try:
        server = ServerEntry.model_validate(_expanded(ours, where))
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"{where}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    if entry.get("disabled"):
        raise UsageError(f"{where}: disabled must be true or false")
    if bool(server.command) == bool(server.url):
        raise UsageError(f"{where} needs either `command` or `url`")
    return server


def _expanded(value: Any, where: str) -> Any:
    """The value with each `${NAME}` replaced from the environment."""

    def look_up(match: re.Match[str]) -> str:
        folders = {"workspaceFolder": str(Path.cwd()), "userHome": str(Path.home())}  # as editors name them
        if (found := os.environ.get(match[1], folders.get(match[1], match[2]))) is None:
            raise UsageError(f"{where} needs the environment variable {match[1]}, which is not set")
        return found

    if isinstance(value, dict):
        return {key: _expanded(each, where) for key, each in value.items()}
    if isinstance(value, list):
        return [_expanded(each, where) for each in value]
    return _VARIABLE.sub(look_up, value) if isinstance(value, str) else value
