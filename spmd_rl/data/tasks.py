"""PromptSet: a table whose rows have all been checked, and that gives any of them as a Prompt."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from spmd_rl.data.columns import MISSING, lookup, structured
from spmd_rl.data.encoding import RowReader, Tokeniser, is_empty_truth
from spmd_rl.data.limits import RowError
from spmd_rl.data.messages import without_nulls
from spmd_rl.data.table import Table
from spmd_rl.errors import UsageError
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.runtime.status import status
from spmd_rl.types import Prompt, Sample

_BATCH = 512
_DECIMAL_COMMA = re.compile(r"-?(\d[\d.\s]*,(\d{1,2}|\d{4,})|0,\d+)")


@dataclass
class _Survey:
    kept: list[int] = field(default_factory=list)
    empty_truths: list[int] = field(default_factory=list)
    comma_truths: list[int] = field(default_factory=list)
    sources: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    longest: int = 0
    problem: tuple[int, str] | None = None


class PromptSet:
    """Each rank checks and measures its share of the rows. Token ids are not kept: a draw makes them again."""

    def __init__(self, table: Table, reader: RowReader, tokeniser: Tokeniser | None, ranks: Ranks) -> None:
        """Without a tokeniser the rows must hold `responses`, which are to be scored."""
        self.table, self._reader, self._tokeniser = table, reader, tokeniser
        bounds = np.linspace(0, len(table), ranks.size + 1).astype(int)
        surveys = ranks.gather(self._survey(range(bounds[ranks.rank], bounds[ranks.rank + 1])))
        if problems := [survey.problem for survey in surveys if survey.problem]:
            raise UsageError(f"{table.locate(problems[0][0])}: {problems[0][1]}")
        self.rows = np.concatenate([np.array(survey.kept, dtype=np.int64) for survey in surveys])
        self.empty_truths = [row for survey in surveys for row in survey.empty_truths]
        self.comma_truths = [row for survey in surveys for row in survey.comma_truths if table.is_spreadsheet(row)]
        self.sources: Counter[str] = sum((survey.sources for survey in surveys), Counter())
        self.notes: Counter[str] = sum((survey.notes for survey in surveys), Counter())
        self.longest = max(survey.longest for survey in surveys)
        if not len(self.rows):
            raise UsageError(f"{table.key}: no row is left: {self.describe_notes()}")

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Prompt:
        """`index` counts the rows that were kept."""
        row = int(self.rows[index])
        prompt = self._read(row)
        if prompt and self._tokeniser:
            [ids] = self._tokeniser.encode([self._tokeniser.render(prompt)])
            prompt.token_ids = self._tokeniser.fit(ids) or []
        if prompt is None or (self._tokeniser and not prompt.token_ids):
            raise UsageError(f"{self.table.locate(row)}: data.transform gave another result than before")
        return prompt

    def responses(self, row: int) -> list[str]:
        changed = self._reader.transformed(self.table[row]) or {}
        return _responses(changed if has_responses(changed) else self.table[row])

    def stored_samples(self, prompt: Prompt) -> list[Sample]:
        """With what else `generate` wrote about them, so that a reward sees what it would have seen then."""
        samples, row = [Sample(text=text) for text in self.responses(prompt.row)], self.table[prompt.row]
        for sample, reason in zip(samples, _list_in(row, "finish_reasons"), strict=False):
            sample.finish_reason = reason
        for sample, transcript in zip(samples, _list_in(row, "transcripts"), strict=False):
            sample.messages = transcript[len(prompt.messages) :]
        for sample, details in zip(samples, _list_in(row, "turn_details"), strict=False):
            sample.extra_info = without_nulls(details)
        return samples

    def describe_notes(self) -> str:
        return ", ".join(f"{count} {note}" for note, count in self.notes.items())

    def _read(self, row: int) -> Prompt | None:
        fields = self._reader.transformed(self.table[row])
        return None if fields is None else self._reader.prompt(row, fields)

    def _survey(self, rows: range) -> _Survey:
        survey = _Survey()
        for start in range(0, len(rows), _BATCH):
            self._survey_batch(rows[start : start + _BATCH], survey)
            status.progress()
            if survey.problem:
                break
        return survey

    def _survey_batch(self, rows: range, survey: _Survey) -> None:
        prompts, texts = [], []
        try:
            for row in rows:
                if (prompt := self._read(row)) is None:
                    survey.notes["dropped by data.transform"] += 1
                elif self._tokeniser:
                    texts.append(self._tokeniser.render(prompt))
                    prompts.append(prompt)
                elif self.responses(row):
                    _keep(prompt, survey)
                else:
                    survey.notes["without responses"] += 1
            if self._tokeniser and texts:
                for prompt, ids in zip(prompts, self._tokeniser.encode(texts), strict=True):
                    row = prompt.row
                    self._measure(prompt, ids, self._tokeniser, survey)
        except RowError as error:
            survey.problem = row, str(error)

    def _measure(self, prompt: Prompt, ids: list[int], tokeniser: Tokeniser, survey: _Survey) -> None:
        fitted = tokeniser.fit(ids)
        if fitted is not ids:
            survey.notes[f"over {tokeniser.limit} tokens {'truncated' if fitted else 'dropped'}"] += 1
        if fitted and self._reader.lacks_template(prompt):
            survey.notes["in chat form, so without data.prompt_template"] += 1
        if fitted:
            survey.longest = max(survey.longest, len(fitted))
            _keep(prompt, survey)


def _keep(prompt: Prompt, survey: _Survey) -> None:
    survey.kept.append(prompt.row)
    survey.sources[prompt.data_source] += 1
    if is_empty_truth(prompt.ground_truth):
        survey.empty_truths.append(prompt.row)
    elif _DECIMAL_COMMA.fullmatch(str(prompt.ground_truth)):
        survey.comma_truths.append(prompt.row)


def _list_in(row: dict[str, Any], column: str) -> list[Any]:
    return row[column] if isinstance(row.get(column), list) else []


def has_responses(row: dict[str, Any]) -> bool:
    return lookup(row, "responses") is not MISSING


def _responses(row: dict[str, Any]) -> list[str]:
    stored = lookup(row, "responses")
    if stored is MISSING:
        raise RowError("no column 'responses' to score")
    if isinstance(stored, str):
        is_list = stored.lstrip().replace(" ", "").startswith(('["', "['", "[]", '[\n"'))
        stored = structured(stored, "responses") if is_list else [stored]
    if stored is not None and not (isinstance(stored, list) and all(isinstance(text, str) for text in stored)):
        raise RowError(f"field responses must be a list of texts, not {stored!r:.80}")
    return stored or []
