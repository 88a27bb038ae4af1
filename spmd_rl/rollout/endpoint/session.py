"""One episode's HTTP calls. A client's retry gets the answer of its first try, so nothing is trained twice."""

import asyncio
import secrets
from dataclasses import dataclass

from spmd_rl.rollout.agent.calls import Answer, Call, Calls, ChatRequest
from spmd_rl.rollout.sampler import Sampler


class EpisodeOver(Exception):
    """The episode ended while one of its calls was open."""


@dataclass(eq=False)
class _Attempt:
    sampling: asyncio.Task[Call]
    clients: int = 0  # that wait for it, or got it


class Session:
    """Make it in the episode's task, and use it on that task's loop."""

    def __init__(self, calls: Calls, sampler: Sampler) -> None:
        self.key = f"sk-{secrets.token_urlsafe(24)}"
        self.is_closed = False
        self.params = sampler.settings.params
        self.is_sampling = sampler.gate.is_open  # and not in an update
        self.loop = asyncio.get_running_loop()
        self.episode_task = asyncio.current_task()
        self._calls = calls
        self._attempts: dict[bytes, list[_Attempt]] = {}

    async def answer(self, request: ChatRequest, identity: bytes, is_retry: bool) -> Answer:
        """Requests of equal `identity` are equal. Each is a new call, unless it follows one whose client gave up."""
        if self.is_closed:
            raise EpisodeOver
        attempts = self._attempts.setdefault(identity, [])
        attempt = next((each for each in attempts if not each.clients), None)
        if attempt is None and is_retry and attempts:  # the client has left, and we have not noticed
            attempt = attempts[-1]
        if attempt is None:
            attempts.append(attempt := _Attempt(asyncio.create_task(self._calls.sample(request))))
        attempt.clients += 1
        try:
            await asyncio.wait([attempt.sampling])  # which leaves it running if this task is cancelled
        except asyncio.CancelledError:
            attempt.clients -= 1
            raise
        if self.is_closed or attempt.sampling.cancelled():
            raise EpisodeOver
        return self._calls.accept(attempt.sampling.result())

    def close(self) -> None:
        self.is_closed = True
        for attempts in self._attempts.values():
            for attempt in attempts:
                if not (attempt.sampling.cancel() or attempt.sampling.cancelled()):
                    attempt.sampling.exception()  # or asyncio would print one that no client waited for
