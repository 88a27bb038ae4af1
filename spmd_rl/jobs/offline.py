"""`spmd_rl generate` and `spmd_rl eval`: one pass over the rows, which can be resumed where it has an output."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from spmd_rl.config.derived import reward_weights
from spmd_rl.config.schema import Config
from spmd_rl.console import say, warn
from spmd_rl.data.responses import has_responses, needs_sampling
from spmd_rl.data.rows import Tokeniser
from spmd_rl.data.table import Table
from spmd_rl.data.tasks import TableSource
from spmd_rl.engine.models import load_on_ranks
from spmd_rl.errors import UsageError
from spmd_rl.jobs.images import settle_images
from spmd_rl.jobs.parts import reward_code, scored_by, start_rewards, task_reader
from spmd_rl.models.chat import QUESTION
from spmd_rl.models.instantiate import stored_weights
from spmd_rl.models.source import ModelSource
from spmd_rl.parallel.dims import ParallelDims
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.parallel.topology import Topology
from spmd_rl.rollout.agent.setup import EpisodeSetup
from spmd_rl.rollout.backends.choice import check_model, check_quantization, choose_engine, tp_size
from spmd_rl.rollout.episode import EpisodeFunction
from spmd_rl.rollout.settings import sampling_settings
from spmd_rl.rollout.weight_sync import WeightSync
from spmd_rl.rollout.worker import RolloutWorker
from spmd_rl.run.identity import output_identity
from spmd_rl.run.output_file import OutputFile
from spmd_rl.run.output_rows import added_columns
from spmd_rl.run.results import Results
from spmd_rl.run.snapshots import as_run_folder, models_by_step, table_by_step
from spmd_rl.runtime.event_loop import BackgroundLoop
from spmd_rl.thoughts import opens_thought
from spmd_rl.types import Group, Task


def generate(config: Config, ranks: Ranks, loop: BackgroundLoop, episode: EpisodeFunction | None = None) -> None:
    """`episode` replaces the single turn, for benchmarks and tests."""
    job = OfflineJob(config, ranks, loop, is_graded=False)
    assert job.episodes
    job.episodes.function = episode or job.episodes.function
    job.run()


def evaluate(config: Config, ranks: Ranks, loop: BackgroundLoop) -> dict[Any, Any]:
    """Returns the figures, or for a run folder those of each step that has a model."""
    if not (run := as_run_folder(config.model.path)):
        return OfflineJob(config, ranks, loop, is_graded=True).run()
    if config.data.output_path:
        raise UsageError(f"data.output_path holds one model's responses. Set model.path to one, such as {run.model}")
    models = ranks.on_first(lambda: models_by_step(run))  # a live run may add one at any time
    config.model.path = str(models[max(models)])
    figures = OfflineJob(config, ranks, loop, is_graded=True).run_each(models)
    say(table_by_step(figures))
    return figures


class OfflineJob:
    def __init__(self, config: Config, ranks: Ranks, loop: BackgroundLoop, is_graded: bool) -> None:
        self._config = config
        data = config.data
        self.output = output = OutputFile(data.output_path, ranks.status.progress) if data.output_path else None
        skip = output.is_own if output else None
        files, key = (data.path, "data.path") if data.path else (data.val_files, "data.val_files")
        table = Table(files, key, data, ranks.status.progress, skip, ranks.gather)
        self.table = table
        if output:
            output.check_apart_from([(file.system, file.path) for file in table.files])
        samples = needs_sampling(table[0], data, config.model.path, is_graded)
        source = ModelSource(config.model, image_options=data.mm_processor_kwargs) if samples else None
        dims = ParallelDims(ranks.size)
        self._settings = self.episodes = tokeniser = None
        if source:
            log_probs = "log_probs" in data.output_fields
            self._settings = sampling_settings(config.rollout, data, source, config.trainer.seed, log_probs)
            self._engine_name = choose_engine(config.rollout, ranks.device)
            check_model(self._engine_name, source, is_trained=False)
            check_quantization(self._engine_name, config.rollout, source, is_trained=False)
            dims = ParallelDims(ranks.size, tp_size=tp_size(config.rollout, self._engine_name))
            dims.check_models(source.spec)
            self.episodes = EpisodeSetup(config.rollout, source, data.apply_chat_template_kwargs, ranks)
            tokeniser = Tokeniser.for_prompts(self.episodes.chat, data, config.rollout.max_model_len)
        elif config.reward.custom_reward_function.path and "finish_reasons" not in table[0]:
            say("data.path has no `finish_reasons`, so the reward function gets None as each finish_reason")
        topology = Topology(ranks, dims)
        self._tasks = TableSource(table, task_reader(config, self.episodes, is_graded), tokeniser, ranks, seed=0)
        if source:
            settle_images(config, [source], self._engine_name, ranks)
        self._sees = source.sees if source else False
        rewards = start_rewards(config, topology, loop) if is_graded else None
        if rewards and rewards.takes_columns:
            adds_template = data.apply_chat_template is None and bool(tokeniser and tokeniser.uses_template)
            has_tokens = bool(source) or "token_ids" in table[0]
            tasks = self._tasks
            rewards.offer_columns(tasks.columns, tasks[0], has_tokens, adds_template, tasks.data_sources)
        self._rewards = rewards
        has_group_function = is_graded and bool(config.reward.custom_group_function.path)
        self._has_lone_groups = has_group_function and samples and config.rollout.n == 1
        self._worker = RolloutWorker(config.rollout, topology, loop, self.episodes, rewards)
        columns = added_columns(data.output_fields, bool(source), config.rollout, is_graded)
        if tokeniser and opens_thought(tokeniser.render(Task(self._tasks[0].messages or [QUESTION]))):
            columns.append("starts_in_thought")  # a later `eval` has no chat template to ask
        self._results = Results(table, self._tasks.rows, columns, bool(source) and has_responses(table[0]), ranks)
        if output:
            self._results.schema_for(output)  # so that it is refused before any download
        say("\n".join(self._tasks.describe(partial(scored_by, config) if is_graded else None)))
        if source:
            with ranks.status.waiting():
                source.fetch_weights()
        code = reward_code(rewards, ranks)
        self.identity = ranks.on_first(lambda: output_identity(config, source, table.fingerprint(), is_graded, code))

    def run(self) -> dict[str, Any]:
        """Returns the figures of `eval`."""
        if self._has_lone_groups:
            warn("reward.custom_group_function gets groups of one, with nothing to compare: raise rollout.n")
        with self._worker.ending_episodes():
            if self.output:
                return self._results.run_into(self.output, self._sweep, self.identity, self._config.data.overwrite)
            return self._results.run(self._sweep)

    def run_each(self, models: dict[int, Path]) -> dict[int, dict[str, Any]]:
        """The figures of each of a run's exported models, which one engine takes in turn."""
        if not self._settings:
            raise UsageError("data.path has `responses` already, so every step's model would get the same figures")
        config = self._config
        worker = self._worker
        ranks = worker.topology.world
        self._score_as_validation(config.trainer.total_training_steps or max(models))
        worker.start_engine(self._engine_name, [(self._tasks.size, self._settings)], 0, from_disk=False)
        weight_sync = WeightSync(worker.engine, worker.loop, config.rollout, worker.topology)
        figures = {}
        with worker.ending_episodes():
            for step, folder in models.items():
                say(f"step {step}: {folder}")
                source = ModelSource(replace(config.model, path=str(folder), use_vision_tower=self._sees))
                weight_sync.sync(stored_weights(load_on_ranks(source, ranks), ranks.device), step)
                figures[step] = replace(self._results).run(self._sweep)
        return figures

    def _score_as_validation(self, total_steps: int) -> None:
        if self._has_lone_groups:
            if list(reward_weights(self._config.reward, self._config.rollout)) == ["group"]:
                raise UsageError("reward.custom_group_function is the only reward, and needs rollout.n above 1")
            warn("reward.custom_group_function is left out, as in validation: rollout.n=1 gives no group")
        if self._rewards:
            self._rewards.skips_groups_of_one = True
            self._rewards.max_steps = total_steps

    def _sweep(self, todo: np.ndarray) -> Iterator[Group]:
        if self._settings and not self._worker.engine:
            done = self._tasks.size - len(todo)
            self._worker.start_engine(self._engine_name, [(len(todo), self._settings)], done, from_disk=True)
        new_group = partial(self._tasks.group, n=self._config.rollout.n)
        return self._worker.sweep(lambda n: new_group(todo[n]), len(todo), self._settings, self._config.data.batch_size)
