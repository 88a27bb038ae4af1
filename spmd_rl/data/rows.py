"""Turns one stored row into a Task, and a task into token ids."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from spmd_rl.config.schema import DataConfig
from spmd_rl.data.columns import (
    MISSING,
    answer_keys,
    first_present,
    is_blank,
    lookup,
    prompt_keys,
    refuse_media,
    structured,
)
from spmd_rl.data.files import DataFile
from spmd_rl.data.images import image_column, with_images
from spmd_rl.data.limits import RowError
from spmd_rl.data.messages import is_text, to_messages
from spmd_rl.errors import UsageError
from spmd_rl.images import MARK
from spmd_rl.models.chat import ChatFormat
from spmd_rl.models.vision import FAMILIES
from spmd_rl.types import Message, Task
from spmd_rl.usercode import load_function

# Text longer than this many characters per allowed token is over the limit, without tokenising it all.
_MOST_CHARACTERS_PER_TOKEN = 256
_SFT_COLUMNS = ("system", "system_prompt", "tools", "enable_thinking", "chat_template_kwargs")


@dataclass
class TaskReader:
    config: DataConfig
    needs_prompt: bool
    needs_truth: bool  # the built-in grader does; a user's reward function may do without
    interactions: Sequence[str] = ()
    is_graded: bool = False
    may_write_prompt: bool = False  # a custom episode does
    find_problem: Callable[[Task], str | None] | None = None  # a grader's own check
    has_grader: Callable[[str], bool] = lambda source: True  # other sources need no truth, and pass no such check
    why_dropped = "dropped by data.transform"

    def __post_init__(self) -> None:
        transform = self.config.transform
        self._transform = load_function(transform.path, transform.name, "data.transform") if transform.path else None

    def read(self, task_id: int | str, stored: dict[str, Any], file: DataFile | None = None) -> Task | None:
        """A row's task, or None if data.transform drops it. Its images may lie beside `file`."""
        try:
            row = self._transform(stored) if self._transform else stored
        except Exception as error:
            raise RowError(f"data.transform raised {type(error).__name__}: {error}") from error
        if not isinstance(row, dict | None):
            raise RowError(f"data.transform must return a dict or None, not {type(row).__name__}")
        if row is None:
            return None
        task = self._task(task_id, row)
        task.extra_info = self.config.extra_info | task.extra_info
        if self.needs_prompt and task.messages:
            name, column = image_column(row, self.config.image_key)
            task.messages = with_images(task.messages, name, column, file)
            refuse_media(row, any("images" in message for message in task.messages), name)
        else:  # no model will see them, so they are not read
            task.messages = [{name: each[name] for name in each if name != "images"} for each in task.messages]
        return task

    def _task(self, task_id: int | str, row: dict[str, Any]) -> Task:
        source = lookup(row, "data_source")
        source = "default" if source is MISSING or source in (None, "") else str(source).strip()
        task = Task(self._messages(row), self._truth(row, source), task_id, source, _extra_info(row), row)
        task.is_text = is_text(first_present(row, prompt_keys(self.config))[1])
        self._check_interaction(task.extra_info)
        if self.find_problem and self.has_grader(source) and (problem := self.find_problem(task)):
            raise RowError(problem)
        return task

    def lacks_template(self, task: Task) -> bool:
        """Whether data.prompt_template did not reach the prompt. Chat messages are left as they are."""
        parts = (self.config.prompt_template or "").split("{prompt}")
        texts = [message["content"] for message in task.messages]
        return bool(texts) and not any(all(part in text for part in parts) for text in texts)

    def _check_interaction(self, extra: dict[str, Any]) -> None:
        """Refuses an unknown interaction. Where there is only one, a row need not name it."""
        arguments = extra.get("interaction_kwargs")
        known = list(self.interactions)
        name = arguments.get("name") if isinstance(arguments, dict) else arguments
        if known and name not in known and (name or len(known) > 1):
            raise RowError(f"field extra_info.interaction_kwargs.name is {name!r}; it must be one of {known}")

    def _messages(self, row: dict[str, Any]) -> list[Message]:
        key, prompt = first_present(row, prompt_keys(self.config))
        is_misnamed = prompt is MISSING and self.config.prompt_key != "prompt"
        if prompt in (MISSING, None, []) and self.may_write_prompt and not is_misnamed:
            return []
        if prompt in (MISSING, None) and not self.needs_prompt:
            return []
        if prompt is MISSING:
            raise no_column(row, self.config.prompt_key, "data.prompt_key")
        return to_messages(prompt, key, self.config.prompt_template)

    def _truth(self, row: dict[str, Any], source: str) -> Any:
        needs_truth = self.needs_truth and self.has_grader(source)
        key, truth = first_present(row, answer_keys(self.config))
        is_named = self.is_graded and self.config.answer_key != "answer"  # a typo in the name must be noticed
        if truth is MISSING and (needs_truth or is_named):
            raise no_column(row, self.config.answer_key, "data.answer_key, or give a reward function")
        if needs_truth and isinstance(truth, dict):
            graders = "a reward.custom_reward_function can grade, or reward.grader=code if it holds tests"
            raise RowError(f"field {key} is a struct, which only {graders}")
        return None if truth is MISSING else truth


