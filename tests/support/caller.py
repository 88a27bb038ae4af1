"""Calls tools without a model."""

import asyncio
from types import SimpleNamespace

from spmd_rl.config.schema import MultiTurnConfig
from spmd_rl.rollout.agent.parsers import ToolCall
from spmd_rl.rollout.agent.plugins import load_tools
from spmd_rl.rollout.agent.tools import ToolSession
from spmd_rl.types import Trajectory


class Caller:
    """Makes one turn's calls, as an episode does."""

    def __init__(self, **settings):
        self.config = MultiTurnConfig(**settings)
        self.tools = load_tools(self.config)
        self.warnings = []
        episode = SimpleNamespace(
            trajectory=Trajectory(), chat_format=SimpleNamespace(source=SimpleNamespace(sees=False))
        )
        self._session = ToolSession(
            self.tools, episode, self.config, asyncio.Semaphore(256), lambda *parts: self.warnings.append(parts[1])
        )
        self.counts = episode.trajectory.metrics

    async def __call__(self, name, *arguments):
        return [reply["content"] for reply in await self._session.answer([ToolCall(name, each) for each in arguments])]
