"""Shows each distinct cause of a failure in the user's code once, from whichever rank meets it first."""

import asyncio
import hashlib
import re
from pathlib import Path

import torch.distributed as dist

from spmd_rl.console import say_here

_MOST_CAUSES = 50  # of one part, on one rank
_FRAME = re.compile(r'^[ |]*File "(.*)", line (\d+)', re.MULTILINE)
# Frames that differ between failures of one cause: those that led to the call, and a sample's own code.
_IGNORED_FILES = (f"{Path(__file__).parents[1]}/", f"{Path(asyncio.__file__).parent}/", "<string>")
_EXCEPTION = re.compile(r"^ .*\n([\w.<>]+)(?=:|$)", re.MULTILINE)  # its type follows the last indented line


class Causes:
    def __init__(self, store: dist.Store) -> None:
        self._store = store
        self._seen: dict[str, set[str]] = {}

    def report(self, headline: str, detail: str) -> None:
        """`headline` names the part and the effect, and `detail` is a traceback or a line of text.

        A cause is an exception's type and its frames. Its message does not count, as it often quotes the sample.
        """
        frames = [frame for frame in _FRAME.findall(detail) if not frame[0].startswith(_IGNORED_FILES)]
        kind = _EXCEPTION.findall(detail)[:1] if _FRAME.search(detail) else []
        cause = hashlib.sha256(ascii([headline, frames, kind]).encode()).hexdigest()
        seen = self._seen.setdefault(headline, set())
        if cause not in seen and len(seen) < _MOST_CAUSES:
            seen.add(cause)
            if self._store.add(f"cause/{cause}", 1) == 1:
                last = "\nIts further causes are only counted" if len(seen) == _MOST_CAUSES else ""
                say_here(f"warning: {headline}:\n{detail.rstrip()}{last}")
