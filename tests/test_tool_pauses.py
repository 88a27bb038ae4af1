"""A tool's time limit, while episodes are paused for an update."""

import asyncio
from types import SimpleNamespace

from spmd_rl.config.schema import MultiTurnConfig
from spmd_rl.rollout.agent.parsers import ToolCall
from spmd_rl.rollout.agent.plugins import Plugin
from spmd_rl.rollout.agent.tools import ToolSession
from spmd_rl.rollout.agent.user_calls import UserCalls
from spmd_rl.rollout.clock import Clock
from spmd_rl.types import Task, Trajectory

LIMIT = 1


class OneSandbox:
    def __init__(self):
        self._free = asyncio.Lock()

    async def create(self):
        await self._free.acquire()

    async def execute(self, instance_id, parameters):
        return "done", None, {}

    async def release(self, instance_id):
        self._free.release()


def test_waiting_for_a_paused_episodes_sandbox_is_no_timeout():
    tool = OneSandbox()
    plugin = Plugin(tool, UserCalls("box", tool, LIMIT))
    clock = Clock()

    def session():
        episode = SimpleNamespace(trajectory=Trajectory(), task=Task([]), time_limit=clock.limit)
        return ToolSession({"box": plugin}, episode, MultiTurnConfig(), asyncio.Semaphore(8), print)

    async def reply(session):
        return (await session.answer([ToolCall("box", {})]))[0]["content"]

    async def play():
        holder = session()
        await reply(holder)
        waiting = asyncio.create_task(reply(session()))
        await asyncio.sleep(0.01)
        clock.stop()
        await asyncio.sleep(1.5 * LIMIT)
        clock.start()
        await holder.release()
        return await waiting, await reply(session())  # the second keeps the sandbox, and nothing is paused

    assert asyncio.run(play()) == ("done", "Error: box did not answer in time")
    plugin.call.close()
