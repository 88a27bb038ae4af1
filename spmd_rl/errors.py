"""The ways a job ends early. Each is shown as a message, without a traceback."""


class UsageError(Exception):
    """Bad config or data. Exit status 2."""


class RunError(RuntimeError):
    """A failure whose cause the message explains. Exit status 1."""


class Stopped(Exception):
    """Raised on all ranks together, after a signal or a stop file."""
