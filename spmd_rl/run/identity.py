"""What makes one job the same as another, so that their work is never mixed."""

import json
from collections.abc import Mapping
from typing import Any

from spmd_rl.config.schema import Config, leaves
from spmd_rl.storage import fingerprint
from spmd_rl.usercode import source_file

Identity = dict[str, Any]
_USER_FILES = (
    *("data.transform.path", "reward.custom_reward_function.path", "rollout.custom_episode.path"),
    *("reward.custom_group_function.path", "actor.custom_loss.path"),
    *("algorithm.custom_advantage.path", "algorithm.custom_filter.path"),
    *(f"rollout.multi_turn.{kind}_path" for kind in ("tool_config", "function_tool", "interaction_config")),
)


def identity_of(config: Config, prefixes: tuple[str, ...], contents: Mapping[str, Any]) -> Identity:
    """The keys under `prefixes` that change results, and the content of the user's code that those name."""
    settings = {
        name: value
        for name, definition, value in leaves(config)
        if name.startswith(prefixes) and definition.metadata["affects_resume"]
    }
    for name, _, path in leaves(config):
        if name in _USER_FILES and name.startswith(prefixes):
            settings[f"content of {name}"] = _content(path, name)
    if "reward.functions" in settings:
        settings["reward.functions"] = {
            name: vars(function) | {"path": _content(function.path, f"reward.functions.{name}.path")}
            for name, function in config.reward.functions.items()
        }
    return json.loads(json.dumps(settings | dict(contents)))


def differences(stored: Identity, current: Identity) -> list[str]:
    """A key that a later release adds counts as having had its default."""
    defaults = {name: value for name, _, value in leaves(Config())}
    before = {name: stored.get(name, defaults.get(name)) for name in current}
    return [
        f"  {name}: was {before[name]!r}, now {value!r}" for name, value in current.items() if before[name] != value
    ]


def _content(path: str | None, key: str) -> str | None:
    return path and fingerprint(source_file(path, key))
