"""Turns YAML files, key=value arguments and mappings into a checked Config, and a Config back into YAML."""

import pickle
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from functools import cache, reduce
from operator import getitem
from typing import Any, get_args, get_origin

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from spmd_rl.compat.verl.translate import Translation, translate
from spmd_rl.config.adapter import adopt_adapter
from spmd_rl.config.arguments import Argument, read_settings
from spmd_rl.config.checks import check_config
from spmd_rl.config.combinations import changed_keys
from spmd_rl.config.keys import NAMED_REWARD, is_key, keys_under, nearest_key, type_of
from spmd_rl.config.schema import Config, RewardFunctionConfig, set_key
from spmd_rl.errors import UsageError

_SECTIONS = "|".join(definition.name for definition in fields(Config))
# `${...}` refers to a key or the environment only in these forms. Elsewhere it is text, as in LaTeX.
_REFERENCE = rf"(?:(?:{_SECTIONS})\.[\w.]+|oc\.env:[^{{}}]+)\}}"
_LITERAL_BRACE = re.compile(rf"(?<!\\)(\\*)\$\{{(?!{_REFERENCE})")
_REFERRING_BRACE = re.compile(rf"(?<!\\)(\\*)\$\{{(?={_REFERENCE})")


def load_config(arguments: Sequence[Argument], command: str = "train") -> Config:
    """Returns the checked config. Later arguments win."""
    return load_translated(arguments, command)[0]


def load_translated(
    arguments: Sequence[Argument], command: str, given: Mapping[str, Any] | None = None
) -> tuple[Config, Translation]:
    """Returns the checked config, and what became of verl's keys. `given` sets keys last, to the very objects in it."""
    translation = translate(read_settings(arguments), command)
    config = _merge(translation, command, given or {})
    try:
        translation.check_ties(config)
        while translation.drop_unused(config) or translation.relax(config):
            config = _merge(translation, command, given or {})
        check_config(config, command)
    except UsageError as error:
        raise UsageError("\n".join(filter(None, (str(error), translation.describe_defaults())))) from None
    return config, translation


def dump_config(config: Config, only_changes: bool = False) -> str:
    """Returns YAML that `load_config` reads back unchanged."""
    tree = whole = asdict(config)
    if only_changes:
        tree = {}
        for name in changed_keys(config):
            *sections, last = name.split(".")
            section = reduce(lambda node, part: node.setdefault(part, {}), sections, tree)
            section[last] = reduce(getitem, sections, whole)[last]
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20)


class _Dumper(yaml.SafeDumper):
    def represent_data(self, data: Any) -> yaml.Node:
        """Quotes all text but simple words, so that none reads back as a number, a null or a reference."""
        if isinstance(data, str) and (data == "none" or not re.fullmatch(r"[a-z_][\w/.-]*", data)):
            return self.represent_scalar("tag:yaml.org,2002:str", _quote(_REFERRING_BRACE, data), style='"')
        return super().represent_data(data)


@cache
def _pickled_defaults() -> bytes:
    """OmegaConf takes much longer to read the schema than to unpickle it, and verl's keys need several merges."""
    return pickle.dumps(OmegaConf.structured(Config()))


def _merge(translation: Translation, command: str, given: Mapping[str, Any]) -> Config:
    merged = pickle.loads(_pickled_defaults())
    if command in ("generate", "eval"):
        merged.rollout.n = 1
    if command == "dpo":
        merged.dpo.beta = 0.1
    try:
        for name, value in (*translation.defaults.items(), *(setting[:2] for setting in translation.settings)):
            _assign(merged, name, value)
        config = OmegaConf.to_object(merged)
    except OmegaConfBaseException as error:
        raise UsageError(f"{error.full_key}: {str(error).splitlines()[0]}") from error
    assert isinstance(config, Config)
    for name, value in given.items():
        if name.startswith("reward.functions."):
            config.reward.functions[name.split(".", 2)[2]] = value
        else:
            set_key(config, name, value)
    translation.remarks += [each for each in adopt_adapter(config.model, command) if each not in translation.remarks]
    return config


def _assign(merged: Any, name: str, value: Any) -> None:
    if keys := keys_under(name):
        if value not in (None, {}):
            raise UsageError(f"{name} is a section, and takes no value. Its keys: {', '.join(keys)}")
        return
    if not is_key(name):
        raise UsageError(f"unknown key {name}. Did you mean {nearest_key(name)}?")
    if (entry := NAMED_REWARD.match(name)) and entry[1] not in merged.reward.functions:
        merged.reward.functions[entry[1]] = RewardFunctionConfig()
    try:
        value = _escape(_coerce(name, value, type_of(name)))
        OmegaConf.update(merged, name, value, merge=bool(value))
    except (OverflowError, RecursionError):
        raise UsageError(f"{name}: the value is too large, or is nested too deeply") from None
    except OmegaConfBaseException:
        if name.startswith("reward.sources"):
            example = "'reward.sources={my.source: {grader: 1}}'"
            raise UsageError(f"{name}: a source takes a weight for each reward, as in {example}") from None
        raise


def _coerce(name: str, value: Any, kind: Any) -> Any:
    """Fits a value to its key's type, and refuses what OmegaConf would convert silently."""
    if get_origin(kind) is list:
        items = [] if value is None else value if isinstance(value, list) else [value]
        return [_coerce(name, item, get_args(kind)[0]) for item in items]
    if get_origin(kind) is dict:
        if not isinstance(value, dict | None):
            raise UsageError(f"{name} takes keys of its own, as in {name}.some_key=value")
        return value or {}
    if kind is not None and isinstance(value, list | dict):
        raise UsageError(f"{name} takes one value, not {value}")
    if kind in (str, str | None) and isinstance(value, int | float):
        return getattr(value, "text", str(value))
    if kind in (int, int | None) and isinstance(value, float) and value.is_integer():
        return int(value)
    if kind is bool and isinstance(value, int | float) and value not in (0, 1):
        raise UsageError(f"{name} takes true or false, not {value}")
    return value


def _escape(value: Any) -> Any:
    """Keeps OmegaConf from interpreting text, other than references to keys and to the environment."""
    if isinstance(value, dict):
        return {name: _escape(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_escape(item) for item in value]
    if isinstance(value, float):
        return float(value)  # OmegaConf takes no subclass
    if isinstance(value, int) and not isinstance(value, bool):
        return int(value)
    if isinstance(value, str):
        return re.sub(r"^(?=\\*\?\?\?\Z)", r"\\", _quote(_LITERAL_BRACE, value))  # ??? is OmegaConf's "missing"
    return value


def _quote(braces: re.Pattern[str], text: str) -> str:
    return braces.sub(lambda match: match[1] * 2 + "\\${", text)
