"""The data that flows through a run. Read this file first.

    TaskSource -> rollout -> reward -> advantages -> balance -> update -> weight sync
       ^   Task      Trajectory  Score     DataProto     prefix trees
       +------------------------------ TaskResult

A source gives a Task for each draw. Each episode on that task leaves a Trajectory, and together they are a Group.
Every Sequence of a trajectory becomes a row of a DataProto (see columns.py), which is what the trainer works on.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, fields
from itertools import compress
from typing import Any

Message = dict[str, Any]
ROUTE_DTYPE = "int16"  # of an expert's number in `routed_experts`


@dataclass
class Task:
    """One problem."""

    messages: list[Message]
    ground_truth: Any = None
    id: int | str | None = None  # the same in every epoch: for a file, the row's number
    data_source: str = "default"
    extra_info: dict[str, Any] = field(default_factory=dict)  # for rewards and tools
    row: dict[str, Any] = field(default_factory=dict)  # all of its columns
    is_text: bool = field(default=False, compare=False)  # the row's prompt was plain text, and not messages

    def is_answered_in(self, transcript: list[Message]) -> bool:
        """Whether the transcript is this prompt and then an answer, rather than a prompt of the episode's own."""
        differs = any(own["content"] != said["content"] for own, said in zip(self.messages, transcript, strict=False))
        return not differs and all(said["role"] == "assistant" for said in transcript[len(self.messages) :][:1])


@dataclass(frozen=True)
class TaskResult:
    """How one draw went. A score is None where the reward failed."""

    draw: int
    task_id: int | str | None
    data_source: str
    scores: list[float | None]


class TaskSource(ABC):
    """Where tasks come from. Every rank has its own copy, and gets the same updates, so the copies stay alike."""

    @abstractmethod
    def get(self, draw: int) -> Task:
        """The task of a draw, counted from 0. Only one rank asks for it, so this must not change the source."""

    def update(self, results: list[TaskResult]) -> None:  # noqa: B027
        """Takes the results of a step, from all ranks, in the order of the draws."""

    def state_dict(self) -> dict[str, Any]:
        """What `update` has changed, for a checkpoint."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Takes back what `state_dict` gave."""


def per_token(dtype: str, fill: Any) -> Any:
    """Declares an array of Sequence. `fill` stands for the tokens that were given no value."""
    return field(default_factory=list, metadata={"dtype": dtype, "fill": fill})


@dataclass
class Sequence:
    """One context of the model: token ids, and arrays of the same length.

    An array that is declared here moves between ranks, reaches `MicroBatch.arrays`, and is saved with open groups and
    samples. A sampled token has `loss_mask` 1 in the sequence that it was sampled in, and 0 wherever it is context.
    """

    token_ids: list[int] = per_token("int32", fill=0)
    loss_mask: list[int] = per_token("bool", fill=0)
    log_probs: list[float] = per_token("float32", fill=math.nan)  # the engine's
    weight_version: list[int] = per_token("int32", fill=0)  # the step whose weights sampled the token
    kept_tokens: list[int] = per_token("int32", fill=0)  # with rollout.renormalize: how many it was drawn from
    # With routing replay: the experts that it visited in the engine, as the bytes of an array of (layers, top-k).
    routed_experts: list[bytes] = per_token("object", fill=b"")

    def __post_init__(self) -> None:
        for name, declared in TOKEN_ARRAYS.items():
            if not getattr(self, name):
                setattr(self, name, [declared["fill"]] * len(self))
            elif len(getattr(self, name)) != len(self):
                raise ValueError(f"{len(getattr(self, name))} values of {name}, but {len(self)} tokens")

    def __len__(self) -> int:
        return len(self.token_ids)

    def __getitem__(self, span: slice) -> "Sequence":
        return Sequence(**{name: getattr(self, name)[span] for name in TOKEN_ARRAYS})

    def extend(self, other: "Sequence") -> None:
        for name in TOKEN_ARRAYS:
            getattr(self, name).extend(getattr(other, name))


TOKEN_ARRAYS = {array.name: array.metadata for array in fields(Sequence)}


