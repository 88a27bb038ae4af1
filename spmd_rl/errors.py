"""The ways a job or an episode ends early. None is shown with a traceback of its own."""


class UsageError(Exception):
    """Bad config or data. Exit status 2."""


class RunError(RuntimeError):
    """A failure whose cause the message explains. Exit status 1."""


class NothingToLearn(RunError):
    """Raised on all ranks together, so the run can still save."""


class Stopped(Exception):
    """Raised on all ranks together, after a signal or a stop file."""


class OutOfRoom(Exception):
    """An episode's response cannot grow by what was asked. Uncaught, it ends the episode cleanly."""


class EnvironmentFailure(Exception):
    """A user's episode or interaction raised. The trajectory is left out, like one whose reward failed."""

    def __init__(self, detail: str, kind: str = "error") -> None:
        super().__init__(detail)
        self.kind = kind  # as in `Score.failure`
