"""The update stage: frozen passes, advantages, then optimizer steps over mini-batches and epochs."""

import math
import time
from contextlib import nullcontext
from typing import Any

import torch

from spmd_rl.algorithms.choice import Algorithm
from spmd_rl.balance.distribute import MiniBatch
from spmd_rl.config.schema import Config
from spmd_rl.engine.actor import Actor
from spmd_rl.engine.credit import Credit
from spmd_rl.engine.critic import Critic
from spmd_rl.engine.figures import average
from spmd_rl.engine.flops import peak_flops, training_flops
from spmd_rl.engine.learner import Learner
from spmd_rl.engine.micro_batch import MicroBatch, to_device
from spmd_rl.engine.models import Models, Sources
from spmd_rl.engine.optimizer import learning_rate
from spmd_rl.engine.sharded_model import ShardedModel
from spmd_rl.models.lora import adapters_off
from spmd_rl.parallel.topology import Trainers
from spmd_rl.runtime.status import status

Steps = list[list[MicroBatch]]


class Updater:
    """Metrics are means over a rollout's optimizer steps, and the same on all ranks."""

    def __init__(
        self, config: Config, sources: Sources, algorithm: Algorithm, total_steps: int, trainers: Trainers
    ) -> None:
        self._config, self._total_steps, self._ranks = config, total_steps, trainers.dp_group
        self.models = Models(config, sources, trainers)
        self.policy, self.actor = self.models.policy, Actor(self.models.policy, config, algorithm.loss)
        self.critic = Critic(self.models.critic, config) if self.models.critic else None
        self.learners: list[Learner] = [self.actor, self.critic] if self.critic else [self.actor]
        self._credit = Credit(config.algorithm, algorithm, trainers.dp_group)

    def update(self, mini_batches: list[MiniBatch], step: int) -> dict[str, float]:
        steps = [self._prepare(mini_batch) for mini_batch in mini_batches]
        self._run_frozen_passes(steps)
        metrics = self._credit.assign(_flat(steps)) | self._update_critic(steps, step) | self._update_actor(steps, step)
        return metrics | average([{"perf/rank_imbalance": mini_batch.imbalance} for mini_batch in mini_batches])

    def sft_step(self, mini_batches: list[MiniBatch], step: int) -> dict[str, float]:
        [micro_batches], start = map(self._prepare, mini_batches), time.perf_counter()
        with status.phase("update_actor"), self.policy.on_device(is_training=True):
            return self.actor.sft_step(micro_batches, self._lr(self.actor, step)) | self._usage(micro_batches, start)

    def log_likelihood(self, mini_batch: MiniBatch) -> float:
        """Of the trained tokens of all ranks."""
        _freeze("old", self.policy, micro_batches := self._prepare(mini_batch))
        return sum(self._ranks.gather(sum(float(micro.frozen["old"].sum()) for micro in micro_batches)))

    def tensor_state(self) -> dict[str, Any]:
        return self.actor.tensor_state() | ({"critic": self.critic.tensor_state()} if self.critic else {})

    def counters(self) -> dict[str, Any]:
        adapts = self._config.algorithm.kl_ctrl.type == "adaptive"
        counters = {learner.name: learner.counters() for learner in self.learners}
        return counters | ({"kl_coef": self._credit.kl_coef} if adapts else {})

    def restore_counters(self, state: dict[str, Any]) -> None:
        """A run that goes on with another algorithm may lack some."""
        state = self.counters() | {name: state[name] for name in self.counters() if name in state}
        for learner in self.learners:
            learner.restore_counters(state[learner.name])
        self._credit.kl_coef = state.get("kl_coef", self._credit.kl_coef)

    def _prepare(self, step: MiniBatch) -> list[MicroBatch]:
        return [to_device(rows, step, self._config, self._ranks.device) for rows in step.micro_batches]

    def _lr(self, learner: Learner, step: int) -> float:
        return learning_rate(learner.settings.optim, step, self._total_steps)

    def _run_frozen_passes(self, steps: Steps) -> None:
        models = self.models
        # The first mini-batch's own forward gives its old log-probs, unless its rewards depend on them.
        if later := _flat(steps if self._config.algorithm.use_kl_in_reward else steps[1:]):
            with status.phase("old_log_prob"):
                _freeze("old", self.policy, later)
        if models.reference:
            with (
                status.phase("ref"),
                adapters_off(self.policy.model) if models.reference is self.policy else nullcontext(),
            ):
                _freeze("reference", models.reference, _flat(steps))
        for name, model in (("teacher", models.teacher), ("values", models.critic)):
            if model:
                with status.phase(name):
                    _freeze(name, model, _flat(steps))

    def _update_critic(self, steps: Steps, step: int) -> dict[str, float]:
        if not self.critic:
            return {}
        lr = self._lr(self.critic, step)
        with status.phase("update_critic"), self.critic.model.on_device(is_training=True):
            results = [self.critic.fit(each, lr) for each in steps * self._config.actor.ppo_epochs]
        return average(results) | {"critic/lr": lr}

    def _update_actor(self, steps: Steps, step: int) -> dict[str, float]:
        lr, start = self._lr(self.actor, step), time.perf_counter()
        with status.phase("update_actor"), self.policy.on_device(is_training=True):
            if step < self._config.trainer.critic_warmup:
                return self.actor.watch(steps[0])
            schedule = enumerate(steps * self._config.actor.ppo_epochs)
            results = [self.actor.reinforce(each, lr, weights_are_samplers=number == 0) for number, each in schedule]
            usage = self._usage(_flat(steps), start)
        skipped = sum(not math.isfinite(result["actor/grad_norm"]) for result in results)
        return average(results) | usage | {"actor/lr": lr, "actor/skipped_updates": skipped}

    def _usage(self, micro_batches: list[MicroBatch], start: float) -> dict[str, float]:
        if self._ranks.device.type == "cuda":
            torch.cuda.synchronize()
        seconds, rows = time.perf_counter() - start, [micro.row for micro in micro_batches if len(micro.weights)]
        tokens, flops = sum(len(row.token_ids) for row in rows), training_flops(self.policy.model, rows)
        tokens, flops = map(sum, zip(*self._ranks.gather((tokens, flops)), strict=True))
        usage: dict[str, float] = {"perf/computed_tokens": tokens, "perf/micro_batches": len(micro_batches)}
        if peak := peak_flops(self._ranks.device):
            possible = seconds * peak * self.policy.trainers.everyone.size
            usage["perf/mfu/actor"] = flops * self._config.actor.ppo_epochs / possible
        return usage


@torch.no_grad()
def _freeze(name: str, model: ShardedModel, micro_batches: list[MicroBatch]) -> None:
    with model.on_device():
        for micro in micro_batches:
            micro.frozen[name] = micro.counted(model.predict(micro.row)[0])
            status.progress()
        model.release_gathered()


def _flat(steps: Steps) -> list[MicroBatch]:
    return [micro for step in steps for micro in step]
