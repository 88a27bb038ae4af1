"""Turns YAML files and key=value arguments into a checked Config, and a Config back into YAML."""

import difflib
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, get_args, get_origin

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from spmd_rl.config.checks import check_config
from spmd_rl.config.schema import ALIASES, Config, RewardFunctionConfig, leaves
from spmd_rl.config.yaml_text import Scalar, parse_yaml, plain, read_yaml
from spmd_rl.errors import UsageError

_TYPES: dict[str, Any] = {name: definition.type for name, definition, _ in leaves(Config())}
_SECTIONS = "|".join(definition.name for definition in fields(Config))
_NAMED_REWARD = re.compile(r"^reward\.functions\.([^.]+)")
# `${...}` refers to a key or the environment only in these forms. Elsewhere it is text, as in LaTeX.
_REFERENCE = rf"(?:(?:{_SECTIONS})\.[\w.]+|oc\.env:[^{{}}]+)\}}"
_LITERAL_BRACE = re.compile(rf"(\\*)\$\{{(?!{_REFERENCE})")
_REFERRING_BRACE = re.compile(rf"(\\*)\$\{{(?={_REFERENCE})")


def load_config(arguments: Sequence[str], command: str = "train") -> Config:
    """Later arguments win."""
    merged = OmegaConf.structured(Config())
    if command in ("generate", "eval"):
        merged.rollout.n = 1
    try:
        for argument in arguments:
            for name, value in _settings(argument):
                _assign(merged, name, value)
        config = OmegaConf.to_object(merged)
    except OmegaConfBaseException as error:
        raise UsageError(f"{error.full_key}: {str(error).splitlines()[0]}") from error
    assert isinstance(config, Config)
    check_config(config, command)
    return config


def dump_config(config: Config) -> str:
    """YAML that `load_config` reads back unchanged."""
    return yaml.dump(asdict(config), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20)


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        is_word = re.fullmatch(r"[a-z_][\w/.-]*", text) and text.lower() != "none"
        return self.represent_scalar(
            "tag:yaml.org,2002:str", _quote(_REFERRING_BRACE, text), style=None if is_word else '"'
        )


_Dumper.add_representer(str, _Dumper.represent_text)


def _settings(argument: str) -> Iterator[tuple[str, Any]]:
    name, equals, text = argument.partition("=")
    if equals and not (argument.endswith((".yaml", ".yml")) and Path(argument).is_file()):
        yield from _flatten({name.strip(): _parse_value(ALIASES.get(name, name), text)})
        return
    seen = set()
    for name, value in _flatten(read_yaml(argument)):
        if name in seen:
            raise UsageError(f"{argument}: {name} is given twice")
        seen.add(name)
        yield name, value


def _parse_value(name: str, text: str) -> Any:
    """A shell has taken the quotes off, so text is read as YAML only where the key wants more than text."""
    kind = _TYPES.get(_schema_name(name))
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    if quoted or text.lower() in ("", "null", "none"):
        return parse_yaml(text, name)
    if kind in (str, str | None) or (kind == list[str] and not (text[0] == "[" and text[-1] == "]")):
        return text
    if text[0] in "[{":
        # Hydra's {a:1} has no space after the colon.
        return parse_yaml(re.sub(r"([{,]\s*\w+):(?=\S)", r"\1: ", text) if text[0] == "{" else text, name)
    return parse_yaml(text, name) if re.fullmatch(r"[\w.+~][\w.+-]*|-[\d.][\w.+-]*", text) else text


def _flatten(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for part, value in tree.items():
        name = ALIASES.get(prefix + part, prefix + part)
        like = _schema_name(name)
        if name == "reward.functions" and isinstance(value, dict) and value:
            yield from _flatten(value, f"{name}.")
        elif like in _TYPES or _free_form_parent(like):
            yield name, value
        elif not any(known.startswith(f"{like}.") for known in _TYPES):
            raise UsageError(_unknown_key(name, value))
        elif isinstance(value, dict):
            yield from _flatten(value, f"{name}.")
        elif plain(value) is not None:
            keys = ", ".join(known.replace(like, name) for known in _TYPES if known.startswith(f"{like}."))
            raise UsageError(f"{name} is a section, and takes no value. Its keys: {keys}")


def _schema_name(name: str) -> str:
    """Each entry of reward.functions has the keys of the custom reward function."""
    return _NAMED_REWARD.sub("reward.custom_reward_function", name)


def _free_form_parent(name: str) -> bool:
    return any(get_origin(kind) is dict and name.startswith(f"{known}.") for known, kind in _TYPES.items())


def _unknown_key(name: str, value: Any) -> str:
    while isinstance(value, dict) and value:
        part, value = next(iter(value.items()))
        name = f"{name}.{part}"
    known = [*_TYPES, *ALIASES]
    if entry := _NAMED_REWARD.match(name):
        known = [f"{entry[0]}.{definition.name}" for definition in fields(RewardFunctionConfig)]
    same_ending = [other for other in known if other.split(".")[-1] == name.split(".")[-1].lower()]
    nearest = difflib.get_close_matches(name.lower(), same_ending or known, n=1, cutoff=0)
    return f"unknown key {name}. Did you mean {nearest[0]}?"


def _assign(merged: Any, name: str, value: Any) -> None:
    if (entry := _NAMED_REWARD.match(name)) and entry[1] not in merged.reward.functions:
        merged.reward.functions[entry[1]] = RewardFunctionConfig()
    value = _escape(_coerce(name, value, _TYPES.get(_schema_name(name))))
    OmegaConf.update(merged, name, value, merge=bool(value))


def _coerce(name: str, value: Any, kind: Any) -> Any:
    meant = plain(value)
    if get_origin(kind) is list:
        items = [] if meant is None else value if isinstance(value, list) else [value]
        return [_coerce(name, item, get_args(kind)[0]) for item in items]
    if get_origin(kind) is dict:
        if not isinstance(meant, dict | None):
            raise UsageError(f"{name} takes keys of its own, as in {name}.some_key=value")
        return meant or {}
    if kind is not None and isinstance(meant, list | dict):
        raise UsageError(f"{name} takes one value, not {meant}")
    if kind in (str, str | None) and isinstance(value, Scalar) and meant is not None:
        return str(value)
    if kind in (int, int | None) and isinstance(meant, float) and meant.is_integer():
        return int(meant)
    if kind is bool and isinstance(meant, int | float) and meant not in (0, 1):
        raise UsageError(f"{name} takes true or false, not {meant}")
    return meant


def _escape(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _escape(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_escape(item) for item in value]
    if isinstance(value, str):
        return re.sub(r"^(?=\\*\?\?\?\Z)", r"\\", _quote(_LITERAL_BRACE, value))  # ??? is OmegaConf's "missing"
    return value


def _quote(braces: re.Pattern[str], text: str) -> str:
    return braces.sub(lambda match: match[1] * 2 + "\\${", text)
