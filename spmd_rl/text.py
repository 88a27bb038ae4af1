"""Turns a file's bytes into lines of text."""

import io
import json
import re
from collections.abc import Iterator
from typing import IO

from spmd_rl.errors import UsageError

_STRAY_BYTE = re.compile("[\udc80-\udcff]")  # how surrogateescape spells a byte that is not UTF-8
_NOT_WINDOWS = re.compile("[^\x00-\x7f\udc80-\udcff]|[\udc80-\udcff]{4}")  # real UTF-8, or a word of another alphabet
# What an escape leaves of LaTeX: \boxed begins with a backspace, \frac with a form feed, \times with a tab.
LOST_BACKSLASH = re.compile(
    r"[\a\b\f\v\x1b](?=[a-z]{2})|\t(?=(imes|heta)\b|(ext|extbf|frac)\{)|\r(?=ight|ho\b|angle)|\n(?=(eq|abla)\b)"
)


def read_lines(raw: IO[bytes], name: str, longest: int = -1) -> Iterator[str]:
    """Yields lines that end in LF, in pieces of at most `longest` characters.

    Bytes that are not UTF-8 are Windows-1252, unless that would garble the file. Detectors guess, and do garble it.
    """
    encoding = json.detect_encoding(raw.read(4))  # UTF-8, -16 or -32, with or without a byte-order mark
    raw.seek(0)
    text = io.TextIOWrapper(raw, encoding, errors="surrogateescape" if encoding == "utf-8" else "strict")
    first_stray = 0
    may_be_windows = True
    try:
        for number, line in enumerate(iter(lambda: text.readline(longest), ""), 1):
            if not line.isascii():
                first_stray = first_stray or (number if _STRAY_BYTE.search(line) else 0)
                may_be_windows = may_be_windows and not _NOT_WINDOWS.search(line)
            if first_stray and not may_be_windows:
                raise UsageError(f"{name}, line {first_stray}: not UTF-8, nor Windows-1252. Save the file as UTF-8")
            if first_stray:
                line = line.encode(errors="surrogateescape").decode("cp1252")
            yield line.removeprefix("\ufeff")  # files that were joined keep their marks
    except UnicodeError as error:
        raise UsageError(f"{name} is not valid text: {error}. Save it as UTF-8") from error
