"""Puts runs, styles and scripts into one page that needs nothing else, and keeps it current."""

import base64
import gzip
import hashlib
import json
import re
import time
from contextlib import suppress
from functools import partial
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from spmd_rl.console import say_here, warn
from spmd_rl.errors import UsageError
from spmd_rl.run.folder import RunFolder
from spmd_rl.run.report.content import read_run
from spmd_rl.storage import atomic_file, require_writable

_STYLES = "uplot/uPlot.min.css page.css"
_SCRIPTS = "uplot/uPlot.iife.min.js elements.js charts.js overview.js group.js samples.js tasks.js timing.js page.js"
_WATCH_SECONDS = 3.0
_REST = 10  # times as long as a write took, so that watching a long run takes little of a core


def write_report(run_folders: list[str], output: str | None, steps: str | None = None, refresh: float = 0) -> Path:
    """With `refresh`, the open page reads its file again after so many seconds."""
    own = Path(run_folders[0] if len(run_folders) == 1 else ".") / "report.html"
    file = Path(output or own).expanduser()
    if file.suffix.lower() not in (".html", ".htm") or file.is_dir():
        raise UsageError(f"--output must name a .html file, not {file}")
    runs = [read_run(folder, _step_range(steps)) for folder in run_folders]
    require_writable(file.parent, "--output")
    script = f"/*! uPlot: {_joined('uplot/LICENSE')}*/\n{_joined(_SCRIPTS)}"
    page = Template(_joined("page.html")).substitute(
        runs=_packed(runs),
        written=time.time(),
        refresh=refresh,
        frames="'self' file:" if refresh else "'none'",
        style=_joined(_STYLES),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    with atomic_file(file) as draft:
        draft.write(page.encode())
    return file


def watch_report(run_folders: list[str], output: str | None, steps: str | None = None) -> None:
    """Writes the report whenever a run has changed, until Ctrl-C. A run may be resumed, so its end ends nothing."""
    seen = _changes(run_folders)
    pause = _WATCH_SECONDS
    file = write_report(run_folders, output, steps, pause)
    with suppress(KeyboardInterrupt):
        print(file, flush=True)
        say_here("watching; the open page keeps itself current. Ctrl-C ends this, and leaves the run alone")
        while True:
            time.sleep(pause)
            if seen != (seen := _changes(run_folders)):
                began = time.monotonic()
                try:
                    write_report(run_folders, output, steps, pause)
                except (UsageError, OSError) as error:  # as while a job that starts anew moves the old files
                    warn(f"the report stays as it was: {error}")
                pause = max(_WATCH_SECONDS, _REST * (time.monotonic() - began))
    write_report(run_folders, output, steps)


def _packed(runs: list[dict[str, Any]]) -> str:
    """Gzipped JSON in base64, which a browser reads far sooner than the JSON as HTML, and in which no text is markup.

    Each metric is JSON text within it, since the page parses only those that it draws.
    """
    dumps = partial(json.dumps, separators=(",", ":"), allow_nan=False)
    runs = [run | {"metrics": {name: dumps(points) for name, points in run["metrics"].items()}} for run in runs]
    return base64.b64encode(gzip.compress(dumps(runs).encode(), compresslevel=4)).decode()


def _changes(run_folders: list[str]) -> dict[Path, tuple[int, int]]:
    found = {}
    for folder in (RunFolder(Path(path).expanduser()) for path in run_folders):
        for file in (folder.metrics, folder.warnings, folder.pass_rates, folder.config, folder.model):
            with suppress(OSError):
                found[file] = file.stat().st_mtime_ns, file.stat().st_size
    return found


def _step_range(steps: str | None) -> range | None:
    if steps is None:
        return None
    found = re.fullmatch(r"([0-9]+)(?:[-:]([0-9]+))?", steps)
    if not (found and (wanted := range(int(found[1]), int(found[2] or found[1]) + 1))):
        raise UsageError(f"--samples takes a step or a range of steps, such as 1200-1250, not {steps!r}")
    return wanted


def _joined(names: str) -> str:
    return "\n".join(files(__package__).joinpath(name).read_text(encoding="utf-8") for name in names.split())
