"""Whole conversations for `sft`, as the tokens and masks that an episode with the same turns would have."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from spmd_rl.data.columns import as_flag, first_present, is_blank, lookup, structured
from spmd_rl.data.limits import RowError
from spmd_rl.data.messages import to_messages, without_nulls
from spmd_rl.data.rows import TaskReader, Tokeniser, is_empty_truth
from spmd_rl.errors import UsageError
from spmd_rl.models.chat import ChatFormat
from spmd_rl.models.turns import write_turn
from spmd_rl.types import Group, Message, Sequence, Task, Trajectory

_REPLY_COLUMNS = {"completion": "answer_key", "messages": "prompt_key", "conversations": "prompt_key"}
_TRAIN_FLAGS = ("loss", "weight", "train", "training")  # as ms-swift, OpenAI and axolotl name it


class ConversationReader(TaskReader):
    def _task(self, task_id: int | str, row: dict[str, Any]) -> Task:
        """A task whose last message is an assistant's that is trained on."""
        task = super()._task(task_id, row)
        messages = with_system(self._with_answer(task), row)
        if not (turns := _answers(messages)):
            raise RowError("sft needs an assistant's message after the prompt, or an answer column (data.answer_key)")
        trained = [place for place in turns if _is_trained(messages[place])]
        if not trained:
            raise RowError(
                "every assistant's message is marked as not to be trained on. data.transform can drop the row"
            )
        task.messages = with_calls_parsed(messages[: trained[-1] + 1])
        return task

    def _with_answer(self, task: Task) -> list[Message]:
        """The row's messages. If the last is not the assistant's, the row's answer or `completion` follows."""
        messages = task.messages
        completion = lookup(task.row, "completion")
        is_completion = isinstance(completion, list) and task.ground_truth == completion  # by data.answer_key
        has_answer = not (is_empty_truth(task.ground_truth) or is_completion)
        if messages[-1]["role"] == "assistant" and (has_answer or not _goes_on(task.row, completion)):
            return messages
        if has_answer:
            if isinstance(task.ground_truth, list | dict):
                raise RowError("sft needs one answer as text, not a list or a struct")
            return [*messages, {"role": "assistant", "content": str(task.ground_truth)}]
        if is_blank(completion):
            key, whole = first_present(task.row, ("messages", "conversations"))  # some sets repeat the prompt in it
            is_only_prompt = self.config.prompt_key == "prompt" and len(messages) == 1 and not is_blank(whole)
            return to_messages(whole, key, None) if is_only_prompt else messages
        added = to_messages(completion, "completion", None)
        if len(added) == 1:  # plain text is read as a user's
            added[0]["role"] = "assistant"
        return [message | {"loss": False} for message in messages] + added  # as in TRL, the prompt is not trained on


@dataclass
class ConversationTokeniser(Tokeniser):
    limit_keys = "data.max_prompt_length or data.max_response_length"
    reads_conversations = True

    def __post_init__(self) -> None:
        if not self.uses_template and self.config.apply_chat_template is not False:
            raise UsageError("sft needs a chat template: set model.custom_chat_template")

    def _allowed_by_keys(self) -> int:
        return self.config.max_prompt_length + self.config.max_response_length

    def group(self, draw: int, task: Task) -> Group:
        """The conversation as a trajectory of one sequence, without log-probs or a score."""
        sequence = self.sequence(*self.tokens_and_mask(task))
        return Group(draw, task, sequence.token_ids[: sequence.loss_mask.index(1)], [Trajectory([sequence])])

    def doubts(self, task: Task) -> list[str]:
        notes = super().doubts(task)
        for name, key in _REPLY_COLUMNS.items() if type(task) is Task else ():
            with suppress(RowError):  # the column holds something else
                stored = lookup(task.row, name)
                said = [] if is_blank(stored) else to_messages(stored, name, None)
                if not said or said[-1]["content"] == task.messages[-1]["content"]:
                    continue
                if name == "completion" or (said[-1]["role"] == "assistant" and _is_trained(said[-1])):
                    notes.append(f"with a reply in {name!r} that is not trained on (data.{key}={name} takes it)")
        return notes

    def sequence(self, ids: list[int], mask: list[int]) -> Sequence:
        return Sequence(ids, mask)[: self.limit]

    def render(self, task: Task) -> Any:
        return self.tokens_and_mask(task)[0]

    def encode(self, rendered: list[Any]) -> list[list[int]]:
        return rendered

    def tokens_and_mask(self, task: Task) -> tuple[list[int], list[int]]:
        """The token ids and the loss mask, which is 1 on what the assistant says, its stop token included."""
        if self.config.apply_chat_template is False:
            prompt, *rest = task.messages
            if len(rest) != 1 or "images" in prompt:
                raise RowError("data.apply_chat_template=false is for a text and its answer, without more messages")
            return self._raw(prompt["content"], [rest[0]["content"]])[0]
        chat = self.chat.with_options(_template_options(task.row))
        try:
            ids, mask = self._write(chat, task.messages)
        except Exception as error:
            raise RowError(f"the chat template refuses the conversation: {error}") from error
        return self.checked(ids, mask)

    def checked(self, ids: list[int], mask: list[int]) -> tuple[list[int], list[int]]:
        is_cut = self.config.truncation == "right" and not self.config.filter_overlong_prompts
        if is_cut and 1 not in mask[: self.limit]:
            raise RowError(f"the assistant says nothing within the limit of {self.limit} tokens")
        return ids, mask

    def _raw(self, prompt: str, texts: list[str]) -> list[tuple[list[int], list[int]]]:
        """As in TRL, each text is encoded with its prompt, and counts from where any departs from the prompt's ids."""
        end = self.chat.source.tokenizer.eos_token or ""
        plain = Tokeniser(self.chat, replace(self.config, apply_chat_template=False), self.limit)
        encoded = plain.encode([prompt, *(prompt + text.removesuffix(end) + end for text in texts)])
        shared = max(1, len(os.path.commonprefix(encoded)))  # noqa: RUF071  # nothing predicts the first token
        return [self.checked(ids, [0] * shared + [1] * (len(ids) - shared)) for ids in encoded[1:]]

    def _write(self, chat: ChatFormat, messages: list[Message]) -> tuple[list[int], list[int]]:
        places = _answers(messages)
        replies = [messages[place + 1 : end] for place, end in zip(places, [*places[1:], None], strict=True)]
        turns = [write_turn(chat, messages[: place + 1], after) for place, after in zip(places, replies, strict=True)]
        opening = chat.render(messages[: places[0]])
        if any(tool["function"]["name"] not in opening for tool in chat.tools or ()):
            raise ValueError("it ignores tools")
        [ids] = super().encode([opening.removesuffix(turns[0].unused_prompt)])
        ids = chat.with_images(ids, messages[: places[0]])
        mask = [0] * len(ids)
        for place, turn, after, following in zip(places, turns, replies, [*turns[1:], None], strict=True):
            said = turn.token_ids
            calls = messages[place].get("tool_calls", [])
            between = chat.after_calls(said[-1], calls, after, following.unused_prompt) if following else []
            ids += said + between
            mask += [int(_is_trained(messages[place]))] * len(said) + [0] * len(between)
        return ids, mask


