"""Messages for the user. They go to standard error, which leaves standard output to results."""

import os
import sys


def say(message: str) -> None:
    """Prints once per job; call it with what every rank knows."""
    if os.environ.get("RANK", "0") == "0":
        say_here(message)


def say_here(message: str) -> None:
    """Prints from this rank, whichever it is."""
    sys.stderr.write(printable(message) + "\n")
    sys.stderr.flush()


def show(result: str) -> None:
    """Prints once per job, to standard output."""
    if os.environ.get("RANK", "0") == "0":
        print(printable(result), flush=True)


def warn(message: str) -> None:
    say(f"warning: {message}")


def printable(text: str) -> str:
    """Spells out control characters, so that text from a file or a model cannot drive the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
