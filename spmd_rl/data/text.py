"""Reads a text file line by line, in whichever encoding it was saved."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from spmd_rl.data.files import DataFile
from spmd_rl.data.limits import MAX_ROW_BYTES, TOO_LARGE
from spmd_rl.errors import UsageError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_DECODED = re.compile("[^\x00-\x7f\udc80-\udcff]")
_STRAY_RUN = re.compile("[\udc80-\udcff]{4}")


@contextmanager
def open_text(file: DataFile) -> Iterator[IO[str]]:
    """Only CR and LF end a line, and both are read as LF. U+2028 and its like are ordinary characters."""
    encoding = _encoding(file)
    with file.open() as raw:
        try:
            yield io.TextIOWrapper(raw, encoding=encoding)
        except UnicodeError as error:
            raise UsageError(f"{file.name} is not valid {encoding}: {error}. Save it as UTF-8") from error


def lines(text: IO[str], name: str) -> Iterator[str]:
    number = 0
    while line := text.readline(MAX_ROW_BYTES + 1):
        number += 1
        if len(line) > MAX_ROW_BYTES:
            raise UsageError(f"{name}, line {number}: {TOO_LARGE}")
        yield line.removeprefix("\ufeff")  # files that were joined keep their marks


def _encoding(file: DataFile) -> str:
    with file.open() as raw:
        head = raw.read(4096)
    if marked := next((name for mark, name in _MARKS.items() if head.startswith(mark)), None):
        return marked
    if head.count(0) > len(head) // 8:
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    return _utf8_or_windows(file)


def _utf8_or_windows(file: DataFile) -> str:
    """Windows-1252 only where nothing in the file speaks for UTF-8 or for another alphabet."""
    first_stray, is_doubtful, line = None, False, 1
    with file.open() as raw:
        text = io.TextIOWrapper(raw, encoding="utf-8", errors="surrogateescape")
        while block := text.read(1 << 20):
            if not block.isascii():
                if first_stray is None and (stray := _STRAY_BYTE.search(block)):
                    first_stray = line + block.count("\n", 0, stray.start())
                is_doubtful = is_doubtful or bool(_DECODED.search(block) or _STRAY_RUN.search(block))
            elif len(block) == 1 << 20 and "\n" not in block and file.format != "json":
                break  # one endless line, which the reader is about to refuse
            line += block.count("\n")
    if first_stray and is_doubtful:
        raise UsageError(
            f"{file.name}, line {first_stray}: not UTF-8, and the rest does not look like Windows-1252. "
            "Save the file as UTF-8"
        )
    return "cp1252" if first_stray else "utf-8"
