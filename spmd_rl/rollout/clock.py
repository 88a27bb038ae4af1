"""Time limits that stand still while something else holds up the work."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Clock:
    """It runs while each `stop` has had its `start`."""

    def __init__(self) -> None:
        self._stops = 0
        self._seconds_left: dict[asyncio.Timeout, float] = {}  # as of the last stop

    @asynccontextmanager
    async def limit(self, seconds: float | None) -> AsyncIterator[asyncio.Timeout]:
        """Like `asyncio.timeout`, by this clock."""
        async with asyncio.timeout(None if self._stops else seconds) as deadline:
            if seconds is not None:
                self._seconds_left[deadline] = seconds
            try:
                yield deadline
            finally:
                self._seconds_left.pop(deadline, None)

    def stop(self) -> None:
        self._stops += 1
        for deadline in self._seconds_left:
            if (when := deadline.when()) is not None and not deadline.expired():
                self._seconds_left[deadline] = when - asyncio.get_running_loop().time()
                deadline.reschedule(None)

    def start(self) -> None:
        self._stops -= 1
        for deadline, seconds in self._seconds_left.items():
            if not (self._stops or deadline.expired()):
                deadline.reschedule(asyncio.get_running_loop().time() + seconds)
