"""Reads the tutorial and the notebook, so that tests run what a user reads."""

import json
import re

from tests.support.jobs import ROOT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def steps():
    """Up to the cluster: (a file's name, its text), or (None, a shell script)."""
    page = (ROOT / "docs/tutorial.md").read_text().split("## 6. A cluster")[0]
    return [(name or None, text) for name, text in re.findall(r"(?:`(\S+)`:\n\n)?```\w+\n(.*?)```", page, re.S)]


def cells():
    notebook = json.loads((ROOT / "examples/first_steps.ipynb").read_text())
    return ["".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code"]
