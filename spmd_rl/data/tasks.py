"""TableSource: a table whose rows have all been checked, as a source of tasks."""

import hashlib
import re
import tempfile
import weakref
from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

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
_BLOCK = 1 << 14  # a rank holds so many places of an epoch's order, or hashes of prompts, at a time
_MOST_EXAMPLES = 10
_DECIMAL_COMMA = re.compile(r"-?(\d[\d.\s]*,(\d{1,2}|\d{4,})|0,\d+)")


@dataclass
class _Survey:
    """What one rank found in its share of the rows. Only `dropped` and `prompts` grow with them."""

    dropped: "array[int]" = field(default_factory=lambda: array("q"))
    prompts: dict[int, int] = field(default_factory=dict)  # a hash for each row of the batch in hand that is kept
    doubts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[int]] = field(default_factory=dict)  # the first rows with each doubt
    splits: Counter[str] = field(default_factory=Counter)
    sources: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    columns: dict[str, None] = field(default_factory=dict)
    longest: int = 0
    problem: str = ""

    def keep(self, row: int, task: Task, table: Table, has_grader: bool) -> None:
        self.sources[task.data_source] += 1
        self.columns |= dict.fromkeys(task.row)
        asked = "\n".join(message["content"].strip() for message in task.messages if message["role"] == "user")
        asked += "".join(image.digest for message in task.messages for image in message.get("images", ()))
        asked = asked if task.messages else str(task.row)
        self.prompts[row] = int.from_bytes(hashlib.sha256(asked.encode(errors="replace")).digest()[:7])
        texts = [str(task.ground_truth), *(message["content"] for message in task.messages)]
        if any(map(LOST_BACKSLASH.search, texts)):
            self._doubt("garbled", row)
        if isinstance(name := lookup(task.row, "split"), str) and (split := split_of(name)):
            self.splits[split] += 1
        if not has_grader or "reasoning_gym" in task.extra_info:  # whose scorers may need no truth
            return
        if is_empty_truth(task.ground_truth):
            self._doubt("empty truth", row)
        elif _DECIMAL_COMMA.fullmatch(texts[0]) and table.is_spreadsheet(row):
            self._doubt("decimal comma", row)

    def _doubt(self, kind: str, row: int) -> None:
        self.doubts[kind] += 1
        if self.doubts[kind] <= _MOST_EXAMPLES:
            self.examples.setdefault(kind, []).append(row)


