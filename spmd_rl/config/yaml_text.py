"""Reads YAML as people write it."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from spmd_rl.errors import UsageError

_MAX_NODES = 100_000  # a few lines of aliases can stand for billions


class Scalar(str):
    """Unquoted text with YAML's reading of it, so that `007` or `no` can stay text where text is wanted."""

    value: Any


def parse_yaml(text: str, source: str) -> Any:
    """Nested dicts and lists of `str` (quoted) and `Scalar` (unquoted)."""
    try:
        root = yaml.compose(text, yaml.SafeLoader)
        return None if root is None else _Builder(source).build(root)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        hint = " (YAML allows no tabs here: use spaces)" if "\\t" in str(error.problem) else ""
        raise UsageError(f"{source}, line {line + 1}: {error.problem}{hint}") from error
    except yaml.YAMLError as error:
        raise UsageError(f"{source}: {error}") from error
    except RecursionError:
        raise UsageError(f"{source} is nested too deeply") from None


def read_yaml(path: str) -> dict[str, Any]:
    try:
        raw = Path(os.path.expanduser(path)).read_bytes()  # noqa: PTH111 (Path's raises for an unknown user)
    except OSError as error:
        raise UsageError(f"cannot read the config file {path}: {error.strerror}. Set keys as key=value") from None
    document = parse_yaml(_untab(_decode(raw)), path)
    if not isinstance(document, dict | None):
        raise UsageError(f"{path} must hold sections and keys, such as `model:` and under it `path: ...`")
    return document or {}


def plain(node: Any) -> Any:
    """The values that YAML means."""
    if isinstance(node, dict):
        return {name: plain(value) for name, value in node.items()}
    if isinstance(node, list):
        return [plain(value) for value in node]
    return node.value if isinstance(node, Scalar) else node


def _decode(raw: bytes) -> str:
    if raw[:2] in (b"\xff\xfe", b"\xfe\xff"):
        return raw.decode("utf-16", errors="replace")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")


def _untab(text: str) -> str:
    """Tabs are unambiguous as indentation only where no line is indented with spaces."""
    if re.search(r"^\t* +[^\s#]", text, re.MULTILINE):
        return text
    return re.sub(r"^\t+", lambda tabs: "  " * len(tabs[0]), text, flags=re.MULTILINE)


class _Builder:
    def __init__(self, source: str) -> None:
        self._source, self._nodes = source, 0

    def build(self, node: yaml.Node) -> Any:
        self._nodes += 1
        if self._nodes > _MAX_NODES:
            raise UsageError(f"{self._source} holds more than {_MAX_NODES} values")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item) for item in node.value]
        assert isinstance(node, yaml.ScalarNode)
        if node.style:
            return node.value
        scalar = Scalar(node.value)
        scalar.value = _meaning(node.value)
        return scalar

    def _mapping(self, node: yaml.MappingNode) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for name_node, value_node in node.value:
            name, value = str(name_node.value), self.build(value_node)
            if name in own:
                raise UsageError(f"{self._source}, line {name_node.start_mark.line + 1}: {name} is given twice")
            if name == "<<":
                for base in value if isinstance(value, list) else [value]:
                    inherited = (base if isinstance(base, dict) else {}) | inherited
            else:
                own[name] = value
        return inherited | own


def _meaning(text: str) -> Any:
    words = {"": None, "~": None, "null": None, "none": None, "true": True, "false": False}
    if text.lower() in words:
        return words[text.lower()]
    if re.fullmatch(r"[-+]?\d[\d_]{0,99}(?<!_)", text):
        return int(text.replace("_", ""))
    if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|[-+]?\.inf", text):
        return float(text.replace(".inf", "inf"))
    return text