def _goes_on(row: dict[str, Any], completion: Any) -> bool:
    """Whether the row has TRL's `prompt`, and a `completion` of several turns after it."""
    return not is_blank(lookup(row, "prompt")) and isinstance(completion, list) and len(completion) > 1


def _answers(messages: list[Message]) -> list[int]:
    """The places of the assistant's turns. A greeting with nothing before it is only context."""
    return [place for place, message in enumerate(messages) if place and message["role"] == "assistant"]


def _is_trained(message: Message) -> bool:
    return all(as_flag(message[name], f"{name} of a message") for name in _TRAIN_FLAGS if name in message)


def with_system(messages: list[Message], row: dict[str, Any]) -> list[Message]:
    key, system = first_present(row, ("system", "system_prompt"))
    if is_blank(system):
        return messages
    if not isinstance(system, str):
        raise RowError(f"field {key} must be text, not {type(system).__name__}")
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    if messages[0]["content"].strip() != system.strip():
        raise RowError(f"field {key} and the conversation's own system message differ: keep one of them")
    return messages


def _template_options(row: dict[str, Any]) -> dict[str, Any]:
    """The variables that a row gives the chat template."""
    options = structured(lookup(row, "chat_template_kwargs"), "chat_template_kwargs")
    options = {} if is_blank(options) else without_nulls(options)
    if not isinstance(options, dict):
        raise RowError(f"field chat_template_kwargs must be an object, not {type(options).__name__}")
    if not is_blank(thinks := lookup(row, "enable_thinking")):
        options["enable_thinking"] = as_flag(thinks, "enable_thinking")
    if not is_blank(tools := structured(lookup(row, "tools"), "tools")):
        options["tools"] = _functions(without_nulls(tools), "tools")
    return options


def _functions(entries: Any, key: str) -> list[dict[str, Any]]:
    """Tools or calls in OpenAI's form, which templates expect. ShareGPT stores only the inner object."""
    entries = [structured(entry, key) for entry in entries] if isinstance(entries, list) else [None]
    functions = [entry.get("function", entry) if isinstance(entry, dict) else None for entry in entries]
    if not all(isinstance(function, dict) and isinstance(function.get("name"), str) for function in functions):
        raise RowError(f"field {key} must be a list of objects, each with a name")
    return [entry if "function" in entry else {"type": "function", "function": entry} for entry in entries]


def with_calls_parsed(messages: Iterable[Message]) -> list[Message]:
    """Joins calls to the assistant's message right before them: some formats store each as a message of its own."""
    joined: list[Message] = []
    for message in map(_with_parsed_arguments, messages):
        is_bare_call = "tool_calls" in message and not message["content"]
        if (
            is_bare_call
            and joined
            and joined[-1]["role"] == "assistant"
            and _is_trained(joined[-1]) == _is_trained(message)
        ):
            joined[-1] = joined[-1] | {"tool_calls": joined[-1].get("tool_calls", []) + message["tool_calls"]}
        else:
            joined.append(message)
    return joined


def _with_parsed_arguments(message: Message) -> Message:
    """Parses the arguments of its tool calls. OpenAI stores them as JSON text, which a template would quote again."""
    calls = _functions(structured(message.get("tool_calls") or [], "tool_calls"), "tool_calls")
    for function in (call["function"] for call in calls):
        if isinstance(function.get("arguments"), str):
            try:
                function["arguments"] = json.loads(function["arguments"])
            except ValueError:
                raise RowError(f"a tool call's arguments are not JSON: {function['arguments'][:80]!r}") from None
    return message | {"tool_calls": calls} if calls else {k: v for k, v in message.items() if k != "tool_calls"}
