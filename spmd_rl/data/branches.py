"""Rows with several responses to one prompt: the pairs of `dpo`, and the scored responses that `sft` keeps."""

import os
from dataclasses import dataclass, field, replace
from typing import Any

from spmd_rl.data.columns import MISSING, first_present, is_blank, lookup, prompt_keys, structured
from spmd_rl.data.conversations import ConversationTokeniser, with_calls_parsed, with_system
from spmd_rl.data.files import DataFile
from spmd_rl.data.limits import RowError
from spmd_rl.data.messages import is_text, to_messages, with_text_content
from spmd_rl.data.responses import stored_trajectories
from spmd_rl.data.rows import TaskReader, no_column
from spmd_rl.images import MARK
from spmd_rl.types import Group, Message, Task, Trajectory

SIDES = ("chosen", "rejected")


@dataclass
class Branches(Task):
    """A prompt, and the responses to train on. They have no tokens yet."""

    responses: list[Trajectory] = field(default_factory=list)
    is_raw: bool = False  # text that goes without the chat template


class ScoredReader(TaskReader):
    why_dropped = "dropped by data.transform, or with no finished response of data.min_score"

    def read(self, task_id: int | str, stored: dict[str, Any], file: DataFile | None = None) -> Task | None:
        if not (task := super().read(task_id, stored, file)):
            return None
        row = stored | task.row  # data.transform need not pass on what `eval` wrote
        responses = stored_trajectories(task, row)
        scores = structured(lookup(row, "scores"), "scores")
        are_numbers = isinstance(scores, list) and all(isinstance(score, int | float | None) for score in scores)
        if not are_numbers or len(scores) != len(responses):
            raise RowError("data.min_score needs `scores` with a number for each of `responses`, as `eval` writes")
        least = self.config.min_score
        kept = [each for each, score in zip(responses, scores, strict=True) if score is not None and score >= least]
        kept = [_as_example(each, task) for each in kept if each.finish_reason not in ("length", "error")]
        if any(each.given_turns and not _has_own_turn(each) for each in kept):
            raise RowError("the episode added text to every turn of a response, so sft cannot tell the model's own")
        kept = list(filter(_has_own_turn, kept))
        replies = (said["content"] or "" for each in kept for said in each.messages if said["role"] != "assistant")
        if any(MARK in reply for reply in replies):
            raise RowError("a transcript has an image that `generate` did not store. data.transform can drop the row")
        return Branches(**vars(task), responses=kept) if kept else None


class PairReader(TaskReader):
    """TRL's preference data: text or messages, with the prompt in a column or at the start of both sides."""

    def _task(self, task_id: int | str, row: dict[str, Any]) -> Task:
        sides = [lookup(row, side) for side in SIDES]
        for name, side in zip(SIDES, sides, strict=True):
            if is_blank(side.strip() if isinstance(side, str) else side):
                raise RowError(f"a pair needs a `{name}` side; the row has {', '.join(filter(row.get, row))}")
        key, prompt = first_present(row, prompt_keys(self.config))
        if prompt is MISSING and self.config.prompt_key != "prompt":
            raise no_column(row, self.config.prompt_key, "data.prompt_key")
        is_raw = all(map(is_text, sides)) and (is_blank(prompt) or is_text(prompt))
        if is_raw and is_blank(prompt) and (self.config.apply_chat_template or self.config.prompt_template):
            raise RowError("a template needs a `prompt` column: what two texts begin with may run into their answers")
        split = _split_texts if all(map(is_text, sides)) else _split_messages
        prompt, responses = split(prompt, *sides)
        task = super()._task(task_id, row | {key or self.config.prompt_key: prompt})
        if is_raw and not self.config.apply_chat_template:
            return Branches(**vars(task), responses=responses, is_raw=True)
        if self.config.apply_chat_template is False:
            raise RowError("data.apply_chat_template=false is for text, and this pair has chat messages")
        task.messages = with_calls_parsed(with_system(task.messages, row))
        return Branches(**vars(task), responses=responses)


