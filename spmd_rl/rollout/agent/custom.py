"""Runs a user's episode function, with its chat calls, its key to the endpoint and its time limit."""

import asyncio
import inspect
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from spmd_rl.config.schema import RolloutConfig
from spmd_rl.errors import EnvironmentFailure, OutOfRoom, UsageError
from spmd_rl.rollout.agent.calls import Calls
from spmd_rl.rollout.agent.codec import Codec
from spmd_rl.rollout.endpoint.session import Session
from spmd_rl.rollout.episode import Episode
from spmd_rl.usercode import describe_function, load_function

if TYPE_CHECKING:
    from spmd_rl.rollout.endpoint.server import Endpoint

_KEY = "rollout.custom_episode"
_LIMITS = "rollout.max_model_len bounds a call, and data.max_response_length what an episode samples"
_UNSCORED = (
    "Unless it catches that and returns a score, the reward function or grader scores its last call, or it gets 0"
)


class CustomEpisode:
    def __init__(self, config: RolloutConfig, warn_once: Callable[[str, str], None]) -> None:
        custom = config.custom_episode
        assert custom.path
        self._function = load_function(custom.path, custom.name, _KEY)
        if not inspect.iscoroutinefunction(self._function) or not inspect.signature(self._function).parameters:
            named = describe_function(custom.path, custom.name)
            raise UsageError(f"{_KEY}: {named} must be an `async def` that takes the episode")
        self._timeout = custom.timeout
        self._call_format = config.multi_turn.format
        self._warn_once = warn_once
        self._codec: Codec | None = None
        self._endpoint: Endpoint | None = None  # started when an episode first asks for it
        self._starting = threading.Lock()
        self._turn = asyncio.Lock()

    async def __call__(self, episode: Episode) -> Any:
        # One at a time. In lock step, the engine would idle until every agent had made its client and its request.
        async with self._turn:
            await asyncio.sleep(0)
        self._codec = self._codec or Codec(episode.chat_format, self._call_format)
        episode.calls = calls = Calls(episode.sampler, self._codec, episode.trajectory)
        session = Session(calls, episode.sampler)
        episode.loop = session.loop
        episode.connect = partial(self._connect, session)
        try:
            reward = await self._in_time(episode, calls)
            if calls.refusal and not calls.last and not episode.trajectory.trained_tokens:
                raise calls.refusal
            return reward
        except Exception as error:
            if not calls.refusal or isinstance(error, EnvironmentFailure):
                raise
            # The agent's client raised on a refusal. Leaving such samples out would hide that they ran too long.
            if not calls.last and not episode.trajectory.trained_tokens:
                raise ValueError(f"its first call was refused: {calls.refusal}. {_LIMITS}") from error
            cause = f"an episode ended on {type(error).__name__} (chat/refused): {calls.refusal}"
            self._warn_once("room", f"{cause}. {_LIMITS}. {_UNSCORED}")
            raise OutOfRoom from error
        finally:
            calls.end()
            if calls.last and episode.trajectory.prompt_length is not None:
                episode.finish_reason = calls.last.finish_reason
            if calls.refusal:
                episode.finish_reason = "length"
            session.close()
            if self._endpoint:
                self._endpoint.remove(session)
                episode.sampler.error = episode.sampler.error or self._endpoint.error

    def close(self) -> None:
        if self._endpoint:
            self._endpoint.close()
        self._endpoint = None

    async def _in_time(self, episode: Episode, calls: Calls) -> Any:
        try:
            async with episode.sampler.clock.limit(self._timeout) as deadline, asyncio.timeout(None) as patience:
                calls.give_up = lambda: patience.reschedule(0)
                return await self._function(episode)
        except TimeoutError as error:
            if not deadline.expired():
                raise
            cause = f"an episode took over {self._timeout:g} s ({_KEY}.timeout)"
            self._warn_once("timeout", f"{cause}; such samples are left out, and counted as reward/failed_timeout")
            raise EnvironmentFailure(cause, "timeout") from error

    def _connect(self, session: Session) -> tuple[str, str]:
        from spmd_rl.rollout.endpoint.server import Endpoint  # aiohttp takes a while to import

        with self._starting:  # agents may ask from their own threads
            self._endpoint = self._endpoint or Endpoint(self._warn_once)
        return self._endpoint.add(session), session.key