@dataclass
class Score:
    """A trajectory's score, or why there is none: `failure` is "timeout", "error" or "invalid"."""

    value: float | None = None
    answer: str | None = None
    metrics: dict[str, float] = field(default_factory=dict)  # its parts, and other numbers that rewards returned
    failure: str | None = None
    detail: str = ""
    # By reward, for people to read: its `score`, None if it failed, and all else that it returned, as JSON values.
    reward_details: dict[str, Any] = field(default_factory=dict, compare=False)

    def lacks(self, name: str) -> bool:
        """Whether a None, which means that a reward does not apply, explains why `metrics` has no such entry."""
        skipped = [reward for reward, part in self.reward_details.items() if part["score"] is None]
        has_no_main = bool(skipped) and "acc" not in self.metrics
        return name not in self.metrics and (has_no_main or name.partition("/")[0] in skipped)


@dataclass
class Trajectory:
    """One episode. It has one sequence while its context only grows, and another after each rewrite of the history."""

    sequences: list[Sequence] = field(default_factory=list)
    finish_reason: str | None = None  # None while the episode is open
    text: str = ""  # the response, which rewards read
    starts_in_thought: bool = False  # the prompt of its last turn opened a thought
    score: Score = field(default_factory=Score)
    reward: float = 0.0  # the score with its penalties
    advantage: float = 0.0
    # Only an episode of several turns fills these.
    messages: list[Message] = field(default_factory=list)  # those after the task's own
    extra_info: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    given_turns: list[int] = field(default_factory=list)  # the assistant's in its transcript that hold unsampled text
    # Set by an episode that wrote its own prompts: the length of the first. Its `messages` stand alone.
    prompt_length: int | None = None

    @classmethod
    def new(cls, prompt_ids: list[int]) -> "Trajectory":
        return cls([Sequence(list(prompt_ids))])

    @property
    def trained_tokens(self) -> int:
        return sum(sum(sequence.loss_mask) for sequence in self.sequences)

    def staleness(self, version: int) -> int:
        """How many steps older than `version` the weights of its oldest token are."""
        firsts = (next(compress(each.weight_version, each.loss_mask), version) for each in self.sequences)
        return version - min(firsts, default=version)

    def transcript(self, task: Task) -> list[Message]:
        if self.prompt_length is not None:
            return self.messages
        return task.messages + (self.messages or [{"role": "assistant", "content": self.text}])

    def prompt_and_completion(self, task: Task) -> tuple[list[Message], list[Message]]:
        """Its transcript, cut before the first answer that the model gave."""
        messages = self.transcript(task)
        start = len(task.messages)
        if self.prompt_length is not None and not task.is_answered_in(messages):
            answers = (place for place, message in enumerate(messages) if message["role"] == "assistant")
            start = next((place for place in answers if place not in self.given_turns), len(messages))
        return messages[:start], messages[start:]


@dataclass
class Group:
    """One draw of a task, and its trajectories. `prompt_ids` are the task's, and empty if it has no messages."""

    draw: int
    task: Task
    prompt_ids: list[int]
    trajectories: list[Trajectory]
    greedy: Trajectory | None = None  # ReMax's baseline, which is not trained on

    @classmethod
    def new(cls, draw: int, task: Task, prompt_ids: list[int], n: int) -> "Group":
        return cls(draw, task, prompt_ids, [Trajectory.new(prompt_ids) for _ in range(n)])

    def prompt(self, trajectory: Trajectory) -> list[int]:
        """What the trajectory's first sequence began with."""
        length = trajectory.prompt_length
        return self.prompt_ids if length is None else trajectory.sequences[0].token_ids[:length]

    def response(self, trajectory: Trajectory) -> Sequence:
        """What follows the prompt in the trajectory's first sequence."""
        return trajectory.sequences[0][len(self.prompt(trajectory)) :]

    def response_length(self, trajectory: Trajectory) -> int:
        """What data.max_response_length bounds: `response`, but of chat calls only the tokens that they sampled."""
        if trajectory.prompt_length is not None:
            return trajectory.trained_tokens
        first, *later = trajectory.sequences
        return len(first) - len(self.prompt_ids) + sum(sum(sequence.loss_mask) for sequence in later)


@dataclass(frozen=True)
class Rollout:
    """The groups of one training step."""

    groups: list[Group]  # this rank's
    dropped: list[Group]  # this rank's that algorithm.filter_groups left out
    draws: list[int]  # of all ranks' `groups`, in order
    version: int  # of the weights that they are about to train
    metrics: dict[str, float]  # of sampling itself
