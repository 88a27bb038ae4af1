"""A trajectory's score: the weighted sum of the rewards that the config names. If one fails, there is no score.

The group function and TRL's functions are called once a group has ended, and all others as each trajectory ends.
"""

import asyncio
import difflib
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple

from spmd_rl.compat.verl.rewards import is_maths, verl_rule
from spmd_rl.config.schema import RewardConfig, RewardFunctionConfig
from spmd_rl.console import warn
from spmd_rl.errors import UsageError
from spmd_rl.in_memory import InMemory
from spmd_rl.parallel.causes import Causes
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.reward.answers import final_answer
from spmd_rl.reward.code_grader import CodeGrader
from spmd_rl.reward.model import RewardModel
from spmd_rl.reward.scorer import Scorer
from spmd_rl.reward.worker import as_score
from spmd_rl.types import Group, Score, Sequence, Task, Trajectory
from spmd_rl.user_modules import Sources
from spmd_rl.usercode import describe_function

# The first of these in use is the main reward, which decides what is right. An episode's own reward replaces it.
_MAIN = ("custom", "grader", "episode")
_GRADERS = {"builtin": "compute_score", "verl": "score_as_verl", "code": "score_as_verl"}  # the last, for maths rows
_OTHER_PROMPTS = (
    "TRL gives the model a text prompt as it is, and here it gets the chat template. "
    "Set data.apply_chat_template=false to do as TRL does, or true to go on like this"
)


class Rewards:
    def __init__(self, config: RewardConfig, weights: dict[str, float], trust_remote_code: bool, ranks: Ranks) -> None:
        """`weights` names the rewards of all sources that reward.sources does not list."""
        self._common = _Sum.of(weights, config)
        self._by_source = {source: _Sum.of(own, config, is_own=True) for source, own in config.sources.items()}
        in_use = set(weights).union(*config.sources.values())
        self._config = config
        self._causes = Causes(ranks.store)
        self.skips_groups_of_one = False  # for the group function
        self.max_steps = 0  # for TRL's `trainer_state`
        self._columns: list[str] = []
        self._by_group = {"group"}
        self._scorers = {
            name: Scorer(config, function, key, is_for_groups=name == "group")
            for name, (function, key) in _functions(config).items()
            if name in in_use
        }
        runs_code = config.grader == "code" and "grader" in in_use
        self._code = CodeGrader(config.code, ranks.status.progress) if runs_code else None
        path = config.reward_model.model_path
        self._model = RewardModel(path, trust_remote_code, ranks.device) if path else None

    async def start(self) -> None:
        """Raises UsageError if a function cannot be loaded or called."""
        for name, scorer in self._scorers.items():
            await scorer.start()
            if scorer.columns is not None:
                self._by_group.add(name)

    @property
    def takes_columns(self) -> bool:
        return any(each.columns is not None for each in self._scorers.values())

    def offer_columns(
        self, columns: list[str], first: Task, has_tokens: bool, adds_template: bool, sources: Collection[str] = ()
    ) -> None:
        """Takes the columns that any row has, and refuses a function of TRL's that needs another.

        With `sources`, only the rewards of those count.
        """
        if adds_template and first.is_text:
            warn(_OTHER_PROMPTS)
        self._columns = columns = list(dict.fromkeys(columns))
        given = {*columns, "completion_ids"} if has_tokens else set(columns)
        for name, scorer in self._scorers.items():
            if sources and not any(name in self._sum(source).weights for source in sources):
                continue
            names = set(scorer.columns or ()) - given
            if "completion_ids" in names:
                raise UsageError(f"reward {name} needs completion_ids: generate with data.output_fields=[token_ids]")
            if names:
                found = ", ".join(map(repr, columns))
                raise UsageError(f"reward {name} needs the column {min(names)!r}; the columns are {found}")

    def sources(self) -> dict[str, Sources]:
        """The user's code that each function's workers run, by the key that names its file."""
        functions = ((name, *_functions(self._config)[name]) for name in self._scorers)
        return {f"{key}.path": self._scorers[name].sources for name, function, key in functions if function.path}

    def close(self) -> None:
        for scorer in self._scorers.values():
            scorer.close()
        self._model = None

    def load_model(self) -> None:
        if self._model:
            self._model.load()

    async def score(self, task: Task, trajectory: Trajectory, from_episode: Any = None) -> Score:
        in_thought = trajectory.starts_in_thought
        own = self._sum(task.data_source)

        async def part(name: str) -> Score:
            if name == "episode" or (name == own.main and from_episode is not None):
                score = as_score(0 if from_episode is None else from_episode, trajectory.text, in_thought)
                return self._reported("episode", score)
            if self._code and name == "grader" and not is_maths(task.data_source):
                return self._reported(name, await self._code.score(task, trajectory))
            scorer = self._model if self._model and name == "model" else self._scorers[name]
            return self._reported(name, await scorer.score(task, trajectory))

        is_replaced = own.main if from_episode is not None else None
        names = [name for name in own.weights if name not in self._by_group or name == is_replaced]
        parts = [await part(names[0])] if len(names) == 1 else await asyncio.gather(*map(part, names))
        total = Score(0.0, None if names else final_answer(trajectory.text, in_thought))
        for name, score in zip(names, parts, strict=True):
            total = own.add(total, name, score)
        return total

    async def score_group(self, group: Group) -> None:
        """Adds the parts that take a whole group. A group from a checkpoint may have them already."""
        skipped = "group" if self.skips_groups_of_one and len(group.trajectories) == 1 else None
        own = self._sum(group.task.data_source)
        names = [name for name in own.weights if name in self._by_group and name != skipped]
        todo = {name: left for name in names if (left := [t for t in group.trajectories if _awaits(t.score, name)])}
        for_trl = self.max_steps, self._columns
        calls = (self._scorers[name].score_group(group, left, *for_trl) for name, left in todo.items())
        for (name, trajectories), scores in zip(todo.items(), await asyncio.gather(*calls), strict=True):
            for trajectory, score in zip(trajectories, scores, strict=True):
                trajectory.score = own.add(trajectory.score, name, self._reported(name, score))
        for trajectory in group.trajectories if todo else ():
            details = trajectory.score.reward_details
            if trajectory.score.value is not None and all(each["score"] is None for each in details.values()):
                nothing = Score(failure="invalid", detail="returned None, so no reward applies", reward_details=details)
                trajectory.score = self._reported(" and ".join(names), nothing)

    async def try_out(self, task: Task, trajectory: Trajectory, encode: Callable[[str], list[int]]) -> Score:
        """Scores a response that `check` made up, by all rewards but the group function."""
        self.skips_groups_of_one = True
        trajectory.sequences = [Sequence(encode(trajectory.text))]
        trajectory.score = await self.score(task, trajectory)
        await self.score_group(Group(0, task, [], [trajectory]))
        return trajectory.score

    def _sum(self, source: str) -> "_Sum":
        if source not in self._by_source:
            self._by_source[source] = self._common
            for near in difflib.get_close_matches(str(source), self._config.sources, n=1):
                self._causes.report(f"the data_source {source} gets all rewards", f"reward.sources lists only {near}")
        return self._by_source[source]

    def _reported(self, name: str, part: Score) -> Score:
        """The part, with its name in any failure. A cause that is new is shown."""
        if not part.failure:
            return part
        headline = f"reward {name} failed; such samples are left out, and counted as reward/failed_{part.failure}"
        self._causes.report(headline, part.detail)
        return replace(part, detail=f"reward {name}: {part.detail}")


