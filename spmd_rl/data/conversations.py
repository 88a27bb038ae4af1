"""Whole conversations for `sft`, as the tokens and masks that an episode with the same turns would have."""

import json
from dataclasses import dataclass
from typing import Any

from spmd_rl.data.columns import MISSING, lookup, structured
from spmd_rl.data.limits import RowError
from spmd_rl.data.messages import without_nulls
from spmd_rl.data.rows import TaskReader, Tokeniser, is_empty_truth
from spmd_rl.errors import UsageError
from spmd_rl.types import Group, Message, Sequence, Task, Trajectory


class ConversationReader(TaskReader):
    def _task(self, task_id: int | str, row: dict[str, Any]) -> Task:
        """A task whose last message is the assistant's. If the row's is not, its answer is added as that message."""
        task = super()._task(task_id, row)
        if task.messages[-1]["role"] != "assistant" and not is_empty_truth(task.ground_truth):
            if isinstance(task.ground_truth, list | dict):
                raise RowError("sft needs one answer as text, not a list or a struct")
            task.messages.append({"role": "assistant", "content": str(task.ground_truth)})
        turns = [place for place, message in enumerate(task.messages) if message["role"] == "assistant"]
        if not turns or turns[0] == 0:
            raise RowError("sft needs an assistant's message after the prompt, or an answer column (data.answer_key)")
        task.messages = list(map(_with_parsed_arguments, task.messages[: turns[-1] + 1]))
        return task


@dataclass
class ConversationTokeniser(Tokeniser):
    limit_keys = "data.max_prompt_length or data.max_response_length"
    is_whole = True

    def __post_init__(self) -> None:
        if not self.chat.source.tokenizer.chat_template:
            raise UsageError("sft needs a chat template: set model.custom_chat_template")

    def _allowed_by_keys(self) -> int:
        return self.config.max_prompt_length + self.config.max_response_length

    def group(self, draw: int, task: Task) -> Group:
        """The conversation as a trajectory of one sequence, without log-probs or a score."""
        sequence = Sequence(*self.tokens_and_mask(task))[: self.limit]
        return Group(draw, task, sequence.token_ids[: sequence.loss_mask.index(1)], [Trajectory([sequence])])

    def render(self, task: Task) -> Any:
        return self.tokens_and_mask(task)[0]

    def encode(self, rendered: list[Any]) -> list[list[int]]:
        return rendered

    def tokens_and_mask(self, task: Task) -> tuple[list[int], list[int]]:
        """The token ids and the loss mask, which is 1 on what the assistant says, its stop token included."""
        messages = task.messages
        tools = structured(lookup(task.row, "tools"), "tools")
        tools = None if tools is MISSING else without_nulls(tools) or None
        turns = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
        try:
            opening = self.chat.render(messages[: turns[0]], tools)
            if any(tool.get("function", tool)["name"] not in opening for tool in tools or ()):
                raise ValueError("it ignores tools")
            [ids] = super().encode([opening])
            mask = [0] * len(ids)
            for place, following in zip(turns, [*turns[1:], None], strict=True):
                between = messages[place + 1 : following]
                said = self.chat.assistant_turn(messages[: place + 1], tools, between)
                replies = self.chat.between_turns(said[-1], between) if following else []
                ids += said + replies
                mask += [1] * len(said) + [0] * len(replies)
        except Exception as error:
            raise RowError(f"the chat template refuses the conversation: {error}") from error
        is_cut = self.config.truncation == "right" and not self.config.filter_overlong_prompts
        if is_cut and 1 not in mask[: self.limit]:
            raise RowError(f"the assistant says nothing within the limit of {self.limit} tokens")
        return ids, mask


def _with_parsed_arguments(message: Message) -> Message:
    """Parses the arguments of its tool calls. OpenAI stores them as JSON text, which a template would quote again."""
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