@dataclass
class Tokeniser:
    chat: ChatFormat
    config: DataConfig
    limit: int
    max_model_len: int | None = None
    limit_keys = "data.max_prompt_length"
    reads_conversations = False  # whole ones, which need no room for a response

    @classmethod
    def for_prompts(cls, chat: ChatFormat, config: DataConfig, max_model_len: int | None) -> "Tokeniser":
        """A tokeniser whose limit leaves room for one sampled token."""
        return cls(chat, config, chat.source.max_length(config.max_prompt_length + 1, max_model_len) - 1, max_model_len)

    @property
    def uses_template(self) -> bool:
        return bool(self.chat.source.tokenizer.chat_template) and self.config.apply_chat_template is not False

    def token_ids(self, task: Task) -> list[int]:
        """The ids of a task that has been checked."""
        if not task.messages:
            return []
        if ids := self.fit(self.whole(task)):
            return self.chat.with_images(ids, task.messages)
        raise UsageError(f"task {task.id}: data.transform gave another result than before")

    def doubts(self, task: Task) -> list[str]:
        """Notes on where the model will see less, or more, than the row's author may expect."""
        roles = self.chat.ignored_roles.intersection(message["role"] for message in task.messages)
        notes = [f"with a {role} message that the chat template leaves out" for role in sorted(roles)]
        asked = (each for each in task.messages if each["role"] != "assistant" and "images" not in each)
        if self.chat.source.config.model_type in FAMILIES and any(MARK in each["content"] for each in asked):
            notes.append(f"with an {MARK} mark and no image (data.image_key names their column)")
        if self.reads_conversations:
            is_unread = self.config.min_score is None and not is_blank(lookup(task.row, "scores"))
            return notes + ["with scored `responses`, which sft reads only with data.min_score"] * is_unread
        if task.messages[-1]["role"] == "assistant":
            notes.append("whose prompt ends with an assistant's message, which the model will see")
        columns = [name for name in _SFT_COLUMNS if not is_blank(lookup(task.row, name))]
        return notes + [f"with a column {name!r} that only sft reads" for name in columns]

    def accepts(self, task: Task) -> bool:
        return not task.messages or bool(self.fit(self.whole(task)))

    def whole(self, task: Task) -> list[int]:
        return self.encode([self.render(task)])[0]

    def render(self, task: Task) -> str:
        if not self.uses_template:
            is_text = len(task.messages) == 1 and "images" not in task.messages[0]
            if not is_text and self.config.apply_chat_template is False:
                raise RowError(
                    "data.apply_chat_template=false is for text, and this prompt has several messages or images"
                )
            if not is_text:
                raise RowError("the model has no chat template for these messages: set model.custom_chat_template")
            return _checked(task.messages[0]["content"])
        try:
            return _checked(self.chat.render(task.messages))
        except Exception as error:
            raise RowError(f"the chat template refuses the prompt: {error}") from error

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Each text's ids. A chat template writes its own BOS, so the tokenizer must not add another."""
        half = self.limit * _MOST_CHARACTERS_PER_TOKEN
        texts = [text if len(text) <= 2 * half else text[:half] + text[-half:] for text in texts]
        tokenizer = self.chat.source.tokenizer
        return tokenizer(texts, add_special_tokens=not self.uses_template, return_attention_mask=False)["input_ids"]

    def fit(self, ids: list[int]) -> list[int] | None:
        """The ids within the limit, or None for a prompt that is filtered out."""
        if not ids:
            raise RowError("the prompt has no tokens")
        if len(ids) <= self.limit:
            return ids
        if self.config.filter_overlong_prompts:
            return None
        if self.chat.source.sees and self.chat.source.vision.token_id in map(int, ids):  # a cut could split one
            raise RowError(
                f"the prompt has {len(ids)} tokens with its images, and the limit is {self.limit}. "
                f"{self._how_to_allow(len(ids))}, or set data.mm_processor_kwargs or data.filter_overlong_prompts=true"
            )
        if self.config.truncation == "error":
            raise RowError(
                f"the prompt has {len(ids)} tokens, and the limit is {self.limit}. {self._how_to_allow(len(ids))}, "
                "or set data.filter_overlong_prompts=true or data.truncation"
            )
        head = {"left": 0, "right": self.limit, "middle": self.limit // 2}[self.config.truncation]
        return ids[:head] + ids[len(ids) - (self.limit - head) :]

    def _allowed_by_keys(self) -> int:
        """The limit that `limit_keys` set. The model's positions or rollout.max_model_len may set a lower one."""
        return self.config.max_prompt_length

    def _how_to_allow(self, tokens: int) -> str:
        positions = self.chat.source.context_length
        needed = tokens if self.reads_conversations else tokens + 1
        if positions and needed > positions:
            return f"The model has only {positions} positions: use another model"
        keys = [self.limit_keys] if tokens > self._allowed_by_keys() else []
        if self.limit < self._allowed_by_keys() or needed > (self.max_model_len or needed):
            keys.append("rollout.max_model_len")
        return f"Raise {' and '.join(keys)}"


def is_empty_truth(truth: Any) -> bool:
    if isinstance(truth, list):
        return all(map(is_empty_truth, truth))
    return truth is None or not str(truth).strip() or (isinstance(truth, float) and math.isnan(truth))


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RowError(f"the prompt holds half of a character ({text[error.start]!a})") from None
    return text


def _extra_info(row: dict[str, Any]) -> dict[str, Any]:
    extra = structured(lookup(row, "extra_info"), "extra_info")
    if extra is MISSING or extra in (None, ""):
        return {}
    if not isinstance(extra, dict):
        raise RowError(f"field extra_info must be an object, not {type(extra).__name__}")
    return extra


def no_column(row: dict[str, Any], name: str, remedy: str) -> RowError:
    return RowError(f"no column {name!r}; the columns are {', '.join(map(repr, row))}. Set {remedy}")
