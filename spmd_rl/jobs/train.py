"""`spmd_rl train`."""

import time
from collections import Counter
from dataclasses import replace
from functools import partial

from spmd_rl.algorithms.choice import describe_algorithm, group_filter, policy_loss, skips_zero_advantages
from spmd_rl.algorithms.estimator import AdvantageEstimator
from spmd_rl.columns import to_batch
from spmd_rl.config.derived import batches_under_way, reward_weights, source_weights
from spmd_rl.config.schema import Config
from spmd_rl.console import warn
from spmd_rl.data.rows import Tokeniser
from spmd_rl.data.tasks import TableSource
from spmd_rl.errors import UsageError
from spmd_rl.jobs.parts import reward_code, scored_by, start_rewards, task_reader
from spmd_rl.jobs.training import TrainingJob
from spmd_rl.parallel.dims import ParallelDims
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.reward.rewards import Rewards
from spmd_rl.rollout.agent.setup import EpisodeSetup
from spmd_rl.rollout.backends.choice import (
    check_model,
    check_quantization,
    check_replay,
    check_speculation,
    choose_engine,
    tp_size,
)
from spmd_rl.rollout.collector import Collector
from spmd_rl.rollout.episode import EpisodeFunction
from spmd_rl.rollout.settings import sampling_settings, validation_settings
from spmd_rl.rollout.weight_sync import WeightSync
from spmd_rl.rollout.worker import RolloutWorker
from spmd_rl.run.folder import RunFolder, resolved
from spmd_rl.run.kept import keep_step
from spmd_rl.run.review import Reviewer, speed_metrics
from spmd_rl.run.task_metrics import task_metrics
from spmd_rl.run.validation import validate
from spmd_rl.runtime.event_loop import BackgroundLoop


def train(config: Config, ranks: Ranks, loop: BackgroundLoop, episode: EpisodeFunction | None = None) -> RunFolder:
    """`episode` replaces the single turn, for benchmarks and tests."""
    trainer = Trainer(config, ranks, loop)
    trainer.episodes.function = episode or trainer.episodes.function
    with trainer.worker.ending_episodes():
        return trainer.run()