class _Sum(NamedTuple):
    """The rewards of a source."""

    weights: dict[str, float]
    main: str | None

    @classmethod
    def of(cls, weights: dict[str, float], config: RewardConfig, is_own: bool = False) -> "_Sum":
        """Where a source's own rewards have no main one, the first function among them is, in Python's order."""
        functions = [name for name, each in config.functions.items() if isinstance(each.path, InMemory)]
        functions += [name for name in weights if name in config.functions] if is_own else []
        return cls(weights, next((name for name in (*_MAIN, *functions) if name in weights), None))

    def add(self, total: Score, name: str, part: Score) -> Score:
        own = {"failure": part.detail} if part.failure else part.metrics | part.reward_details
        details = total.reward_details | {name: own | {"score": part.value}}
        if total.value is None or part.value is None:
            return replace(part if total.value is not None and part.failure else total, reward_details=details)
        if name == self.main:
            is_alone = self.weights == {name: 1}
            entries = {entry: value for entry, value in part.metrics.items() if entry not in self.weights}
            metrics = part.metrics if is_alone else {"acc": part.value, **entries, name: part.value}
        else:
            metrics = {name: part.value} | {f"{name}/{entry}": value for entry, value in part.metrics.items()}
        answer = part.answer if name == (self.main or next(iter(self.weights))) else total.answer
        value = total.value + self.weights[name] * part.value
        return Score(value, answer, total.metrics | metrics, reward_details=details)


def _awaits(score: Score, name: str) -> bool:
    """Whether the score lacks that part. One from an earlier release has no `reward_details`."""
    has_part = name in score.reward_details or (name == "group" and name in score.metrics)
    return score.value is not None and not has_part


def describe_rewards(config: RewardConfig, weights: dict[str, float], data_source: str) -> str:
    rule = verl_rule(data_source) if config.grader != "builtin" else None
    grader = f"verl's rule ({rule.summary})" if rule else "the built-in grader"
    if config.grader == "code" and not is_maths(data_source):
        grader = "its tests, in the sandbox"
    names = {name: describe_function(each.path, each.name) for name, (each, _) in _functions(config).items()}
    names |= {"grader": grader, "episode": "0", "model": str(config.reward_model.model_path)}
    return " + ".join(names[name] if weight == 1 else f"{weight:g} x {names[name]}" for name, weight in weights.items())


def _functions(reward: RewardConfig) -> dict[str, tuple[RewardFunctionConfig, str]]:
    """Each reward function by name, with the section of the config that names it."""
    return {
        "custom": (reward.custom_reward_function, "reward.custom_reward_function"),
        "grader": (RewardFunctionConfig(name=_GRADERS[reward.grader]), "the built-in grader"),
        "group": (reward.custom_group_function, "reward.custom_group_function"),
    } | {name: (function, f"reward.functions.{name}") for name, function in reward.functions.items()}
