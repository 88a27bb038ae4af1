"""Which dotted names are keys, and of what type."""

import difflib
import re
from dataclasses import fields
from typing import Any, NamedTuple, get_origin

from spmd_rl.config.schema import ALIASES, Config, RewardFunctionConfig, leaves

DEFAULTS: dict[str, Any] = {name: value for name, _, value in leaves(Config())}
NAMED_REWARD = re.compile(r"^reward\.functions\.([^.]+)")
_TYPES: dict[str, Any] = {name: definition.type for name, definition, _ in leaves(Config())}


class Setting(NamedTuple):
    name: str
    value: Any
    is_typed: bool = False  # given on the command line or in Python, and not in a file


def type_of(name: str) -> Any:
    """Returns a key's type, or None for a name that the schema does not declare."""
    return _TYPES.get(_schema_name(name))


def is_key(name: str) -> bool:
    """True for the schema's keys, and for any name under a key that takes free-form keys."""
    name = _schema_name(name)
    free_form = (known for known, kind in _TYPES.items() if get_origin(kind) is dict)
    return name in _TYPES or any(name.startswith(f"{known}.") for known in free_form)


def keys_under(section: str) -> list[str]:
    like = _schema_name(section)
    return [known.replace(like, section) for known in _TYPES if known.startswith(f"{like}.")]


def nearest_key(name: str) -> str:
    known = [*_TYPES, *ALIASES]
    if entry := NAMED_REWARD.match(name):
        known = [f"{entry[0]}.{definition.name}" for definition in fields(RewardFunctionConfig)]
    same_ending = [other for other in known if other.split(".")[-1] == name.split(".")[-1].lower()]
    return difflib.get_close_matches(name.lower(), same_ending or known, n=1, cutoff=0)[0]


def _schema_name(name: str) -> str:
    """Each entry of reward.functions has the keys of the custom reward function."""
    return NAMED_REWARD.sub("reward.custom_reward_function", name)