class TableSource(TaskSource):
    """Each rank checks and measures its share of the rows. Token ids are not kept: a draw makes them again."""

    def __init__(self, table: Table, reader: TaskReader, tokeniser: Tokeniser | None, ranks: Ranks, seed: int) -> None:
        """Without a tokeniser the rows must hold `responses`, which are to be scored."""
        self.table = table
        self.tokeniser = tokeniser
        self.fingerprint = table.fingerprint()
        self._reader = reader
        self._ranks = ranks
        self._seed = seed
        self._prompts = tempfile.TemporaryFile()  # (row, hash) for this rank's share  # noqa: SIM115
        weakref.finalize(self, self._prompts.close)
        bounds = np.linspace(0, len(table), ranks.size + 1).astype(int)
        surveys = ranks.gather(self._survey(range(bounds[ranks.rank], bounds[ranks.rank + 1])))
        if problems := [survey.problem for survey in surveys if survey.problem]:
            raise UsageError(problems[0])
        dropped = np.concatenate([survey.dropped for survey in surveys])
        self._kept_before = dropped - np.arange(len(dropped))  # for each dropped row
        self.size = len(table) - len(dropped)
        self._entry_bounds = [start - int(dropped.searchsorted(start)) for start in table.entry_starts] + [self.size]
        self.data_sources: Counter[str] = sum((survey.sources for survey in surveys), Counter())
        self.columns = list({name: None for survey in surveys for name in survey.columns})  # that any row has
        notes: Counter[str] = sum((survey.notes for survey in surveys), Counter())
        self.notes = ", ".join(f"{count} {note}" for note, count in notes.items())
        self._longest = max(survey.longest for survey in surveys)
        if not self.size:
            raise UsageError(f"{table.key}: no row is left: {self.notes}")
        self._warn_of_doubts(surveys)
        if reader.needs_truth:
            self._check_truths(surveys)

    @cached_property
    def rows(self) -> np.ndarray:
        """The rows that were kept. Training does without this array."""
        return self._row_at(np.arange(self.size))

    def warn_of_overlap(self, training: "TableSource") -> None:
        """All ranks call this together."""
        own = np.concatenate([np.empty((0, 2), np.int64), *self._hashes()])
        rows, hashes = np.concatenate(self._ranks.gather(own)).T
        is_shared = np.zeros(len(rows), dtype=bool)
        for block in training._hashes():
            is_shared |= np.isin(hashes, block[:, 1])
        if len(shared := rows[np.any(self._ranks.gather(is_shared), axis=0)]):
            warn(
                f"{len(shared)} of {self.size} validation prompts are also in data.train_files, "
                f"first {self.table.locate(int(shared.min()))}"
            )

    def get(self, draw: int) -> Task:
        """The task of a draw. Draws run on through the epochs, so a batch may span two and no row is ever left out."""
        return self[self._in_turn(range(self.size), draw)]

    def __getitem__(self, index: int) -> Task:
        """The task at `index` among the rows that were kept."""
        row = int(self._row_at(range(self.size)[index]))
        try:
            if task := self._reader.read(row, self.table[row], self.table.file(row)):
                return task
        except RowError as error:  # such as an image's file that has gone since the start
            raise UsageError(f"{self.table.locate(row)}: {error}") from None
        raise UsageError(f"{self.table.locate(row)}: data.transform gave another result than before")

    def group(self, index: int, n: int) -> Group:
        """A row's group for a single pass over the table: `n` trajectories to sample, or else its stored responses."""
        row = int(self._row_at(index))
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

    def _row_at(self, index: Any) -> Any:
        """The row at an index, or at an array of them, among the rows that were kept."""
        return index + self._kept_before.searchsorted(index, "right")

    def _in_turn(self, indices: range, count: int) -> int:
        """The one of `indices` that comes after `count` others, in epochs that each have their own order."""
        epoch, place = divmod(count, len(indices))
        if self._reader.config.shuffle:
            place = _order(indices, self._seed, epoch, place // _BLOCK)[place % _BLOCK]
        return indices[place]

    def _hashes(self) -> Iterator[np.ndarray]:
        self._prompts.seek(0)
        while block := self._prompts.read(16 * _BLOCK):
            yield np.frombuffer(block, np.int64).reshape(-1, 2)

    def _survey(self, share: range) -> _Survey:
        survey = _Survey()
        for rows in self.table.batches(share, _BATCH):
            self._survey_batch(rows, survey)
            survey.dropped.extend(row for row in rows if row not in survey.prompts)
            self._prompts.write(np.array(list(survey.prompts.items()), np.int64).tobytes())
            survey.prompts.clear()
            self._ranks.status.progress()
            if survey.problem:
                break
        return survey

    def _survey_batch(self, rows: range, survey: _Survey) -> None:
        tasks = {}
        texts = []
        try:
            for row in rows:
                if (task := self._reader.read(row, self.table[row], self.table.file(row))) is None:
                    survey.notes[self._reader.why_dropped] += 1
                elif self.tokeniser and not task.messages:
                    survey.notes["without a prompt"] += 1
                    self._keep(row, task, survey)
                elif self.tokeniser:
                    texts.append(self.tokeniser.render(task))
                    tasks[row] = task
                elif stored_trajectories(task, self.table[row]):
                    self._keep(row, task, survey)
                else:
                    survey.notes["without responses"] += 1
            if self.tokeniser and texts:
                for row, ids in zip(tasks, self.tokeniser.encode(texts), strict=True):
                    self._measure(row, tasks[row], ids, self.tokeniser, survey)
        except RowError as error:
            survey.problem = f"{self.table.locate(row)}: {error}"

    def _keep(self, row: int, task: Task, survey: _Survey) -> None:
        survey.keep(row, task, self.table, self._reader.has_grader(task.data_source))

    def _measure(self, row: int, task: Task, ids: list[int], tokeniser: Tokeniser, survey: _Survey) -> None:
        fitted = tokeniser.fit(ids)
        if fitted is not ids:
            survey.notes[f"over {tokeniser.limit} tokens {'truncated' if fitted else 'dropped'}"] += 1
        if fitted and self._reader.lacks_template(task):
            survey.notes["in chat form, so without data.prompt_template"] += 1
        if fitted:
            survey.notes.update(tokeniser.doubts(task))
            survey.longest = max(survey.longest, len(fitted))
            self._keep(row, task, survey)

    def _warn_of_doubts(self, surveys: list[_Survey]) -> None:
        count, places = self._doubted("garbled", surveys)
        if count:
            warn(
                f"{count} rows hold a control character where LaTeX would have a backslash, first "
                f"{places[0]}. In JSON, write \\\\frac for \\frac"
            )
        splits: Counter[str] = sum((survey.splits for survey in surveys), Counter())
        if len(splits) > 1:
            counts = ", ".join(f"{count} {split}" for split, count in splits.items())
            warn(f"{self.table.key}: the column 'split' mixes splits ({counts}). data.transform can drop rows")

    def _check_truths(self, surveys: list[_Survey]) -> None:
        """Refuses, or warns of, ground truths that the built-in grader cannot judge."""
        table = self.table
        if others := list(filter(needs_own_reward, filter(self._reader.has_grader, self.data_sources))):
            raise UsageError(
                f"{table.key}: the built-in grader checks maths, and cannot judge the data_source {', '.join(others)}. "
                "Set reward.custom_reward_function.path, or reward.grader=code to run the model's code against tests"
            )
        count, places = self._doubted("empty truth", surveys)
        if count == self.size:
            raise UsageError(f"{table.key}: every ground truth is empty. Set data.answer_key")
        if count:
            more = "; ..." if count > len(places) else ""
            warn(f"{count} rows have an empty ground truth, and can never score: {'; '.join(places)}{more}")
        count, places = self._doubted("decimal comma", surveys)
        if count:
            warn(
                f"{count} ground truths look like numbers with a decimal comma, first in "
                f"{places[0]}. The grader reads 3,5 as a list: write 3.5"
            )

    def _doubted(self, kind: str, surveys: list[_Survey]) -> tuple[int, list[str]]:
        """How many rows have that doubt, and where the first are."""
        rows = [row for survey in surveys for row in survey.examples.get(kind, ())]
        return sum(survey.doubts[kind] for survey in surveys), list(map(self.table.locate, rows[:_MOST_EXAMPLES]))


@lru_cache(maxsize=256)
def _order(indices: range, seed: int, epoch: int, block: int) -> np.ndarray:
    """One block of an epoch's permutation of len(indices) places. Entries of one size get different orders."""
    order = np.arange(len(indices), dtype=np.uint32)
    entry = [indices.start] if indices.start else []
    # NumPy promises that RandomState's stream never changes; Generator's may.
    np.random.RandomState([seed % 2**32, seed >> 32 & 0xFFFFFFFF, epoch, *entry]).shuffle(order)
    return order[block * _BLOCK : (block + 1) * _BLOCK].copy()
