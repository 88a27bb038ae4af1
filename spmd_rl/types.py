"""What passes from data to rollout to reward, one prompt at a time."""

from dataclasses import dataclass, field, replace
from typing import Any

Message = dict[str, Any]


@dataclass
class Prompt:
    row: int
    messages: list[Message]
    token_ids: list[int]
    data_source: str
    ground_truth: Any
    extra_info: dict[str, Any]
    tools: list[Any] | None = None  # those that a conversation for `sft` comes with


@dataclass
class Score:
    """A reward, or why there is none: `failure` is "timeout", "error" or "invalid"."""

    value: float | None = None
    answer: str | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    failure: str | None = None
    detail: str = ""


@dataclass
class Sample:
    """One response. The four lists grow together, one entry per token. It has a `finish_reason` once whole."""

    token_ids: list[int] = field(default_factory=list)
    mask: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    weight_versions: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    text: str = ""
    score: Score = field(default_factory=Score)
    # Only an episode of several turns fills these: what follows the prompt, what the reward sees, and counts.
    messages: list[Message] = field(default_factory=list)
    extra_info: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)

    def conversation(self, prompt: Prompt) -> list[Message]:
        return prompt.messages + (self.messages or [{"role": "assistant", "content": self.text}])


@dataclass
class Group:
    """One draw of one row, and its samples."""

    draw: int
    prompt: Prompt
    samples: list[Sample]
    greedy: Sample | None = None  # ReMax's baseline, which is not trained on


def samples_as_json(samples: list[Sample]) -> list[dict[str, Any]]:
    return [vars(sample) | {"score": vars(sample.score)} for sample in samples]


def samples_from_json(stored: list[dict[str, Any]]) -> list[Sample]:
    return [replace(Sample(**fields), score=Score(**fields["score"])) for fields in stored]
