"""What makes one job the same as another, so that their work is never mixed."""

import json
from collections.abc import Mapping
from typing import Any

from spmd_rl.config.adapter import ADAPTER_KEY, adapter_weights
from spmd_rl.config.keys import DEFAULTS
from spmd_rl.config.schema import Config, leaves
from spmd_rl.config.yaml_text import read_yaml
from spmd_rl.in_memory import InMemory
from spmd_rl.models.source import ModelSource, ModelSources
from spmd_rl.storage import fingerprint
from spmd_rl.user_modules import fingerprint_sources, read_sources
from spmd_rl.usercode import source_file, sources_of

Identity = dict[str, Any]
TRAINING_TASKS = "content of data.train_files"
_IMPORTS = "modules imported by "
_ROW_KEYS = ("data.prompt_", "data.answer_key", "data.image_key", "data.mm_", "data.transform", "data.output_fields")
_SAMPLING_KEYS = ("model.", "rollout.", "trainer.seed", "data.max_", "data.apply_", "data.filter_", "data.truncation")
_MCP_FILE = "rollout.multi_turn.mcp_config_path"  # may hold secrets, so only its hash is stored; it names no modules
_USER_FILES = (
    *("data.transform.path", "reward.custom_reward_function.path", "rollout.custom_episode.path"),
    *("reward.custom_group_function.path", "actor.custom_loss.path"),
    *("algorithm.custom_advantage.path", "algorithm.custom_filter.path"),
    *(f"rollout.multi_turn.{kind}_path" for kind in ("tool_config", "function_tool", "interaction_config")),
    "data.source.path",
    _MCP_FILE,
)


def run_identity(
    config: Config, command: str, sources: ModelSources, tasks: str, total_steps: int, reward_code: Mapping[str, str]
) -> Identity:
    """Identifies a `train` or `sft` job. `tasks` is the fingerprint of its training tasks."""
    optims = config.actor.optim, config.critic.optim
    follows_total = any(optim.lr_scheduler_type != "constant" or optim.lr_warmup_steps_ratio for optim in optims)
    models = dict.fromkeys(("model.path", "critic.model.path", "distillation.teacher_path"))
    models |= {source.key: source.fingerprint() for source in sources.each()}
    contents = {"command": command, **{f"content of {key}": content for key, content in models.items()}}
    contents |= {TRAINING_TASKS: tasks, "steps of the learning-rate schedule": total_steps if follows_total else None}
    adapter = config.model.lora_adapter_path
    contents[f"content of {ADAPTER_KEY}"] = adapter and fingerprint(adapter_weights(adapter))
    return _identity(config, ("",), contents, reward_code)


def output_identity(
    config: Config, source: ModelSource | None, rows: str, is_graded: bool, reward_code: Mapping[str, str]
) -> Identity:
    """Identifies a `generate` or `eval` job. It has a `source` if it samples."""
    keys = _ROW_KEYS + (_SAMPLING_KEYS if source else ()) + (("reward.", "data.extra_info") if is_graded else ())
    contents = {"content of data.path": rows, "content of model.path": source and source.fingerprint()}
    return _identity(config, keys, {"command": "eval" if is_graded else "generate", **contents}, reward_code)


def _identity(
    config: Config, prefixes: tuple[str, ...], contents: Mapping[str, Any], reward_code: Mapping[str, str]
) -> Identity:
    """The keys under `prefixes` that change results, and the content of the user's code that those name."""
    chosen = [(name, definition, value) for name, definition, value in leaves(config) if name.startswith(prefixes)]
    settings = {name: value for name, definition, value in chosen if definition.metadata["affects_resume"]}
    settings |= {f"content of {name}": _content(path, name) for name, _, path in chosen if name in _USER_FILES}
    if "reward.functions" in settings:
        settings["reward.functions"] = {
            name: vars(function) | {"path": _content(function.path, f"reward.functions.{name}.path")}
            for name, function in config.reward.functions.items()
        }
    paths = {name: path for name, _, path in chosen if name in _USER_FILES}
    if "reward.functions" in settings:
        paths |= {f"reward.functions.{name}.path": each.path for name, each in config.reward.functions.items()}
        settings |= _first_in_memory(config)
    for key, path in paths.items():
        if path and key != _MCP_FILE and (key in reward_code or not isinstance(path, InMemory)):
            settings[f"{_IMPORTS}{key}"] = reward_code.get(key) or _code(path, key)
    return json.loads(json.dumps(settings | dict(contents)))


def differences(stored: Identity, current: Identity) -> list[str]:
    """A line for each difference. A key that a later release adds counts as having had its default."""
    before = {name: stored.get(name, DEFAULTS.get(name)) for name in current}
    # Where the imports were not recorded, nothing says that they have changed.
    before |= {name: now for name, now in current.items() if name.startswith(_IMPORTS) and name not in stored}
    return [f"  {name}: was {before[name]!r}, now {now!r}" for name, now in current.items() if before[name] != now]


def _first_in_memory(config: Config) -> dict[str, str]:
    """Of the rewards given in Python, the first decides what is right."""
    names = [name for name, each in config.reward.functions.items() if isinstance(each.path, InMemory)]
    return {"the first reward": names[0]} if len(names) > 1 else {}


def _code(path: str, key: str) -> str:
    """A fingerprint of a file with the user's modules that it imports, or of the classes that a YAML file names."""
    if not key.endswith("config_path"):
        return fingerprint_sources(sources_of(path))
    document = read_yaml(path)
    entries = document.get("tools" if "tool_" in key else "interaction") or ()
    return fingerprint_sources(read_sources(entry["class_name"].partition(":")[0] for entry in entries))


def _content(path: str | None, key: str) -> str | None:
    return path.fingerprint if isinstance(path, InMemory) else path and fingerprint(source_file(path, key))