class Trainer(TrainingJob):
    command = "train"
    estimator: AdvantageEstimator

    def __init__(self, config: Config, ranks: Ranks, loop: BackgroundLoop, dry_run: bool = False) -> None:
        rollout = config.rollout
        self.engine_name = choose_engine(rollout, ranks.device, dry_run)
        dims = replace(ParallelDims.of(rollout, config.actor, ranks.size), tp_size=tp_size(rollout, self.engine_name))
        super().__init__(config, ranks, dims, dry_run)
        self.policy = self.sources.policy
        check_model(self.engine_name, self.policy, is_trained=True)
        check_quantization(self.engine_name, rollout, self.policy, is_trained=True)
        check_speculation(self.engine_name, rollout)
        check_replay(self.engine_name, rollout, self.policy)
        self.mini_batch_size = config.actor.ppo_mini_batch_size or config.data.train_batch_size
        self.settings = sampling_settings(rollout, config.data, self.policy, config.trainer.seed, log_probs=True)
        self.settings = replace(self.settings, max_total_length=self.sources.max_length)  # within the token budget
        if config.algorithm.adv_estimator == "remax":
            self.settings = self.settings.with_greedy_baseline()
        self.val_settings = validation_settings(rollout, config.data, self.policy, config.trainer.seed)
        names = list(reward_weights(config.reward, rollout))
        self.estimator = AdvantageEstimator(config.algorithm, config.reward.overlong_buffer, self.settings.room, names)
        self.keeps = group_filter(config.algorithm, names)
        policy_loss(config.actor)  # checks the user's own
        self.episodes = EpisodeSetup(rollout, self.policy, config.data.apply_chat_template_kwargs, ranks)
        self.tokeniser = Tokeniser.for_prompts(self.episodes.chat, config.data, rollout.max_model_len)
        read = partial(task_reader, config, self.episodes, is_graded=True)
        self.open_tasks(read(is_training=True), read(), self.tokeniser)
        self._check_reward_sources()
        rewards = start_rewards(config, self.topology, loop)
        self.reward_code = reward_code(rewards, ranks)
        if rewards and rewards.takes_columns:
            rewards.max_steps = self.total_steps
            adds_template = config.data.apply_chat_template is None and self.tokeniser.uses_template
            columns = self.tasks.columns + (self.val_tasks.columns if self.val_tasks else [])
            rewards.offer_columns(columns, self.tasks.get(0), True, adds_template)
        if self.val_tasks and config.reward.custom_group_function.path and self.val_settings.n == 1 < self.settings.n:
            self._validate_without_group_function(rewards)
        self.worker = RolloutWorker(rollout, self.topology, loop, self.episodes, rewards)
        weights = partial(source_weights, config.reward, rollout)
        self.reviewer = Reviewer(config.algorithm, weights, config.data.train_batch_size, rollout.n, ranks)
        self._warn()

    def step(self, step: int) -> dict[str, float]:
        began = time.perf_counter()
        rollout = self.collector.collect(version=step - 1)
        metrics = self.reviewer.review(rollout)
        self.collector.report(rollout)
        metrics |= task_metrics(rollout, self.tasks, self.ranks)
        self.weight_sync.sleep()
        groups = self.estimator.per_trajectory(rollout.groups)
        skips = skips_zero_advantages(self.config)
        mini_batches = self.balancer.distribute(to_batch(groups, rollout.draws, self.mini_batch_size, skips))
        with self.collector.sampling_ahead(version=step - 1):
            metrics |= self.updater.update(mini_batches, step) if self.updater else {}
        self.sync_weights(step)
        metrics |= speed_metrics(metrics["perf/total_num_tokens"], began, self.ranks)
        keep_step(self.config.trainer, rollout, self.total_steps, self.policy.decode, self.ranks)
        return metrics

    def start(self, step: int) -> None:
        config = self.config
        batch = config.data.train_batch_size
        loads = [(batches_under_way(config.rollout) * batch, self.settings)]
        loads += [(self.val_tasks.size, self.val_settings)] if self.val_tasks else []
        self.worker.start_engine(self.engine_name, loads, step, from_disk=False, meanwhile=self.load_trainer)
        self.ranks.barrier()
        self.weight_sync = WeightSync(self.worker.engine, self.worker.loop, config.rollout, self.topology)
        self.weight_sync.sleep()  # or the first sync would need room beside the KV cache
        tokenise = self.tokeniser.token_ids
        filters = config.algorithm.filter_groups
        self.position = self.collector = Collector(
            self.worker, self.settings, self.tasks, tokenise, batch, self.total_steps, filters, self.keeps
        )

    def sync_weights(self, version: int) -> None:
        self.weight_sync.sync(self.updater.policy.named_weights() if self.updater else None, version)

    def validate(self, step: int) -> tuple[dict[str, float], float | None]:
        assert self.val_tasks
        self.collector.release_tools(version=step)
        n = self.val_settings.n
        group = partial(self.val_tasks.group, n=n)
        sweep = partial(self.worker.sweep, group, self.val_tasks.size, self.val_settings, self.config.data.batch_size)
        return validate(
            sweep,
            n,
            resolved(self.config.trainer.validation_data_dir),
            self.policy.decode,
            self.ranks,
            step,
            self.val_tasks.table.file_label,
        )

    def describe_work(self) -> list[str]:
        config = self.config
        batch = config.data.train_batch_size
        updates = batch // self.mini_batch_size * config.actor.ppo_epochs
        return [
            f"sampling: with the {self.engine_name} engine, {self.episodes.describe()}",
            *self.tasks.describe(partial(scored_by, config)),
            *(self.val_tasks.describe(partial(scored_by, config)) if self.val_tasks else ()),
            f"{describe_algorithm(config.algorithm, config.actor)}: {self.total_steps} steps, "
            f"each of {batch} prompts x {config.rollout.n} samples and {updates} update(s)",
            f"tokens: {self.settings.max_response_length} per response, {self.sources.max_length} with its prompt",
        ]

    def _check_reward_sources(self) -> None:
        """Refuses a source that no row has. Those of a user's TaskSource are not known in advance."""
        known = self.tasks.data_sources + (self.val_tasks.data_sources if self.val_tasks else Counter())
        if isinstance(self.tasks, TableSource) and (unknown := self.config.reward.sources.keys() - known.keys()):
            raise UsageError(f"reward.sources: no row has the data_source {min(unknown)}; they have {', '.join(known)}")

    def _validate_without_group_function(self, rewards: Rewards | None) -> None:
        notice = "reward.custom_group_function is left out of validation, where rollout.val_kwargs.n=1 gives no group"
        self.val_note = " without the group function"
        if list(reward_weights(self.config.reward, self.config.rollout)) == ["group"]:
            notice += ". There is no other reward, so validation is off. Raise that key, or set reward.weights.grader"
            self.val_tasks = None
        elif rewards:
            rewards.skips_groups_of_one = True
        warn(notice)

    def _warn(self) -> None:
        if self.config.rollout.n == 1 and self.estimator.of_group:
            warn("with rollout.n=1 there is no group to compare with: each reward is its own advantage")
        if self.tasks.size and self.tasks.size < self.config.data.train_batch_size:
            warn(f"data.train_batch_size is above the {self.tasks.size} training rows, so a step repeats rows")
        draws = self.total_steps * self.config.data.train_batch_size
        if self.config.data.curriculum.enable and draws < 2 * (self.tasks.size or 0):
            warn("data.curriculum learns a task's pass rate by drawing it, so it does little in under two epochs")
        if self.config.trainer.critic_warmup > self.total_steps:
            warn(f"trainer.critic_warmup outlasts the run's {self.total_steps} steps, so only the critic will train")
