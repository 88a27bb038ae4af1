"""Keys as the terminal shows them, for `spmd_rl keys` and each command's help."""

import json
import re
import textwrap
from collections.abc import Iterable

from spmd_rl.compat.verl.keys import native_name
from spmd_rl.config.keys import TRL_NAMES, nearest_key
from spmd_rl.config.schema import ALIASES, Config, leaves
from spmd_rl.errors import UsageError

_LINK = re.compile(r"\[([^]]*)\]\(([^)#]*)[^)]*\)")
_WIDTH = 78


def _entries() -> dict[str, tuple[str, str]]:
    """Each key's default and meaning."""
    entries = {}
    for name, definition, default in leaves(Config()):
        meaning = _LINK.sub(r"\1 (docs/\2)", definition.metadata["doc"])
        if choices := definition.metadata.get("choices"):
            meaning += f" One of {', '.join(choices)}."
        entries[name] = (json.dumps(default, separators=(",", ":")).replace('"', ""), meaning)
    return entries


def describe_keys(names: Iterable[str]) -> str:
    entries = _entries()
    lines = []
    for name in names:
        default, meaning = entries[name]
        lines.append(f"{name}={default}")
        lines.append(textwrap.indent(textwrap.fill(meaning, _WIDTH - 4), "    "))
    return "\n".join(lines)


def search_keys(words: list[str]) -> list[str]:
    """The key of that name, also in verl or TRL; then those with all `words` in their name; then in their meaning."""
    asked = " ".join(words).partition("=")[0].lower()
    native = native_name(asked)
    exact = (ALIASES | TRL_NAMES).get(native, native)
    words = re.findall(r"[^\W_]+", asked)
    texts = {name: f"{name} {meaning}".lower() for name, (_, meaning) in _entries().items()}
    found = [name for name, text in texts.items() if name == exact or all(word in text for word in words)]
    if not found:
        nearest = nearest_key("_".join(words))
        raise UsageError(f"no key's name or meaning has {' and '.join(map(repr, words))}. The nearest key is {nearest}")
    return sorted(found, key=lambda name: (name != exact, not all(word in name for word in words)))
