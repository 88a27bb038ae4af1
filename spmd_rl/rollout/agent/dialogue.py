"""An episode of several turns: the built-in loop of tools and interactions, or a user's function."""

import asyncio
import copy
import os
import re
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from spmd_rl.config.schema import RolloutConfig
from spmd_rl.console import say_here
from spmd_rl.errors import EnvironmentFailure, OutOfRoom, RunError
from spmd_rl.parallel.causes import Causes
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.rollout.agent.custom import CustomEpisode
from spmd_rl.rollout.agent.parsers import Parser
from spmd_rl.rollout.agent.plugins import load_interactions, load_tools
from spmd_rl.rollout.agent.tools import ToolSession, present
from spmd_rl.rollout.agent.user_calls import UserCalls
from spmd_rl.rollout.episode import Episode, Turn
from spmd_rl.runtime.children import give_children_default_signals
from spmd_rl.types import Message

_MOST_THREADS = 4096


class Dialogue:
    def __init__(self, config: RolloutConfig, ranks: Ranks) -> None:
        self._config = config.multi_turn
        self._ranks = ranks
        self._causes = Causes(ranks.store)
        self._has_run = False
        self._tools = load_tools(config.multi_turn)
        self.interactions = load_interactions(config.multi_turn)
        self.tool_schemas = [tool.schema for tool in self._tools.values() if tool.schema]
        self.parse = Parser(config.multi_turn.format, self.tool_schemas)
        self._slots = asyncio.Semaphore(config.multi_turn.max_concurrent_calls)
        self._custom = CustomEpisode(config, self._warn_once) if config.custom_episode.path else None
        self._warned: set[str] = set()
        self._is_checked = config.multi_turn.tokenization_sanity_check_mode != "disable"

    async def __call__(self, episode: Episode) -> Any:
        """Runs the episode. An exception in the user's code becomes an EnvironmentFailure."""
        if not self._has_run:
            self._has_run = True
            # Only now: the engine's processes had to start with this thread's signals blocked.
            give_children_default_signals()
            # Older threads keep the old mask. And there must be one for each agent that runs in `asyncio.to_thread`.
            asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_MOST_THREADS))
        try:
            return await self._unless_stopped(episode)
        except OutOfRoom:
            return None
        except (RunError, EnvironmentFailure):
            raise
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if episode.sampler.error or ((task := asyncio.current_task()) and task.cancelling()):  # the job is ending
                raise
            raise self._failure("an episode") from error
        finally:
            if episode.sampler.error:
                raise episode.sampler.error
            self._wrap_up(episode)

    def close(self) -> None:
        for plugin in (*self._tools.values(), *self.interactions.values()):
            plugin.call.close()
        if self._custom:
            self._custom.close()

    async def _unless_stopped(self, episode: Episode) -> Any:
        """The signal that stops a job may kill an episode's children too. One that ends then stays open."""
        try:
            reward = await (self._custom or self._built_in)(episode)
        except Exception:
            await _hold_after_stop(episode)
            raise
        await _hold_after_stop(episode)
        return reward

    async def _built_in(self, episode: Episode) -> None:
        tools = ToolSession(self._tools, episode, self._config, self._slots, self._causes.report)
        scores = list[float]()
        episode.trajectory.extra_info |= {"tool_rewards": tools.rewards, "turn_scores": scores}
        async with AsyncExitStack() as ending:
            ending.push_async_callback(tools.release)
            partner = await self._start_interaction(episode, ending)
            for replies_so_far in range(episode.room):
                turn = await episode.generate()
                if turn.finish_reason == "length" or not self._may_reply(replies_so_far):
                    return
                if self._tools and (calls := self.parse(turn.text, episode.trajectory.starts_in_thought)):
                    episode.add_messages(*await tools.answer(calls))
                elif partner and (reply := await partner(episode.transcript(), scores)):
                    episode.add_messages(reply)
                else:
                    return

    def _failure(self, part: str) -> EnvironmentFailure:
        """Reports the exception that is being handled, and returns the one that leaves the sample out."""
        detail = traceback.format_exc()
        self._causes.report(f"{part} failed; such samples are left out, and counted as reward/failed_error", detail)
        return EnvironmentFailure(f"{part}: {detail}")

    def _warn_once(self, topic: str, message: str) -> None:
        """Warns from whichever rank meets the topic first."""
        if topic not in self._warned and self._ranks.store.add(f"warned/{topic}", 1) == 1:
            say_here(f"warning: {message}")
        self._warned.add(topic)

    def _may_reply(self, replies_so_far: int) -> bool:
        assistant = self._config.max_assistant_turns
        user = self._config.max_user_turns
        return (assistant is None or replies_so_far + 1 < assistant) and (user is None or replies_so_far < user)

    async def _start_interaction(self, episode: Episode, ending: AsyncExitStack) -> Any:
        """Returns a function from the conversation to the user's next message, or None."""
        if not self.interactions:
            return None
        arguments = copy.deepcopy(present(episode.task.extra_info.get("interaction_kwargs")))
        name = arguments.get("name") or next(iter(self.interactions))
        user = self.interactions[name].target

        async def call(method: Any, /, *args: Any, **kwargs: Any) -> Any:
            calls = self.interactions[name].call
            assert isinstance(calls, UserCalls)
            try:
                if method == user.start_interaction:  # it may wait for what a paused episode holds
                    return await calls.within(episode.time_limit, partial(method, *args, **kwargs))
                return await calls(method, *args, **kwargs)
            except Exception as error:
                raise self._failure(f"the interaction {name}") from error

        instance_id = uuid.uuid4().hex
        ending.push_async_callback(lambda: call(user.finalize_interaction, instance_id))
        instance_id = await call(user.start_interaction, instance_id, **arguments) or instance_id

        async def respond(messages: list[Message], scores: list[float]) -> Message | None:
            stop, text, score, _ = await call(user.generate_response, instance_id, messages, **arguments)
            scores += [] if score is None else [float(score)]
            return None if stop else {"role": "user", "content": text}

        return respond

    def _wrap_up(self, episode: Episode) -> None:
        trajectory = episode.trajectory
        calls = episode.calls if trajectory.prompt_length is not None else None
        messages = calls.transcript() if calls else episode.transcript()
        trajectory.messages = messages if calls else messages[len(episode.task.messages) :]
        if calls:
            trajectory.given_turns = calls.given_turns()
        roles = "".join("a" if message["role"] == "assistant" else "u" for message in trajectory.messages).lstrip("u")
        # As verl counts: the prompt, each of the assistant's turns, and each run of replies.
        trajectory.extra_info["num_turns"] = trajectory.metrics["num_turns"] = 1 + len(re.findall("a|u+", roles))
        if self._is_checked and not calls and "u" in roles and (difference := self._difference(episode, messages)):
            self._is_checked = False
            self._warn_once("sanity", difference)

    def _difference(self, episode: Episode, messages: list[Message]) -> str | None:
        try:
            rendered = episode.chat_format.render(messages, is_open=messages[-1]["role"] != "assistant")
        except Exception as error:
            rendered = f"(the template refuses these messages: {error})"
        texts = [Turn(episode.sequence.token_ids, "", episode.chat_format).text, rendered]
        if self._config.tokenization_sanity_check_mode == "ignore_strippable":
            texts = [re.sub(r"\s+", "", text) for text in texts]
        if (place := len(os.path.commonprefix(texts))) == len(texts[0]):  # noqa: RUF071
            return None
        trained, expected = (text[max(0, place - 40) : place + 40] for text in texts)
        return (
            "an episode's tokens differ from the chat template's render of its messages, as they do where a template "
            f"rewrites earlier turns. The tokens are what is trained on.\n  tokens:   {trained!r}\n  template: "
            f"{expected!r}\nrollout.multi_turn.tokenization_sanity_check_mode=disable turns this check off"
        )


async def _hold_after_stop(episode: Episode) -> None:
    if not episode.sampler.error:
        await episode.sampler.gate.status.hold_after_stop()
