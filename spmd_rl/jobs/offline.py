"""One pass over a prompt file, resumable where it has an output. `generate` and `eval` are both this."""

import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np

from spmd_rl.config.derived import is_multi_turn
from spmd_rl.config.schema import Config
from spmd_rl.console import say
from spmd_rl.data.tasks import has_responses
from spmd_rl.data.table import Table
from spmd_rl.errors import RunError, Stopped, UsageError
from spmd_rl.jobs.inputs import describe_prompts, load_prompts, sampling_recipe
from spmd_rl.run.validation import combine_tallies
from spmd_rl.models.source import ModelSource
from spmd_rl.parallel.dims import ParallelDims
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.parallel.topology import Topology
from spmd_rl.rollout.backends.choice import choose_engine, tp_size
from spmd_rl.rollout.episode import EpisodeFunction
from spmd_rl.rollout.worker import RolloutWorker
from spmd_rl.run.claim import claim_folder
from spmd_rl.run.identity import Identity, identity_of
from spmd_rl.run.output_file import OTHER_OUTPUT, OutputFile
from spmd_rl.run.output_rows import ADDED_COLUMNS, parquet_schema, write_rows
from spmd_rl.run.progress import progress
from spmd_rl.run.tally import Tally
from spmd_rl.runtime.status import status
from spmd_rl.types import Group, Score

_PER_SAMPLE = {
    "responses": lambda sample: sample.text,
    "token_counts": lambda sample: len(sample.token_ids),
    "finish_reasons": lambda sample: sample.finish_reason,
    "token_ids": lambda sample: sample.token_ids,
    "log_probs": lambda sample: sample.log_probs,
    "turn_details": lambda sample: sample.extra_info,
    "scores": lambda sample: sample.score.value,
    "extracted_answers": lambda sample: sample.score.answer,
}
_ROW_KEYS = ("data.prompt_", "data.answer_key", "data.transform", "data.output_fields")
_SAMPLING_KEYS = ("model.", "rollout.", "trainer.seed", "data.max_", "data.apply_", "data.filter_", "data.truncation")
_GIVE_UP_AFTER_FAILED_ROWS = 50


