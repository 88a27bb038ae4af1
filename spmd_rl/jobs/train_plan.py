"""Everything about a training run that can be checked and decided before any weights load."""

from pathlib import Path

from spmd_rl.balance import ceildiv
from spmd_rl.config.schema import Config
from spmd_rl.console import warn
from spmd_rl.data.table import Table
from spmd_rl.errors import UsageError
from spmd_rl.jobs.inputs import describe_prompts, load_prompts, sampling_recipe, validation_recipe
from spmd_rl.jobs.sampler import Sampler
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.pretrained.source import ModelSource
from spmd_rl.rollout.engines import choose_engine
from spmd_rl.run.folder import RunFolder
from spmd_rl.run.identity import Identity, identity_of
from spmd_rl.run.resume import Start, find_start


class TrainPlan:
    def __init__(self, config: Config, ranks: Ranks, dry_run: bool = False) -> None:
        self.config, self.ranks, self.folder = config, ranks, RunFolder.of(config.trainer)
        self.engine_name = choose_engine(config.rollout, ranks.device, dry_run)
        data = config.data
        train_table = Table(data.train_files, "data.train_files", data)
        val_table = Table(data.val_files, "data.val_files", data) if data.val_files else None
        self.source = ModelSource(config.model)
        self.recipe = sampling_recipe(config, self.source, log_probs=True)
        self.val_recipe = validation_recipe(config, self.source, self.recipe)
        self._check_budget()
        self.groups_under_way = data.train_batch_size * (2 if config.rollout.max_staleness else 1)
        self.sampler = Sampler(config, ranks, is_graded=True)
        self.prompts = load_prompts(train_table, config, self.source, ranks, is_graded=True)
        self.val_prompts = load_prompts(val_table, config, self.source, ranks, is_graded=True) if val_table else None
        draws = config.trainer.total_epochs * len(self.prompts)
        self.total_steps = config.trainer.total_training_steps or ceildiv(draws, data.train_batch_size)
        if config.rollout.n == 1:
            warn("with rollout.n=1 GRPO has no group to compare with: each reward is its own advantage")
        self.source.fetch_weights()
        self.identity = ranks.on_first(self._identity)

    def find_start(self) -> Start:
        trainer = self.config.trainer
        return self.ranks.on_first(lambda: find_start(self.folder, trainer, self.identity, self.total_steps))

    def trace_file(self, step: int) -> Path | None:
        return self.folder.trace(step, self.ranks.rank) if step in self.config.trainer.profile_steps else None

    def describe(self, start: Start) -> str:
        config, size = self.config, self.ranks.size
        batch = config.data.train_batch_size
        updates = batch // (config.actor.ppo_mini_batch_size or batch) * config.actor.ppo_epochs
        beginning = f"goes on after step {start.step}" if start.checkpoint else "new"
        lines = [
            f"model: {self.source.name} ({self.source.config.model_type})",
            f"ranks: {size} on {self.ranks.device.type}, sampling with the {self.engine_name} engine",
            *describe_prompts(self.prompts, config, is_graded=True),
            *(describe_prompts(self.val_prompts, config, is_graded=True) if self.val_prompts else ()),
            f"{config.algorithm.adv_estimator}: {self.total_steps} steps, "
            f"each of {batch} prompts x {self.recipe.n} samples and {updates} update(s)",
            f"tokens: {self.recipe.max_response_length} per response, {self.recipe.max_total_length} with its prompt",
            f"run folder: {self.folder.path} ({'finished' if start.is_finished else beginning})",
        ]
        return "\n".join(lines)

    def _check_budget(self) -> None:
        asked, longest = self.config.actor.ppo_max_token_len_per_gpu, self.recipe.max_total_length
        if asked and asked < longest:
            raise UsageError(
                f"actor.ppo_max_token_len_per_gpu ({asked}) is below the longest allowed sequence ({longest}). "
                "Raise it, or lower data.max_prompt_length or data.max_response_length"
            )

    def _identity(self) -> Identity:
        optim = self.config.actor.optim
        follows_total = optim.lr_scheduler_type != "constant" or optim.lr_warmup_steps_ratio > 0
        contents = {
            "content of model.path": self.source.fingerprint(),
            "content of data.train_files": self.prompts.table.fingerprint(),
            "steps of the learning-rate schedule": self.total_steps if follows_total else None,
        }
        return identity_of(self.config, ("",), contents)
