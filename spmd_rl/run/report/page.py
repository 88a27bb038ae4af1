"""Puts runs, styles and script into one page that loads nothing else."""

import base64
import hashlib
import json
from importlib.resources import files
from pathlib import Path
from string import Template

from spmd_rl.errors import UsageError
from spmd_rl.run.report.content import read_run
from spmd_rl.storage import atomic_file, require_writable


def write_report(run_folders: list[str], output: str | None) -> Path:
    own = Path(run_folders[0] if len(run_folders) == 1 else ".") / "report.html"
    file = Path(output or own).expanduser()
    if file.suffix.lower() not in (".html", ".htm") or file.is_dir():
        raise UsageError(f"--output must name a .html file, not {file}")
    runs = [read_run(folder) for folder in run_folders]
    require_writable(file.parent, "--output")
    parts = files(__package__)
    script = "".join((parts / name).read_text(encoding="utf-8") for name in ("charts.js", "page.js"))
    page = Template((parts / "page.html").read_text(encoding="utf-8")).substitute(
        # With no "<" in it, no text can end the element that holds it.
        runs=json.dumps(runs, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    with atomic_file(file) as draft:
        draft.write(page.encode())
    return file
