"""Reads YAML into plain Python values."""

import io
import os
import re
from pathlib import Path
from typing import Any

import yaml
from omegaconf._yaml import get_yaml_loader

from spmd_rl.errors import UsageError
from spmd_rl.text import read_lines

# OmegaConf.load itself would also parse every `${`, which is often LaTeX here.
_Constructor = get_yaml_loader(max_yaml_expanded_nodes=100_000)  # refuses repeated keys and runaway aliases


class _Float(float):
    """Remembers its spelling, for a key that takes text: a run named 1e-6 must not become 1e-06."""

    text: str


def _construct_float(constructor: Any, node: yaml.ScalarNode) -> _Float:
    number = _Float(constructor.construct_yaml_float(node))
    number.text = node.value
    return number


class _Int(int):
    """Likewise: a run named 8_128 must not become 8128."""

    text: str


def _construct_int(constructor: Any, node: yaml.ScalarNode) -> int:
    number = _Int(constructor.construct_yaml_int(node))
    number.text = node.value
    return int(number) if str(number) == number.text else number


_Constructor.add_constructor("tag:yaml.org,2002:float", _construct_float)
_Constructor.add_constructor("tag:yaml.org,2002:int", _construct_int)


class _Typed(yaml.BaseLoader):
    """Types unquoted values much as YAML 1.2 does. PyYAML's own rules make `1e-6` text, `010` 8 and `no` false."""


for _kind, _pattern in {
    "null": r"|~|null|Null|NULL|none|None|NONE",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+|\.inf)",
    "merge": "<<",
}.items():
    _Typed.add_implicit_resolver(f"tag:yaml.org,2002:{_kind}", re.compile(rf"({_pattern})\Z"), None)


def parse_yaml(text: str, source: str, as_text: bool = False) -> Any:
    """Returns the values in `text`. With `as_text`, all of them are strings."""
    try:
        root = yaml.compose(text, yaml.BaseLoader if as_text else _Typed)
        return None if root is None else _Constructor("").construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = " (YAML allows no tabs here: use spaces)" if "\\t" in str(error.problem) else ""
        if "escape" in str(error.problem):
            hint = " (use single quotes around text with backslashes)"
        if "'?'" in str(error.problem):
            hint = " (inside brackets, put quotes around text with a ?)"
        raise UsageError(f"{source}, line {line}: {error.problem}{hint}") from error
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, RecursionError) as error:
        raise UsageError(f"{source} is not valid YAML: {error}") from None


def read_yaml(path: str) -> dict[str, Any]:
    try:
        raw = Path(os.path.expanduser(path)).read_bytes()  # noqa: PTH111 (Path's raises for an unknown user)
    except OSError as error:
        raise UsageError(f"cannot read the config file {path}: {error.strerror}. Set keys as key=value") from None
    except ValueError as error:  # a character that no file name can hold
        raise UsageError(f"cannot read the config file {path!r}: {error}") from None
    document = parse_yaml("".join(read_lines(io.BytesIO(raw), path)), path)
    if not isinstance(document, dict | None):
        raise UsageError(f"{path} must hold sections and keys, such as `model:` and under it `path: ...`")
    return document or {}
