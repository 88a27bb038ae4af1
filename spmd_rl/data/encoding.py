"""Turns one stored row into a Prompt: transform, fields, chat template, token ids."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from spmd_rl.config.schema import DataConfig
from spmd_rl.data.columns import MISSING, answer_keys, first_present, lookup, prompt_keys, refuse_media, structured
from spmd_rl.data.limits import RowError
from spmd_rl.data.messages import to_messages
from spmd_rl.models.chat import ChatFormat
from spmd_rl.types import Message, Prompt
from spmd_rl.usercode import load_function

# Text longer than this many characters per allowed token is over the limit, without tokenising it all.
_MOST_CHARACTERS_PER_TOKEN = 256


class RowReader:
    """`needs_truth` is for the built-in grader; a user's reward function may do without."""

    def __init__(
        self,
        config: DataConfig,
        needs_prompt: bool,
        needs_truth: bool,
        interactions: Sequence[str] = (),
        is_graded: bool = False,
    ) -> None:
        self._interactions = interactions
        is_named = is_graded and config.answer_key != "answer"  # a typo in it must not go unnoticed
        self._needs_column = needs_truth or is_named
        self._config, self._needs_prompt, self._needs_truth = config, needs_prompt, needs_truth
        self._transform: Callable[..., Any] | None = None
        if config.transform.path:
            self._transform = load_function(config.transform.path, config.transform.name, "data.transform")

    def transformed(self, row: dict[str, Any]) -> dict[str, Any] | None:
        if self._transform is None:
            return row
        try:
            result = self._transform(row)
        except Exception as error:
            raise RowError(f"data.transform raised {type(error).__name__}: {error}") from error
        if not isinstance(result, dict | None):
            raise RowError(f"data.transform must return a dict or None, not {type(result).__name__}")
        return result

    def prompt(self, number: int, row: dict[str, Any]) -> Prompt:
        """Without token ids."""
        if self._needs_prompt:
            refuse_media(row)
        source = lookup(row, "data_source")
        source = "default" if source is MISSING or source in (None, "") else str(source).strip()
        prompt = Prompt(number, self._messages(row), [], source, self._truth(row), _extra_info(row))
        self._check_interaction(prompt.extra_info)
        return prompt

    def lacks_template(self, prompt: Prompt) -> bool:
        """Chat messages are left as they are."""
        parts = (self._config.prompt_template or "").split("{prompt}")
        return bool(prompt.messages) and not all(part in prompt.messages[-1]["content"] for part in parts)

    def _check_interaction(self, extra: dict[str, Any]) -> None:
        """Where there is only one, a row need not name it."""
        arguments, known = extra.get("interaction_kwargs"), list(self._interactions)
        name = arguments.get("name") if isinstance(arguments, dict) else arguments
        if known and name not in known and (name or len(known) > 1):
            raise RowError(f"field extra_info.interaction_kwargs.name is {name!r}; it must be one of {known}")

    def _messages(self, row: dict[str, Any]) -> list[Message]:
        key, prompt = first_present(row, prompt_keys(self._config))
        if prompt in (MISSING, None) and not self._needs_prompt:
            return []
        if prompt is MISSING:
            raise _no_column(row, self._config.prompt_key, "data.prompt_key")
        return to_messages(prompt, key, self._config.prompt_template)

    def _truth(self, row: dict[str, Any]) -> Any:
        key, truth = first_present(row, answer_keys(self._config))
        if self._needs_column and truth is MISSING:
            raise _no_column(row, self._config.answer_key, "data.answer_key, or give a reward function")
        if self._needs_truth and isinstance(truth, dict):
            raise RowError(f"field {key} is a struct, which only a reward.custom_reward_function can grade")
        return None if truth is MISSING else truth


class Tokeniser:
    limit_keys = "data.max_prompt_length"

    def __init__(self, chat: ChatFormat, config: DataConfig, limit: int) -> None:
        self._chat, self._tokenizer, self._config, self.limit = chat, chat.source.tokenizer, config, limit

    def render(self, prompt: Prompt) -> str:
        if not self._tokenizer.chat_template:
            if len(prompt.messages) > 1:
                raise RowError("the model has no chat template for these messages: set model.custom_chat_template")
            return _checked(prompt.messages[0]["content"])
        try:
            return _checked(self._chat.render(prompt.messages))
        except Exception as error:
            raise RowError(f"the chat template refuses the prompt: {error}") from error

    def encode(self, texts: list[str]) -> list[list[int]]:
        """A chat template writes its own BOS, so the tokenizer must not add another."""
        half = self.limit * _MOST_CHARACTERS_PER_TOKEN
        texts = [text if len(text) <= 2 * half else text[:half] + text[-half:] for text in texts]
        is_raw = not self._tokenizer.chat_template
        return self._tokenizer(texts, add_special_tokens=is_raw, return_attention_mask=False)["input_ids"]

    def fit(self, ids: list[int]) -> list[int] | None:
        """None for a prompt that is filtered out."""
        if not ids:
            raise RowError("the prompt has no tokens")
        if len(ids) <= self.limit:
            return ids
        if self._config.filter_overlong_prompts:
            return None
        if self._config.truncation == "error":
            raise RowError(
                f"the prompt has {len(ids)} tokens, and the limit is {self.limit}. Raise {self.limit_keys}, "
                "or set data.filter_overlong_prompts=true or data.truncation"
            )
        head = {"left": 0, "right": self.limit, "middle": self.limit // 2}[self._config.truncation]
        return ids[:head] + ids[len(ids) - (self.limit - head) :]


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


def _no_column(row: dict[str, Any], name: str, remedy: str) -> RowError:
    return RowError(f"no column {name!r}; the columns are {', '.join(map(repr, row))}. Set {remedy}")
