"""The episode function that a config asks for, and the chat format that goes with its tools."""

from typing import Any

from spmd_rl.config.derived import is_multi_turn
from spmd_rl.config.schema import RolloutConfig
from spmd_rl.console import say
from spmd_rl.models.chat import ChatFormat
from spmd_rl.models.source import ModelSource
from spmd_rl.models.turns import written_call
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.rollout.agent.dialogue import Dialogue
from spmd_rl.rollout.agent.parsers import PROBE_ARGUMENTS, Parser, choose_format
from spmd_rl.rollout.episode import EpisodeFunction, single_turn
from spmd_rl.usercode import describe_function


class EpisodeSetup:
    """Making one loads and checks the user's tools, interactions or episode."""

    def __init__(self, config: RolloutConfig, source: ModelSource, chat_kwargs: dict[str, Any], ranks: Ranks) -> None:
        self._custom = config.custom_episode
        self._dialogue = dialogue = Dialogue(config, ranks) if is_multi_turn(config) else None
        self.function: EpisodeFunction = dialogue or single_turn
        self.interactions = list(dialogue.interactions) if dialogue else []
        tools = dialogue.tool_schemas if dialogue else []
        self._tool_names = [tool["function"]["name"] for tool in tools]
        self.chat = ChatFormat(source, chat_kwargs, tools or None)
        if config.multi_turn.enable:
            self.chat.check_turns()
        if dialogue and tools:
            name = choose_format(
                config.multi_turn.format, written_call(self.chat, self._tool_names[0], PROBE_ARGUMENTS)
            )
            if name != config.multi_turn.format:
                say(f"note: tool calls are read as {name}, which is how the chat template writes them")
                dialogue.parse = Parser(name, tools)

    def describe(self) -> str:
        if self._custom.path:
            return f"by {describe_function(self._custom.path, self._custom.name)}"
        named = {"tools": self._tool_names, "interactions": self.interactions}
        return "; ".join(f"{kind} {', '.join(names)}" for kind, names in named.items() if names) or "one turn"

    def close(self) -> None:
        if self._dialogue:
            self._dialogue.close()
