"""How a row becomes a conversation: the chat format, and the episode that the config asks for."""

from spmd_rl.config.derived import is_multi_turn
from spmd_rl.config.schema import Config
from spmd_rl.console import say_here
from spmd_rl.models.chat import ChatFormat
from spmd_rl.models.source import ModelSource
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.rollout.agent.dialogue import Dialogue
from spmd_rl.rollout.agent.parsers import check_format
from spmd_rl.rollout.episode import EpisodeFunction, single_turn


class Script:
    def __init__(self, config: Config, source: ModelSource, ranks: Ranks) -> None:
        self._rollout, self._store = config.rollout, ranks.store
        dialogue = Dialogue(config.rollout, self._warn_once) if is_multi_turn(config.rollout) else None
        self.episode: EpisodeFunction = dialogue or single_turn
        self.interactions = list(dialogue.interactions) if dialogue else []
        tools = dialogue.tool_schemas if dialogue else []
        self.chat = ChatFormat(source, config.data.apply_chat_template_kwargs, tools or None)
        if config.rollout.multi_turn.enable:
            self.chat.check_turns()
        if tools:
            check_format(config.rollout.multi_turn.format, self.chat.written_call(tools[0]["function"]["name"]))

    def describe(self) -> str:
        if custom := self._rollout.custom_episode.path:
            return f"by {self._rollout.custom_episode.name} in {custom}"
        named = {
            "tools": [tool["function"]["name"] for tool in self.chat.tools or ()],
            "interactions": self.interactions,
        }
        return "; ".join(f"{kind} {', '.join(names)}" for kind, names in named.items() if names) or "one turn"

    def _warn_once(self, topic: str, message: str) -> None:
        """From whichever rank meets it first."""
        if self._store.add(f"warned/{topic}", 1) == 1:
            say_here(f"warning: {message}")
