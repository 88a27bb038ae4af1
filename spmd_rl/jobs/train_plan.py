"""What `train` adds to a run's plan: how its prompts are sampled and scored."""

from dataclasses import replace

from spmd_rl.config.schema import Config
from spmd_rl.console import warn
from spmd_rl.data.prompts import PromptSet
from spmd_rl.data.table import Table
from spmd_rl.jobs.inputs import describe_prompts, groups_under_way, load_prompts, sampling_recipe, validation_recipe
from spmd_rl.jobs.run_plan import RunPlan
from spmd_rl.parallel.dims import ParallelDims
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.rollout.backends.choice import choose_engine, tp_size
from spmd_rl.rollout.worker import RolloutWorker


class TrainPlan(RunPlan):
    command = "train"

    def __init__(self, config: Config, ranks: Ranks, dry_run: bool = False) -> None:
        self.engine_name = choose_engine(config.rollout, ranks.device, dry_run)
        self.groups_under_way = groups_under_way(config)
        layout = replace(ParallelDims.of(config, ranks.size), tp_size=tp_size(config.rollout, self.engine_name))
        super().__init__(config, ranks, layout, dry_run)
        if config.rollout.n == 1 and self.algorithm.of_group:
            warn("with rollout.n=1 there is no group to compare with: each reward is its own advantage")
        if len(self.prompts) < config.data.train_batch_size:
            warn(f"data.train_batch_size is above the {len(self.prompts)} training rows, so a step repeats rows")
        if config.trainer.critic_warmup > self.total_steps:
            warn(f"trainer.critic_warmup outlasts the run's {self.total_steps} steps, so only the critic will train")

    def _prepare(self) -> None:
        self.recipe = sampling_recipe(self.config, self.source, log_probs=True)
        if self.config.algorithm.adv_estimator == "remax":
            self.recipe = replace(self.recipe, n=self.recipe.n + 1, greedy_index=self.recipe.n)
        self.val_recipe = validation_recipe(self.config, self.source, self.recipe)
        self.sampler = RolloutWorker(self.config, self.topology, self.source, is_graded=True)

    def _load(self, table: Table) -> PromptSet:
        return load_prompts(table, self.config, self.sampler.script, self.ranks, is_graded=True)

    def _describe_work(self) -> list[str]:
        config, batch = self.config, self.config.data.train_batch_size
        updates = batch // (config.actor.ppo_mini_batch_size or batch) * config.actor.ppo_epochs
        own_advantage, own_loss = config.algorithm.custom_advantage, config.actor.custom_loss
        estimator = own_advantage.name if own_advantage.path else config.algorithm.adv_estimator
        loss = own_loss.name if own_loss.path else config.actor.policy_loss.loss_mode
        assert self.sampler.script
        return [
            f"sampling: with the {self.engine_name} engine, {self.sampler.script.describe()}",
            *describe_prompts(self.prompts, config, is_graded=True),
            *(describe_prompts(self.val_prompts, config, is_graded=True) if self.val_prompts else ()),
            f"{estimator} with the {loss} loss: {self.total_steps} steps, "
            f"each of {batch} prompts x {config.rollout.n} samples and {updates} update(s)",
            f"tokens: {self.recipe.max_response_length} per response, {self.longest} with its prompt",
        ]
