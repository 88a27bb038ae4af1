"""Reads a command's arguments, and the YAML files among them, as one flat list of settings."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from spmd_rl.config.hydra import Tree, read_named, read_with_defaults
from spmd_rl.config.keys import NAMED_REWARD, Setting, is_key, type_of
from spmd_rl.config.schema import ALIASES
from spmd_rl.config.verl import native_name
from spmd_rl.config.yaml_text import parse_yaml
from spmd_rl.errors import UsageError

_FLAGS = {"--config-name": "name", "-cn": "name"} | dict.fromkeys(("--config-path", "-cp", "--config-dir", "-cd"), "in")


def read_settings(arguments: Sequence[str]) -> list[Setting]:
    """Under the names that they were given. Hydra's config comes first, wherever its flags stand."""
    flags, others = _take_flags(arguments)
    settings: list[Setting] = []
    if flags:
        folders = [Path(folder).expanduser() for flag, folder in flags if flag == "in"] or [Path()]
        if not (name := dict(flags).get("name", "")) and not folders[0].is_dir():
            raise UsageError(f"--config-path: there is no folder {folders[0]}")
        settings += _from_trees(read_named(folders, name or "ppo_trainer"), name)
    for argument in others:
        name, equals, text = argument.partition("=")
        is_yaml = argument.endswith((".yaml", ".yml"))
        if re.fullmatch(r"~[\w.]+", name) and not is_yaml:  # Hydra's way to take a setting back
            settings = [setting for setting in settings if not f"{setting.name}.".startswith(f"{name[1:]}.")]
        elif equals and not (is_yaml and Path(argument).is_file()):
            name = name.strip().lstrip("+")
            settings += (Setting(*leaf, is_typed=True) for leaf in _flatten({name: _parse_value(name, text)}))
        else:
            settings += _from_trees(read_with_defaults(argument), argument)
    return settings


def _take_flags(arguments: Sequence[str]) -> tuple[list[tuple[str, str]], list[str]]:
    flags, others, remaining = [], [], iter(arguments)
    for argument in remaining:
        flag, equals, value = argument.partition("=")
        if not argument.startswith("-"):
            others.append(argument)
        elif flag not in _FLAGS:
            raise UsageError(f"unknown option {flag}. Set keys as key=value; --help lists them")
        elif value := value if equals else next(remaining, ""):
            flags.append((_FLAGS[flag], value))
        else:
            raise UsageError(f"{flag} needs a value")
    return flags, others


def _from_trees(trees: Iterable[Tree], source: str) -> Iterator[Setting]:
    for tree in trees:
        seen = set()
        for name, value in _flatten(tree):
            if (key := ALIASES.get(name, name)) in seen:
                raise UsageError(f"{source}: {key} is given twice")
            seen.add(key)
            yield Setting(name, value)


def _parse_value(name: str, text: str) -> Any:
    """A shell has taken the quotes off, so text is read as YAML only where the key wants more than text."""
    kind = type_of(native_name(name))
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    if quoted or text.lower() in ("", "null", "none"):
        return parse_yaml(text, name)
    if kind in (str, str | None) or (kind == list[str] and not (text[0] == "[" and text[-1] == "]")):
        return text
    if text[0] in "[{":
        # Hydra's {a:1} has no space after the colon.
        return parse_yaml(re.sub(r"([{,]\s*\w+):(?=\S)", r"\1: ", text) if text[0] == "{" else text, name)
    return parse_yaml(text, name) if re.fullmatch(r"[\w.+~][\w.+-]*|-[\d.][\w.+-]*", text) else text


def _flatten(tree: Tree, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for part, value in tree.items():
        name = prefix + part
        if isinstance(value, dict) and value and _is_section(native_name(name)):
            yield from _flatten(value, f"{name}.")
        else:
            yield name, value


def _is_section(name: str) -> bool:
    """The keys that take free-form keys keep their dicts whole, but for those whose entries have rules."""
    has_rules = name in ("reward.functions", "rollout.engine_kwargs", "model.override_config")
    return has_rules or bool(NAMED_REWARD.fullmatch(name)) or not is_key(name)
