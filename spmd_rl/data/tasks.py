"""TableSource: a table whose rows have all been checked, as a source of tasks."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from spmd_rl.compat.verl.rewards import needs_own_reward
from spmd_rl.console import warn
from spmd_rl.data.columns import lookup
from spmd_rl.data.limits import RowError
from spmd_rl.data.responses import stored_trajectories
from spmd_rl.data.rows import TaskReader, Tokeniser, is_empty_truth
from spmd_rl.data.splits import listed, split_of
from spmd_rl.data.table import Table
from spmd_rl.errors import UsageError
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.text import LOST_BACKSLASH
from spmd_rl.types import Group, Task, TaskSource

_BATCH = 512
_DECIMAL_COMMA = re.compile(r"-?(\d[\d.\s]*,(\d{1,2}|\d{4,})|0,\d+)")


@dataclass
class _Survey:
    """What one rank found in its share of the rows."""

    kept: list[int] = field(default_factory=list)
    empty_truths: list[int] = field(default_factory=list)
    comma_truths: list[int] = field(default_factory=list)
    garbled: list[int] = field(default_factory=list)
    prompts: list[int] = field(default_factory=list)  # a hash for each row that is kept
    splits: Counter[str] = field(default_factory=Counter)
    sources: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    longest: int = 0
    problem: str = ""

    def keep(self, row: int, task: Task) -> None:
        self.kept.append(row)
        self.sources[task.data_source] += 1
        asked = "\n".join(message["content"].strip() for message in task.messages if message["role"] == "user")
        asked = asked if task.messages else str(task.row)
        self.prompts.append(int.from_bytes(hashlib.sha256(asked.encode(errors="replace")).digest()[:7]))
        texts = [str(task.ground_truth), *(message["content"] for message in task.messages)]
        if any(map(LOST_BACKSLASH.search, texts)):
            self.garbled.append(row)
        if isinstance(name := lookup(task.row, "split"), str) and (split := split_of(name)):
            self.splits[split] += 1
        if is_empty_truth(task.ground_truth):
            self.empty_truths.append(row)
        elif _DECIMAL_COMMA.fullmatch(str(task.ground_truth)):
            self.comma_truths.append(row)


class TableSource(TaskSource):
    """Each rank checks and measures its share of the rows. Token ids are not kept: a draw makes them again."""

    def __init__(self, table: Table, reader: TaskReader, tokeniser: Tokeniser | None, ranks: Ranks, seed: int) -> None:
        """Without a tokeniser the rows must hold `responses`, which are to be scored."""
        self.table = table
        self.tokeniser = tokeniser
        self.fingerprint = table.fingerprint()
        self._reader = reader
        self._seed = seed
        bounds = np.linspace(0, len(table), ranks.size + 1).astype(int)
        surveys = ranks.gather(self._survey(range(bounds[ranks.rank], bounds[ranks.rank + 1]), ranks))
        if problems := [survey.problem for survey in surveys if survey.problem]:
            raise UsageError(problems[0])
        self.rows = np.concatenate([np.array(survey.kept, dtype=np.int64) for survey in surveys])
        self.size = len(self.rows)
        self.data_sources: Counter[str] = sum((survey.sources for survey in surveys), Counter())
        notes: Counter[str] = sum((survey.notes for survey in surveys), Counter())
        self.notes = ", ".join(f"{count} {note}" for note, count in notes.items())
        self._longest = max(survey.longest for survey in surveys)
        if not self.size:
            raise UsageError(f"{table.key}: no row is left: {self.notes}")
        self._prompts = np.concatenate([np.array(survey.prompts, dtype=np.int64) for survey in surveys])
        self._warn_of_doubts(surveys)
        if reader.needs_truth:
            self._check_truths(surveys)

    def warn_of_overlap(self, training: "TableSource") -> None:
        shared = self.rows[np.isin(self._prompts, training._prompts)]
        if len(shared):
            warn(
                f"{len(shared)} of {self.size} validation prompts are also in data.train_files, "
                f"first {self.table.locate(int(shared[0]))}"
            )

    def get(self, draw: int) -> Task:
        """The task of a draw. Draws run on through the epochs, so a batch may span two and no row is ever left out."""
        epoch, index = divmod(draw, self.size)
        return self[_permutation(self.size, self._seed, epoch)[index] if self._reader.config.shuffle else index]

    def __getitem__(self, index: int) -> Task:
        """The task at `index` among the rows that were kept."""
        row = int(self.rows[index])
        if task := self._reader.read(row, self.table[row]):
            return task
        raise UsageError(f"{self.table.locate(row)}: data.transform gave another result than before")

    def group(self, index: int, n: int) -> Group:
        """A row's group for a single pass over the table: `n` trajectories to sample, or else its stored responses."""
        row = int(self.rows[index])
        task = self[index]
        if self.tokeniser:
            return Group.new(row, task, self.tokeniser.token_ids(task), n)
        return Group(row, task, [], stored_trajectories(task, self.table[row]))

    def describe(self, scored_by: Callable[[str], str] | None = None) -> list[str]:
        """Lines for the job's plan. `scored_by` names the rewards of a data_source."""
        longest = f", the longest prompt {self._longest} tokens" if self._longest else ""
        lines = [f"{self.table.key}: {self.size} rows{longest}" + (f" ({self.notes})" if self.notes else "")]
        if len(self.table.files) > 1:
            lines.append(f"  from {listed([file.name for file in self.table.files])}")
        if scored_by:
            for name, count in self.data_sources.most_common(30):
                lines.append(f"  {name}: {count} rows, scored by {scored_by(name)}")
        return lines

    def _survey(self, rows: range, ranks: Ranks) -> _Survey:
        survey = _Survey()
        for start in range(0, len(rows), _BATCH):
            self._survey_batch(rows[start : start + _BATCH], survey)
            ranks.status.progress()
            if survey.problem:
                break
        return survey

    def _survey_batch(self, rows: range, survey: _Survey) -> None:
        tasks = {}
        texts = []
        try:
            for row in rows:
                if (task := self._reader.read(row, self.table[row])) is None:
                    survey.notes["dropped by data.transform"] += 1
                elif self.tokeniser and not task.messages:
                    survey.notes["without a prompt"] += 1
                    survey.keep(row, task)
                elif self.tokeniser:
                    texts.append(self.tokeniser.render(task))
                    tasks[row] = task
                elif stored_trajectories(task, self.table[row]):
                    survey.keep(row, task)
                else:
                    survey.notes["without responses"] += 1
            if self.tokeniser and texts:
                for row, ids in zip(tasks, self.tokeniser.encode(texts), strict=True):
                    self._measure(row, tasks[row], ids, self.tokeniser, survey)
        except RowError as error:
            survey.problem = f"{self.table.locate(row)}: {error}"

    def _measure(self, row: int, task: Task, ids: list[int], tokeniser: Tokeniser, survey: _Survey) -> None:
        fitted = tokeniser.fit(ids)
        if fitted is not ids:
            survey.notes[f"over {tokeniser.limit} tokens {'truncated' if fitted else 'dropped'}"] += 1
        if fitted and self._reader.lacks_template(task):
            survey.notes["in chat form, so without data.prompt_template"] += 1
        if fitted:
            survey.notes.update(tokeniser.doubts(task))
            survey.longest = max(survey.longest, len(fitted))
            survey.keep(row, task)

    def _warn_of_doubts(self, surveys: list[_Survey]) -> None:
        if garbled := [row for survey in surveys for row in survey.garbled]:
            warn(
                f"{len(garbled)} rows hold a control character where LaTeX would have a backslash, first "
                f"{self.table.locate(garbled[0])}. In JSON, write \\\\frac for \\frac"
            )
        splits: Counter[str] = sum((survey.splits for survey in surveys), Counter())
        if len(splits) > 1:
            counts = ", ".join(f"{count} {split}" for split, count in splits.items())
            warn(f"{self.table.key}: the column 'split' mixes splits ({counts}). data.transform can drop rows")

    def _check_truths(self, surveys: list[_Survey]) -> None:
        """Refuses, or warns of, ground truths that the built-in grader cannot judge."""
        table = self.table
        if others := list(filter(needs_own_reward, self.data_sources)):
            raise UsageError(
                f"{table.key}: the built-in grader checks maths, and cannot judge the data_source {', '.join(others)}. "
                "Set reward.custom_reward_function.path, or reward.grader=code to run the model's code against tests"
            )
        if empty := [row for survey in surveys for row in survey.empty_truths]:
            if len(empty) == self.size:
                raise UsageError(f"{table.key}: every ground truth is empty. Set data.answer_key")
            places = "; ".join(map(table.locate, empty[:10])) + ("; ..." if len(empty) > 10 else "")
            warn(f"{len(empty)} rows have an empty ground truth, and can never score: {places}")
        if commas := [row for survey in surveys for row in survey.comma_truths if table.is_spreadsheet(row)]:
            warn(
                f"{len(commas)} ground truths look like numbers with a decimal comma, first in "
                f"{table.locate(commas[0])}. The grader reads 3,5 as a list: write 3.5"
            )


@lru_cache(maxsize=2)
def _permutation(rows: int, seed: int, epoch: int) -> np.ndarray:
    # NumPy promises that RandomState's stream never changes; Generator's may.
    return np.random.RandomState([seed % 2**32, seed >> 32 & 0xFFFFFFFF, epoch]).permutation(rows)