@dataclass
class BranchTokeniser(ConversationTokeniser):
    def __post_init__(self) -> None:
        """Raw text needs no chat template."""

    def group(self, draw: int, task: Task) -> Group:
        """A trajectory for each response, in order. The trainer computes what they share once."""
        sequences = [self.sequence(*each) for each in self._branches(task)]
        return Group(draw, task, [], [Trajectory([sequence]) for sequence in sequences])

    def render(self, task: Task) -> Any:
        return max((ids for ids, _ in self._branches(task)), key=len)

    def doubts(self, task: Task) -> list[str]:
        assert isinstance(task, Branches)
        notes = super().doubts(task)
        if task.is_raw and not is_blank(first_present(task.row, ("system", "system_prompt"))[1]):
            notes.append("with a system message that only data.apply_chat_template=true would show")
        if self.config.min_score is None and task.responses[0] == task.responses[1]:
            notes.append("whose two sides are the same, which teaches nothing")
        if task.messages[-1]["role"] == "assistant":
            notes.append("whose prompt ends with an assistant's message, which both sides then follow")
        elif (prompt := task.messages[-1]["content"]) and all(each.text.startswith(prompt) for each in task.responses):
            notes += ["whose two sides repeat the prompt, which the model so sees twice"] * task.is_raw
        return notes

    def _branches(self, task: Task) -> list[tuple[list[int], list[int]]]:
        assert isinstance(task, Branches)
        if self._is_bare(task):
            return self._raw(task.messages[0]["content"], [each.text for each in task.responses])
        if self.config.apply_chat_template is False:
            raise RowError("data.apply_chat_template=false is for text, and this row has chat messages or images")
        if not self.uses_template:
            raise RowError("the model has no chat template for these messages: set model.custom_chat_template")
        context = replace(task, messages=[message | {"loss": False} for message in task.messages])
        conversations = (_to_last_answer(each.transcript(context)) for each in task.responses)
        return [self.tokens_and_mask(replace(task, messages=messages)) for messages in conversations]

    def _is_bare(self, task: Branches) -> bool:
        """Responses that were sampled without a chat template are trained on without one."""
        is_text = len(task.messages) == 1 and "images" not in task.messages[0]
        was_bare = not (self.uses_template or self.config.min_score is None or any(r.messages for r in task.responses))
        return is_text and (task.is_raw or was_bare)


def _split_texts(prompt: Any, chosen: str, rejected: str) -> tuple[Any, list[Trajectory]]:
    start = 0
    if is_blank(prompt):
        prompt = os.path.commonprefix([chosen, rejected]).removesuffix(" ")  # noqa: RUF071
        start = len(prompt)
        if not prompt.strip():
            raise RowError("there is no prompt, and `chosen` and `rejected` do not begin with the same one")
    return prompt, [Trajectory(text=side[start:]) for side in (chosen, rejected)]


def _split_messages(prompt: Any, *stored: Any) -> tuple[Any, list[Trajectory]]:
    """Sides that begin before the answer hold the prompt, but for a system message or earlier turns in its column."""
    if any(map(is_text, stored)):
        raise RowError("one side of the pair is text, and the other is chat messages")
    sides = [[side] if isinstance(side, dict) else side for side in stored]
    chosen, rejected = (to_messages(side, name, None) for side, name in zip(sides, SIDES, strict=True))
    start = 0
    if is_blank(prompt) or chosen[0]["role"] != "assistant":
        pairs = zip(chosen[:-1], rejected[:-1], strict=False)
        start = next((n for n, (a, b) in enumerate(pairs) if a != b), min(len(chosen), len(rejected)) - 1)
        column = to_messages(prompt, "prompt", None) if start and not (is_blank(prompt) or is_text(prompt)) else []
        if any("images" in each for each in column) and not any("images" in each for each in chosen):
            raise RowError("the prompt has an image, and the two sides repeat the prompt without it")
        lacks_system = column and column[0]["role"] == "system" != chosen[0]["role"]
        goes_on = column and column[-1]["role"] == "assistant" and column[-1] not in chosen
        prompt = (column if goes_on else column[:1] if lacks_system else []) + chosen[:start]
    if not prompt or {chosen[start]["role"], rejected[start]["role"]} != {"assistant"}:
        raise RowError("`chosen` and `rejected` must be the assistant's answers to the same prompt")
    return prompt, [Trajectory(messages=with_calls_parsed(side[start:])) for side in (chosen, rejected)]


def _as_example(response: Trajectory, task: Task) -> Trajectory:
    """Turns that the model did not sample are context. Where the template opened the thought, its start is missing."""
    first = len(task.messages) if response.prompt_length is None else 0
    messages = [
        with_text_content(said) | ({"loss": False} if place in response.given_turns else {})
        for place, said in enumerate(response.messages, first)
    ]
    return replace(response, text="<think>\n" * response.starts_in_thought + response.text, messages=messages)


def _has_own_turn(response: Trajectory) -> bool:
    return not response.messages or any(m["role"] == "assistant" and m.get("loss", True) for m in response.messages)


def _to_last_answer(messages: list[Message]) -> list[Message]:
    answers = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    return messages[: max(answers, default=0) + 1]
