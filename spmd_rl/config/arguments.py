"""Reads a command's arguments, and the YAML files and mappings among them, as one flat list of settings."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from spmd_rl.compat.verl.hydra import FOLDER_FLAGS, NAME_FLAGS, read_named, read_with_defaults
from spmd_rl.compat.verl.keys import native_name
from spmd_rl.config.keys import NAMED_REWARD, Setting, is_key, type_of
from spmd_rl.config.schema import ALIASES
from spmd_rl.config.yaml_text import parse_yaml
from spmd_rl.errors import UsageError

Argument = str | os.PathLike[str] | Mapping[str, Any]
_URL_WITH_QUERY = re.compile(r"([\[,]\s*)(\w+://[^\s,\]']*\?[^\s,\]']*)")  # in a list, PyYAML would stop at the ?


def read_settings(arguments: Sequence[Argument]) -> list[Setting]:
    """Returns the settings in order, under the names that they were given. What Hydra's flags name comes first."""
    settings, others = _read_flags(arguments)
    for argument in others:
        if isinstance(argument, Mapping):
            settings += _from_trees([argument], "a mapping of settings", is_typed=True)
        elif not isinstance(argument, str | os.PathLike):
            raise UsageError(f"a setting is key=value, a YAML file or a mapping, not {argument!r}")
        elif isinstance(argument, os.PathLike) or _names_a_file(argument):
            settings += _from_trees(read_with_defaults(os.fspath(argument)), os.fspath(argument))
        elif argument.startswith("~"):  # Hydra's way to take a setting back
            name = argument[1:].partition("=")[0]
            settings = [setting for setting in settings if not f"{setting.name}.".startswith(f"{name}.")]
        else:
            name, _, text = argument.partition("=")
            name = name.strip().lstrip("+")
            settings += _from_trees([{name: _parse_value(name, text)}], name, is_typed=True)
    return settings


def _names_a_file(argument: str) -> bool:
    if argument.endswith((".yaml", ".yml")):
        return "=" not in argument or os.path.isfile(argument)  # noqa: PTH113 (Path's raises for a long name)
    return "=" not in argument and not re.fullmatch(r"~[\w.]+", argument)


def _read_flags(arguments: Sequence[Any]) -> tuple[list[Setting], list[Any]]:
    """Returns the settings of the config that Hydra's flags name, and the other arguments."""
    name = ""
    folders = []
    others = []
    for argument in (remaining := iter(arguments)):
        if not (isinstance(argument, str) and argument.startswith("-")):
            others.append(argument)
            continue
        flag, equals, value = argument.partition("=")
        if flag not in (*NAME_FLAGS, *FOLDER_FLAGS):
            raise UsageError(f"unknown option {flag}. Set keys as key=value; --help lists them")
        if not (value := value if equals else str(next(remaining, ""))):
            raise UsageError(f"{flag} needs a value")
        if flag in NAME_FLAGS:
            name = value
        else:
            folders.append(Path(os.path.expanduser(value)))  # noqa: PTH111 (Path's raises for an unknown user)
    if folders and not name and not folders[0].is_dir():
        raise UsageError(f"--config-path: there is no folder {folders[0]}")
    trees = read_named(folders or [Path()], name or "ppo_trainer") if name or folders else []
    return list(_from_trees(trees, name)), others


def _from_trees(trees: Iterable[Mapping[str, Any]], source: str, is_typed: bool = False) -> Iterator[Setting]:
    for tree in trees:
        seen = set()
        for name, value in _flatten(tree):
            if (key := ALIASES.get(name, name)) in seen:
                raise UsageError(f"{source}: {key} is given twice")
            seen.add(key)
            yield Setting(name, _plain(value, name), is_typed)


def _plain(value: Any, key: str) -> Any:
    """Returns mappings, tuples, paths and numpy's values as the dicts, lists, text and numbers of a YAML file."""
    if isinstance(value, Mapping):
        return {str(name): _plain(item, key) for name, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_plain(item, key) for item in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    if not isinstance(value, str | int | float | os.PathLike | None):
        raise UsageError(f"{key} cannot take a {type(value).__name__}: give text, a number, a list or a dict")
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _parse_value(name: str, text: str) -> Any:
    """Reads a value as YAML, unless its key takes text: the shell has removed the quotes that would keep `007` text."""
    kind = type_of(native_name(name))
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    if is_quoted or text.lower() in ("", "null", "none"):
        return parse_yaml(text, name) if is_quoted else None
    if kind == list[str] and text[0] == "[" and text[-1] == "]":
        return parse_yaml(_URL_WITH_QUERY.sub(r"\1'\2'", text), name, as_text=True)
    if kind in (str, str | None, list[str]):
        return text
    if text[0] == "{":  # Hydra's {a:1} has no space after the colon
        return parse_yaml(re.sub(r"([{,]\s*\w+):(?=\S)", r"\1: ", text), name)
    return parse_yaml(text, name) if text[0] == "[" or re.fullmatch(r"[\w.+~][\w.+-]*|-[\d.][\w.+-]*", text) else text


def _flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for part, value in tree.items():
        name = f"{prefix}{part}"
        if isinstance(value, Mapping) and value and _is_section(native_name(name)):
            yield from _flatten(value, f"{name}.")
        else:
            yield name, value


def _is_section(name: str) -> bool:
    """False for a key whose free-form dict stays whole. Dicts whose entries are checked one by one are sections."""
    has_rules = name in ("reward.functions", "rollout.engine_kwargs", "model.override_config")
    return has_rules or bool(NAMED_REWARD.fullmatch(name)) or not is_key(name)
