"""`spmd_rl sft`: supervised training on the assistant's turns, with `train`'s trainer, balancer and checkpoints."""

import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from spmd_rl.balance.distribute import MiniBatch
from spmd_rl.config.schema import Config
from spmd_rl.console import say
from spmd_rl.data.conversations import ConversationReader, ConversationTokeniser
from spmd_rl.data.tasks import PromptSet
from spmd_rl.data.table import Table
from spmd_rl.engine.updater import Updater
from spmd_rl.errors import UsageError
from spmd_rl.jobs.experience import to_batch
from spmd_rl.jobs.inputs import describe_prompts
from spmd_rl.run.loop import Loop, run_loop
from spmd_rl.jobs.run_plan import RunPlan
from spmd_rl.rollout.agent.setup import Script
from spmd_rl.parallel.dims import ParallelDims
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.rollout.collector import Rollout
from spmd_rl.run.checkpoint import Checkpoint
from spmd_rl.run.recorder import Recorder
from spmd_rl.run.resume import Start
from spmd_rl.runtime.status import status
from spmd_rl.types import Group, Prompt, Sample, Score


def sft(config: Config, ranks: Ranks) -> None:
    plan = SftPlan(config, ranks, replace(ParallelDims.of(config, ranks.size), tp_size=1))
    run_loop(plan, lambda start: SftTrainer(plan, start))


class SftPlan(RunPlan):
    command = "sft"

    def group(self, draw: int, conversation: Prompt) -> Group:
        """As if the assistant's turns had been sampled."""
        ids, mask = (values[: self.longest] for values in self._tokeniser.tokens_and_mask(conversation))
        start = mask.index(1)
        conversation.token_ids, count = ids[:start], len(ids) - start
        return Group(
            draw, conversation, [Sample(ids[start:], mask[start:], [0.0] * count, [0] * count, score=Score(1))]
        )

    def _prepare(self) -> None:
        if not self.source.tokenizer.chat_template:
            raise UsageError("sft needs a chat template: set model.custom_chat_template")
        chat = Script(self.config, self.source, self.ranks).chat
        self._tokeniser = ConversationTokeniser(chat, self.config.data, self.longest)

    def _load(self, table: Table) -> PromptSet:
        reader = ConversationReader(self.config.data, needs_prompt=True, needs_truth=False)
        return PromptSet(table, reader, self._tokeniser, self.ranks)

    def _describe_work(self) -> list[str]:
        sets = filter(None, (self.prompts, self.val_prompts))
        lines = [line for prompts in sets for line in describe_prompts(prompts, self.config, is_graded=False)]
        return [*lines, f"sft: {self.total_steps} steps, each of {self.config.data.train_batch_size} conversations"]


class SftTrainer(Loop):
    plan: SftPlan
    updater: Updater

    def __init__(self, plan: SftPlan, start: Start) -> None:
        super().__init__(plan)
        self.draws = 0
        self.recorder = Recorder(plan, self.updater, self, self._validate, start)

    def step(self, step: int) -> dict[str, float]:
        began, draws = time.perf_counter(), range(self.draws, self.draws + self.config.data.train_batch_size)
        self.ranks.stop_if_asked()
        mini_batches = self._mini_batches(draws, map(self.plan.prompt_of, self._own(draws)))
        metrics = self.updater.sft_step(mini_batches, step)
        metrics |= self.performance(int(metrics["perf/computed_tokens"]), time.perf_counter() - began)
        self.draws = draws.stop
        self.recorder.end_step(metrics)
        return metrics

    def headline(self, metrics: dict[str, float]) -> str:
        return f"loss {metrics['train/loss']:.4f}"

    def carried(self) -> list[dict[str, Any]]:
        """Nothing is sampled, so a checkpoint needs only the data position."""
        return []

    def restore(self, checkpoint: Checkpoint) -> None:
        self.draws = checkpoint.state["draws"]

    def _own(self, draws: range) -> range:
        return draws[self.ranks.rank :: self.ranks.size]

    def _mini_batches(self, draws: range, own: Iterable[Prompt]) -> list[MiniBatch]:
        groups = [self.plan.group(draw, prompt) for draw, prompt in zip(self._own(draws), own, strict=True)]
        batch = to_batch(Rollout(groups, list(draws), 0, {}), self.config, self.plan.longest)
        batch.batch["advantage"], batch.batch["needs_pass"] = batch.batch["reward"], batch.batch["trained_tokens"] > 0
        return self.balancer.distribute(batch)

    def _validate(self, step: int) -> tuple[dict[str, float], float]:
        held_out, size = self.plan.val_prompts, self.config.data.train_batch_size
        assert held_out
        total = tokens = 0.0
        with status.phase("testing"):
            for rows in (range(start, min(start + size, len(held_out))) for start in range(0, len(held_out), size)):
                self.ranks.stop_if_asked()
                for mini_batch in self._mini_batches(rows, (held_out[row] for row in self._own(rows))):
                    total, tokens = total + self.updater.log_likelihood(mini_batch), tokens + mini_batch.trained_tokens
        say(f"validation at step {step}: loss {-total / tokens:.4f}")
        return {"val/loss": -total / tokens}, total / tokens
