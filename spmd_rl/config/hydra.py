"""Reads a YAML file with those that its Hydra `defaults:` list names. Hydra itself needs an older OmegaConf."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from spmd_rl.config.verl import VERL_FILES
from spmd_rl.config.yaml_text import plain, read_yaml
from spmd_rl.errors import UsageError

Tree = dict[str, Any]


def read_named(folders: list[Path], name: str, package: str = "", chain: tuple[Path, ...] = ()) -> Iterator[Tree]:
    stem = re.sub(r"\.ya?ml$", "", name)
    for folder in folders:
        for file in (folder / f"{stem}.yaml", folder / f"{stem}.yml"):
            if file.is_file():
                return read_with_defaults(str(file), package, chain)
    if stem in VERL_FILES:
        return iter([VERL_FILES[stem]])
    asker = f"{chain[-1]}: defaults" if chain else "--config-name"
    raise UsageError(f"{asker}: there is no {stem}.yaml in {', '.join(map(str, folders))}")


def read_with_defaults(path: str, package: str = "", chain: tuple[Path, ...] = ()) -> Iterator[Tree]:
    """The content of each file, in the order in which they apply. `package` is the section that this one fills."""
    tree, file = read_yaml(path), Path(path).expanduser().resolve()
    if file in chain:
        raise UsageError(f"{path} names itself in `defaults`")
    if re.match(rb"\s*#\s*@package\s+_global_", file.read_bytes() if chain else b""):
        package = ""
    entries = plain(tree.pop("defaults", None)) or []
    choices: dict[str, str] = {}
    if not isinstance(entries, list):
        raise UsageError(f"{path}: `defaults` must be a list")
    folders = [file.parent, *_search_path(plain(tree.pop("hydra", None)))]
    for entry in entries if "_self_" in entries else [*entries, "_self_"]:
        if entry == "_self_":
            yield {package: tree} if package else tree
        elif found := _locate(entry, choices, path):
            name, inner = found
            section = "" if inner == "_global_" else ".".join(filter(None, (package, inner)))
            yield from read_named(folders, name, section, (*chain, file))


def _locate(entry: Any, choices: dict[str, str], path: str) -> tuple[str, str] | None:
    """(file, section) for `name`, `name@section`, `folder: name` or `folder@section: name`."""
    if isinstance(entry, dict) and len(entry) == 1:
        [(head, option)] = entry.items()
        if option is None or re.match(r"(override )?/?hydra/", head):
            return None
        folder, at, section = head.partition("@")
        choices[folder] = re.sub(r"\$\{(\w+)\}", lambda match: choices.get(match[1], match[0]), str(option))
        entry = f"{folder}/{choices[folder]}{at}{section}"
    if not isinstance(entry, str) or entry.startswith(("override ", "optional ", "/")):
        raise UsageError(f"{path}: cannot follow `{entry}` in `defaults`; set its keys directly")
    name, at, section = entry.partition("@")
    return name, (section.replace("_here_", "") if at else ".".join(name.split("/")[:-1]))


def _search_path(block: Any) -> list[Path]:
    places = block.get("searchpath") if isinstance(block, dict) else None
    places = map(str, places) if isinstance(places, list) else ()
    return [Path(place.removeprefix("file://")) for place in places if not place.startswith("pkg://")]
