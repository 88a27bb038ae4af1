"""Prints docs/config.md."""

import json
from itertools import groupby

from spmd_rl.config.schema import ALIASES, Config, leaves

INTRODUCTION = """\
# Config

<!-- Written from spmd_rl/config/schema.py by `make docs`. -->

Commands take YAML files and `key=value` arguments, and later ones win. Lists are written `[a,b]`; one item needs no
brackets. `${section.key}` and `${oc.env:NAME}` are filled in, and any other `${...}` is text. An unknown key, a key
given twice in one file, or a value out of range ends the command with status 2 before any weights load.

Keys marked * change results. A run or an output that was begun with other values for them is not resumed.
"""


def config_page():
    lines = [INTRODUCTION]
    for section, keys in groupby(leaves(Config()), key=lambda leaf: leaf[0].split(".")[0]):
        lines += [
            f"## {section}\n",
            "| Key | Default | Meaning |",
            "|---|---|---|",
            *(_row(*leaf) for leaf in keys),
            "",
        ]
    lines += ["## Other names\n", *(f"- `{alias}` is `{name}`." for alias, name in ALIASES.items())]
    return "\n".join(lines) + "\n"


def _row(name, definition, default):
    rules = definition.metadata
    choices = f" One of {', '.join(f'`{choice}`' for choice in rules['choices'])}." if "choices" in rules else ""
    shown = "" if default in (None, [], {}) else f"`{json.dumps(default).strip(chr(34))}`"
    mark = " *" if rules["affects_resume"] else ""
    return f"| `{name.partition('.')[2]}`{mark} | {shown} | {rules['doc']}{choices} |"


if __name__ == "__main__":
    print(config_page(), end="")
