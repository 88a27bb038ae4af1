"""Whole conversations for `sft`, as the tokens and masks that an episode with the same turns would have."""

import json
from typing import Any

from spmd_rl.data.columns import MISSING, lookup, structured
from spmd_rl.data.encoding import RowReader, Tokeniser, is_empty_truth
from spmd_rl.data.limits import RowError
from spmd_rl.data.messages import without_nulls
from spmd_rl.types import Message, Prompt


class ConversationReader(RowReader):
    def prompt(self, number: int, row: dict[str, Any]) -> Prompt:
        """Its messages end with the assistant's: the row's answer, if they did not."""
        prompt = super().prompt(number, row)
        if prompt.messages[-1]["role"] != "assistant" and not is_empty_truth(prompt.ground_truth):
            if isinstance(prompt.ground_truth, list | dict):
                raise RowError("sft needs one answer as text, not a list or a struct")
            prompt.messages.append({"role": "assistant", "content": str(prompt.ground_truth)})
        turns = [place for place, message in enumerate(prompt.messages) if message["role"] == "assistant"]
        if not turns or turns[0] == 0:
            raise RowError("sft needs an assistant's message after the prompt, or an answer column (data.answer_key)")
        prompt.messages = list(map(_with_parsed_arguments, prompt.messages[: turns[-1] + 1]))
        tools = structured(lookup(row, "tools"), "tools")
        prompt.tools = None if tools is MISSING else without_nulls(tools) or None
        return prompt


class ConversationTokeniser(Tokeniser):
    limit_keys = "data.max_prompt_length or data.max_response_length"

    def render(self, prompt: Prompt) -> Any:
        return self.tokens_and_mask(prompt)[0]

    def encode(self, rendered: list[Any]) -> list[list[int]]:
        return rendered

    def tokens_and_mask(self, prompt: Prompt) -> tuple[list[int], list[int]]:
        """The mask is 1 on what the assistant says, its stop token included."""
        messages, chat = prompt.messages, self._chat
        turns = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
        try:
            opening = chat.render(messages[: turns[0]], prompt.tools)
            if any(tool.get("function", tool)["name"] not in opening for tool in prompt.tools or ()):
                raise ValueError("it ignores tools")
            [ids] = super().encode([opening])
            mask = [0] * len(ids)
            for place, following in zip(turns, [*turns[1:], None], strict=True):
                between = messages[place + 1 : following]
                said = chat.assistant_turn(messages[: place + 1], prompt.tools, between)
                replies = chat.between_turns(said[-1], between) if following else []
                ids, mask = ids + said + replies, mask + [1] * len(said) + [0] * len(replies)
        except Exception as error:
            raise RowError(f"the chat template refuses the conversation: {error}") from error
        if (
            1 not in mask[: self.limit]
            and self._config.truncation == "right"
            and not self._config.filter_overlong_prompts
        ):
            raise RowError(f"the assistant says nothing within the limit of {self.limit} tokens")
        return ids, mask


def _with_parsed_arguments(message: Message) -> Message:
    """OpenAI's format stores them as JSON text, which a template would quote again."""
    calls = structured(message.get("tool_calls") or [], "tool_calls")
    for call in calls if isinstance(calls, list) else [None]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise RowError("field tool_calls must be a list of calls, each with a name")
        if isinstance(function.get("arguments"), str):
            try:
                function["arguments"] = json.loads(function["arguments"])
            except ValueError:
                raise RowError(f"a tool call's arguments are not JSON: {function['arguments'][:80]!r}") from None
    return message | {"tool_calls": calls} if calls else {k: v for k, v in message.items() if k != "tool_calls"}
