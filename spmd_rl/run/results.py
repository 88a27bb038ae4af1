"""One pass over a table, for `generate` and `eval`: keeps each finished row, tallies it, and writes the output."""

import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from spmd_rl.console import say
from spmd_rl.data.table import Table
from spmd_rl.errors import RunError, Stopped
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.run.claim import claim_folder
from spmd_rl.run.identity import Identity
from spmd_rl.run.output_file import OTHER_OUTPUT, OutputFile
from spmd_rl.run.output_rows import ADDED_COLUMNS, parquet_schema
from spmd_rl.run.progress import progress
from spmd_rl.run.tally import Tally, every_sample_failed
from spmd_rl.types import Group, Score

Sweep = Callable[[np.ndarray], Iterator[Group]]  # from the indices of the tasks to do, to this rank's finished groups
_GIVE_UP_AFTER_FAILED_ROWS = 50


@dataclass
class Results:
    table: Table
    rows: np.ndarray  # the table's rows that have a task
    columns: list[str]  # to add to them
    replaces: bool  # whether the columns that an earlier job added are dropped
    ranks: Ranks

    def __post_init__(self) -> None:
        self._outdated = set(ADDED_COLUMNS) if self.replaces else set()
        self._schema = None
        self._is_graded = "scores" in self.columns
        self._tally = Tally()

    def schema_for(self, output: OutputFile) -> Any:
        """The output's Parquet schema, or None for JSON Lines. Raises UsageError if Parquet cannot hold the rows."""
        if self._schema is None and output.name.lower().endswith(".parquet"):
            self._schema = self.ranks.on_first(lambda: parquet_schema(self.table, self.columns, self._outdated))
        return self._schema

    def run(self, sweep: Sweep) -> dict[str, Any]:
        """Makes the pass without an output, and returns the figures of `eval`."""
        return self._work(sweep, np.arange(len(self.rows)), None)

    def run_into(self, output: OutputFile, sweep: Sweep, identity: Identity, overwrite: bool) -> dict[str, Any]:
        """Does what an earlier attempt left undone, writes the output, and returns any figures."""
        ranks = self.ranks
        schema = self.schema_for(output)
        with claim_folder(output.folder, ranks, OTHER_OUTPUT):
            if (summary := ranks.on_first(lambda: output.open(identity, overwrite))) is not None:
                say(f"{output.name} is complete already")
                return summary
            figures = self._work(sweep, ranks.on_first(lambda: self._take_stock(output)), output)
            with ranks.status.phase("write_output"):
                ranks.on_first(lambda: output.finish(self._output_rows(output), schema, figures))
            if not output.is_temporary:
                say(f"wrote {len(self.table)} rows to {output.name}")
            return figures

    def _take_stock(self, output: OutputFile) -> np.ndarray:
        """The indices of the tasks that an earlier attempt left undone. Tallies the others."""
        is_done = np.zeros(len(self.table), dtype=bool)
        for row, record in enumerate(output.journal.in_order(len(self.table))):
            is_done[row] = record is not None and not self._deserves_retry(record)
            if is_done[row] and record and self._is_graded:
                self._tally.add(
                    record["source"], [Score(**score) for score in record["scores"]], self.table.file_label(row)
                )
        if is_done.any():
            say(f"going on: {is_done.sum()} rows are done already")
        return np.flatnonzero(~is_done[self.rows])

    def _deserves_retry(self, record: dict[str, Any]) -> bool:
        """Whether to redo a row whose rewards failed. If only some did, sampling it again would bias the figures."""
        failures = [score["failure"] for score in record.get("scores", ())]
        return any(failures) and (all(failures) or "responses" not in self.columns)

    def _work(self, sweep: Sweep, todo: np.ndarray, output: OutputFile | None) -> dict[str, Any]:
        ranks = self.ranks
        groups = sweep(todo) if len(todo) else iter(())
        ranks.status.can_stop_cleanly = output is not None
        done = ranks.counter()
        before = len(self.rows) - len(todo)
        began = time.perf_counter()
        with ranks.status.phase("gen"), progress("row", before, len(self.rows), ranks.rank == 0, 10) as show:
            for own_rows, group in enumerate(groups, 1):
                self._keep(group, own_rows, output)
                count = done.add(1)
                show(before + count, f"{count / (time.perf_counter() - began):,.1f} rows/s")
        if output:
            output.journal.close()
        try:
            ranks.stop_if_asked()
        except Stopped:
            say("stopped; finished rows are kept, and the same command goes on from them")
            raise
        return self._figures() if self._is_graded else {}

    def _keep(self, group: Group, own_rows: int, output: OutputFile | None) -> None:
        columns = {
            name: [ADDED_COLUMNS[name].read(group, each) for each in group.trajectories] for name in self.columns
        }
        record: dict[str, Any] = {"columns": columns}
        if self._is_graded:
            scores = [trajectory.score for trajectory in group.trajectories]
            self._tally.add(group.task.data_source, scores, self.table.file_label(group.draw))
            record |= {"source": group.task.data_source, "scores": list(map(asdict, scores))}
            if own_rows == _GIVE_UP_AFTER_FAILED_ROWS and self._tally.mean_score() is None:
                raise RunError(every_sample_failed(" so far", self._tally.first_failure))
        if output:
            output.journal.append(group.draw, record)

    def _output_rows(self, output: OutputFile) -> Iterator[dict[str, Any]]:
        """Every row with its added columns. One that was filtered out stays in its place, with empty lists."""
        is_kept = np.isin(np.arange(len(self.table)), self.rows)
        for row, record in enumerate(output.journal.in_order(len(self.table))):
            if record is None and is_kept[row]:
                raise RunError(f"row {row} is missing from the journal in {output.folder}; run the same command again")
            kept = {name: value for name, value in self.table[row].items() if name not in self._outdated}
            yield kept | (record["columns"] if record else {name: [] for name in self.columns})

    def _figures(self) -> dict[str, Any]:
        self._tally.reduce(self.ranks)
        if self._tally.mean_score() is None:
            raise RunError(every_sample_failed("", self._tally.first_failure))
        figures: dict[str, Any] = {}
        for source, figure, summary in self._tally.figures():
            name = "test_score" if figure == "score" else figure
            figures |= {f"{name}/{source}": summary.value, f"stderr/{name}/{source}": summary.standard_error}
            if figure == "failed":  # which every row has
                figures[f"rows/{source}"] = summary.count
        return figures
