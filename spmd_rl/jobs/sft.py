"""`spmd_rl sft`: supervised training on the assistant's turns, with `train`'s trainer, balancer and checkpoints."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from spmd_rl.balance.distribute import MiniBatch
from spmd_rl.columns import to_batch
from spmd_rl.config.schema import Config
from spmd_rl.console import say
from spmd_rl.data.branches import BranchTokeniser, ScoredReader
from spmd_rl.data.conversations import ConversationReader, ConversationTokeniser
from spmd_rl.data.rows import TaskReader
from spmd_rl.engine.updater import Updater
from spmd_rl.jobs.training import TrainingJob
from spmd_rl.parallel.dims import ParallelDims
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.rollout.agent.setup import EpisodeSetup
from spmd_rl.run.folder import RunFolder
from spmd_rl.run.review import speed_metrics
from spmd_rl.run.state import Draws
from spmd_rl.runtime.event_loop import BackgroundLoop
from spmd_rl.types import Task


def sft(config: Config, ranks: Ranks, loop: BackgroundLoop) -> RunFolder:
    return SftTrainer(config, ranks).run()


class SftTrainer(TrainingJob):
    command = "sft"
    unit = "rows"
    updater: Updater

    def __init__(self, config: Config, ranks: Ranks) -> None:
        super().__init__(config, ranks, replace(ParallelDims.of(config.rollout, config.actor, ranks.size), tp_size=1))
        chat = EpisodeSetup(config.rollout, self.sources.policy, config.data.apply_chat_template_kwargs, ranks).chat
        longest = min(self.sources.max_length, config.data.max_prompt_length + config.data.max_response_length)
        reader_kind, tokeniser_kind = self.formats()
        self.tokeniser = tokeniser_kind(chat, config.data, longest)
        reader = reader_kind(config.data, needs_prompt=True, needs_truth=False)
        self.open_tasks(reader, reader, self.tokeniser)
        self.position = Draws()

    def formats(self) -> tuple[type[TaskReader], type[ConversationTokeniser]]:
        if self.config.data.min_score is None:
            return ConversationReader, ConversationTokeniser
        return ScoredReader, BranchTokeniser

    def update(self, mini_batch: MiniBatch, step: int) -> dict[str, float]:
        return self.updater.sft_step(mini_batch, step)

    def step(self, step: int) -> dict[str, float]:
        began = time.perf_counter()
        draws = range(self.position.draws, self.position.draws + self.config.data.train_batch_size)
        metrics = self.update(self._mini_batch(draws, self.tasks.get), step)
        self.position.draws = draws.stop
        return metrics | speed_metrics(metrics["perf/computed_tokens"], began, self.ranks)

    def validate(self, step: int) -> tuple[dict[str, float], float]:
        total = tokens = 0.0
        for mini_batch in self.validation_batches():
            total += self.updater.log_likelihood(mini_batch)
            tokens += mini_batch.trained_tokens
        say(f"validation at step {step}: loss {-total / tokens:.4f}")
        return {"val/loss": -total / tokens}, total / tokens

    def validation_batches(self) -> Iterator[MiniBatch]:
        assert self.val_tasks
        rows = range(self.val_tasks.size)
        size = self.config.data.train_batch_size
        with self.ranks.status.phase("testing"):
            for start in rows[::size]:
                yield self._mini_batch(rows[start : start + size], self.val_tasks.__getitem__)

    def describe_work(self) -> list[str]:
        lines = [line for tasks in (self.tasks, self.val_tasks) if tasks for line in tasks.describe()]
        batch = self.config.data.train_batch_size
        return [*lines, f"{self.command}: {self.total_steps} steps, each of {batch} {self.unit}"]

    def _mini_batch(self, draws: range, get_task: Callable[[int], Task]) -> MiniBatch:
        self.ranks.stop_if_asked()
        groups = [self.tokeniser.group(draw, get_task(draw)) for draw in draws[self.ranks.rank :: self.ranks.size]]
        return self.balancer.distribute(to_batch(groups, list(draws), len(draws), skips_zero_advantages=False))[0]
