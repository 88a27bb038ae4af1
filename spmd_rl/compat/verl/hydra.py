"""Hydra's flags, `defaults:` lists and references.

Hydra itself reads `010` as 8 and fails on LaTeX's `${`, and no stable release of it works with OmegaConf 2.4.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from spmd_rl.compat.verl.keys import VERL_DEFAULTS, VERL_FILES, is_foreign, native_name
from spmd_rl.config.keys import DEFAULTS, Setting, is_key, type_of
from spmd_rl.config.yaml_text import parse_yaml, read_yaml
from spmd_rl.errors import UsageError

Tree = dict[str, Any]
NAME_FLAGS = ("--config-name", "-cn")
FOLDER_FLAGS = ("--config-path", "-cp", "--config-dir", "-cd")
_REFERENCE = re.compile(r"\$\{(?:oc\.select:([\w.]+)(?:,\s*([^{}]*))?|(\w+\.[\w.]+))\}")
_DEEPEST_REFERENCE = 8


def read_named(folders: list[Path], name: str, package: str = "", chain: tuple[Path, ...] = ()) -> Iterator[Tree]:
    """Like `read_with_defaults`, for the first file of that name in `folders`."""
    stem = re.sub(r"\.ya?ml$", "", name)
    for file in (folder / f"{stem}.{suffix}" for folder in folders for suffix in ("yaml", "yml")):
        if file.is_file():
            return read_with_defaults(str(file), package, chain)
    if stem in VERL_FILES:
        return iter([VERL_FILES[stem]])
    asker = f"{chain[-1]}: defaults" if chain else "--config-name"
    raise UsageError(f"{asker}: there is no {stem}.yaml in {', '.join(map(str, folders))}")


def read_with_defaults(path: str, package: str = "", chain: tuple[Path, ...] = ()) -> Iterator[Tree]:
    """Yields a file's content and that of its `defaults`, in the order in which they apply, under `package`."""
    tree = read_yaml(path)
    file = Path(path).expanduser().resolve()
    if file in chain:
        raise UsageError(f"{path} names itself in `defaults`")
    if chain and re.match(rb"\s*#\s*@package\s+_global_", file.read_bytes()):
        package = ""
    entries = tree.pop("defaults", None) or []
    if not isinstance(entries, list):
        raise UsageError(f"{path}: `defaults` must be a list")
    folders = [file.parent]
    match tree.pop("hydra", None):
        case {"searchpath": [*places]}:
            folders += (Path(str(place).removeprefix("file://")) for place in places)
    choices: dict[str, str] = {}
    for entry in entries if "_self_" in entries else [*entries, "_self_"]:
        if entry == "_self_":
            yield {package: tree} if package else tree
        elif found := _locate(entry, choices, path):
            name, inner = found
            section = "" if inner == "_global_" else f"{package}.{inner}".strip(".")
            yield from read_named(folders, name, section, (*chain, file))


def _locate(entry: Any, choices: dict[str, str], path: str) -> tuple[str, str] | None:
    """Returns (file, section) for `name`, `name@section`, `folder: name` or `folder@section: name`."""
    if isinstance(entry, dict) and len(entry) == 1:
        [(head, option)] = entry.items()
        if option is None or re.match(r"(override )?/?hydra/", str(head)):
            return None
        folder, at, section = str(head).partition("@")
        choices[folder] = re.sub(r"\$\{(\w+)\}", lambda match: choices.get(match[1], match[0]), str(option))
        entry = f"{folder}/{choices[folder]}{at}{section}"
    if not isinstance(entry, str) or entry.startswith(("override ", "optional ", "/")):
        raise UsageError(f"{path}: cannot follow `{entry}` in `defaults`; set its keys directly")
    name, at, section = entry.partition("@")
    return name, (section.replace("_here_", "") if at else ".".join(name.split("/")[:-1]))


def merge_as_hydra(given: list[Setting]) -> list[Setting]:
    """Returns each name's last value, with references filled in."""
    last = {setting.name: setting for setting in given}
    kept = [s for s in given if last[s.name] is s or isinstance(s.value, dict)]
    kept = [_with_references(setting, last) for setting in kept]
    # A file may hold two names for one key, of which its author changed one. So values at their default go first.
    defaults = DEFAULTS | VERL_DEFAULTS
    return sorted(kept, key=lambda s: s.is_typed or s.value != defaults.get(native_name(s.name), {}))


def _with_references(setting: Setting, given: dict[str, Setting]) -> Setting:
    name = native_name(setting.name)
    try:
        return setting._replace(value=_resolved(setting.value, given, type_of(name) in (str, str | None)))
    except UsageError:
        if is_foreign(name):
            return setting
        raise


def _resolved(value: Any, given: dict[str, Setting], is_text: bool, depth: int = 0) -> Any:
    """Fills in references to given keys. Others get our name for the key, and OmegaConf fills them in later."""

    def target(match: re.Match[str]) -> Any:
        name = match[1] or match[3]
        if name in given and depth < _DEEPEST_REFERENCE:
            return _resolved(given[name].value, given, is_text, depth + 1)
        if match[1]:
            return parse_yaml(match[2] or "null", name)
        return f"${{{native_name(name)}}}" if is_key(native_name(name)) else match[0]

    if isinstance(value, list):
        return [_resolved(item, given, is_text, depth) for item in value]
    if not isinstance(value, str):
        return str(value) if depth and is_text and isinstance(value, int | float) else value
    whole = _REFERENCE.fullmatch(value)
    return target(whole) if whole else _REFERENCE.sub(lambda match: str(target(match)), value)