class OfflineJob:
    def __init__(self, config: Config, ranks: Ranks, is_graded: bool, episode: EpisodeFunction | None = None) -> None:
        self._config, self._ranks, self._is_graded, self._episode = config, ranks, is_graded, episode
        data = config.data
        self._output = OutputFile(data.output_path) if data.output_path else None
        self._table = Table(data.path, "data.path", data, skip=self._output.is_own if self._output else None)
        if self._output:
            self._output.check_apart_from([(file.system, file.path) for file in self._table.files])
        self._source = ModelSource(config.model) if self._needs_sampling() else None
        self._recipe = (
            sampling_recipe(config, self._source, "log_probs" in data.output_fields) if self._source else None
        )
        self._engine_name = choose_engine(config.rollout, ranks.device) if self._source else ""
        layout = ParallelDims(ranks.size, tp_size=tp_size(config.rollout, self._engine_name))
        if self._source:
            layout.check_models(self._source.text_config)
        self._sampler = RolloutWorker(config, Topology(ranks, layout), self._source, is_graded)
        self._prompts = load_prompts(self._table, config, self._sampler.script, ranks, is_graded)
        self._columns, self._tally = self._added_columns(), Tally()
        # New responses outdate what was known about the old ones.
        self._outdated = set(ADDED_COLUMNS) if self._source and has_responses(self._table[0]) else set()
        is_parquet = (data.output_path or "").lower().endswith(".parquet")
        self._schema = ranks.on_first(
            lambda: parquet_schema(self._table, self._columns, self._outdated) if is_parquet else None
        )
        say("\n".join(describe_prompts(self._prompts, config, is_graded)))
        if self._source:
            self._source.fetch_weights()
        elif config.reward.custom_reward_function.path and "finish_reasons" not in self._table[0]:
            say("data.path has no `finish_reasons`, so the reward function gets None as each finish_reason")

    def run(self) -> dict[str, Any]:
        """Returns the figures of `eval`; none if the job is not graded."""
        output, ranks = self._output, self._ranks
        if output is None:
            return self._work(np.arange(len(self._prompts)))
        with claim_folder(output.folder, ranks, OTHER_OUTPUT):
            summary = ranks.on_first(lambda: output.open(self._identity(), self._config.data.overwrite))
            if summary is not None:
                say(f"{output.name} is complete already")
                return summary
            summary = self._work(ranks.on_first(lambda: self._take_stock(output)))
            with status.phase("write_output"):
                ranks.on_first(
                    lambda: output.finish(lambda f: write_rows(f, self._rows(output), self._schema), summary)
                )
            say(f"wrote {len(self._table)} rows to {output.name}")
            return summary

    def _needs_sampling(self) -> bool:
        is_answered = has_responses(self._table[0])
        if is_answered and not self._is_graded and not self._config.data.overwrite:
            raise UsageError("data.path has a `responses` column already. Set data.overwrite=true to replace it")
        if not self._config.model.path and self._config.data.transform.path:
            return False  # the transform may make the column
        if not is_answered and not self._config.model.path:
            columns = ", ".join(map(repr, self._table[0]))
            raise UsageError(f"data.path has no `responses` column (it has {columns}), so model.path is required")
        if is_answered and self._is_graded and self._config.model.path:
            say("data.path has `responses`, so those are scored, and model.path is not used")
        return not (is_answered and self._is_graded)

    def _added_columns(self) -> list[str]:
        sampled = ["responses", *self._config.data.output_fields, *["finish_reasons"] * self._is_graded]
        sampled += ["transcripts", "turn_details", "finish_reasons"] * is_multi_turn(self._config.rollout)
        scored = ["scores", "extracted_answers"] * self._is_graded
        return list(dict.fromkeys(sampled * bool(self._source) + scored))

    def _identity(self) -> Identity:
        keys = _ROW_KEYS + _SAMPLING_KEYS * bool(self._source) + ("reward.",) * self._is_graded
        contents = {
            "command": "eval" if self._is_graded else "generate",
            "content of data.path": self._table.fingerprint(),
            "content of model.path": self._source and self._source.fingerprint(),
        }
        return identity_of(self._config, keys, contents)

    def _take_stock(self, output: OutputFile) -> np.ndarray:
        """Which prompts an earlier attempt left undone. Tallies the others."""
        is_done = np.zeros(len(self._table), dtype=bool)
        for row, record in enumerate(output.journal.in_order(len(self._table))):
            is_done[row] = record is not None and not self._deserves_retry(record)
            if is_done[row] and record and self._is_graded:
                self._tally.add(record["source"], [Score(**score) for score in record["scores"]])
        if is_done.any():
            say(f"going on: {is_done.sum()} rows are done already")
        return np.flatnonzero(~is_done[self._prompts.rows])

    def _deserves_retry(self, record: dict[str, Any]) -> bool:
        """Its reward failed, perhaps in an outage. Sampling again where only some failed would bias the figures."""
        failures = [score["failure"] for score in record.get("scores", ())]
        return any(failures) and (all(failures) or not self._source)

    def _work(self, todo: np.ndarray) -> dict[str, Any]:
        done_before = len(self._prompts) - len(todo)
        if self._source and self._recipe and len(todo):
            loads = [(len(todo), self._recipe)]
            self._sampler.start_engine(self._engine_name, loads, self._episode, done_before, True)
        status.can_stop_cleanly = self._output is not None
        try:
            with status.phase("gen"), self._sampler.ending_episodes():
                if len(todo):
                    self._sweep(todo, done_before)
        except Stopped:
            say("stopped; finished rows are kept, and the same command goes on from them")
            raise
        return _figures(combine_tallies(self._tally, self._ranks)) if self._is_graded else {}

    def _sweep(self, todo: np.ndarray, done_before: int) -> None:
        rows, began = self._ranks.counter(), time.perf_counter()
        with progress("row", done_before, len(self._prompts), self._ranks.rank == 0, line_seconds=10) as report:
            for own_rows, group in enumerate(self._sampler.sweep(self._prompts, todo, self._recipe), 1):
                self._keep(group, own_rows)
                done = rows.add(1)
                report(done_before + done, f"{done / (time.perf_counter() - began):,.1f} rows/s")
        if self._output:
            self._output.journal.close()
        self._ranks.stop_if_asked()

    def _keep(self, group: Group, own_rows: int) -> None:
        record: dict[str, Any] = {"columns": {name: _column(name, group) for name in self._columns}}
        if self._is_graded:
            scores = [sample.score for sample in group.samples]
            self._tally.add(group.prompt.data_source, scores)
            record |= {"source": group.prompt.data_source, "scores": list(map(asdict, scores))}
            if own_rows == _GIVE_UP_AFTER_FAILED_ROWS and self._tally.mean_score() is None:
                raise RunError(f"the reward failed for every sample so far. One cause:\n{self._tally.first_failure}")
        if self._output:
            self._output.journal.append(group.prompt.row, record)

    def _rows(self, output: OutputFile) -> Iterator[dict[str, Any]]:
        """A row that was filtered out stays in its place, with empty lists."""
        is_kept = np.isin(np.arange(len(self._table)), self._prompts.rows)
        for row, record in enumerate(output.journal.in_order(len(self._table))):
            if record is None and is_kept[row]:
                raise RunError(f"row {row} is missing from the journal in {output.folder}; run the same command again")
            kept = {name: value for name, value in self._table[row].items() if name not in self._outdated}
            yield kept | (record["columns"] if record else {name: [] for name in self._columns})


def _column(name: str, group: Group) -> list[Any]:
    if name == "transcripts":
        return [sample.conversation(group.prompt) for sample in group.samples]
    return list(map(_PER_SAMPLE[name], group.samples))


def _figures(tally: Tally) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for source, figures in tally.figures().items():
        for figure, (mean, error) in figures.items():
            name = "test_score" if figure == "score" else figure
            result |= {f"{name}/{source}": mean, f"stderr/{name}/{source}": error}
        result[f"rows/{source}"] = tally.rows(source)
    return result
