"""The update stage: frozen passes, advantages per token, then optimizer steps over mini-batches and epochs."""

import math
import time
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from spmd_rl.algorithms.estimator import AdvantageEstimator
from spmd_rl.balance.distribute import MiniBatch
from spmd_rl.engine.actor import Actor
from spmd_rl.engine.critic import Critic
from spmd_rl.engine.flops import usage_metrics
from spmd_rl.engine.learner import Learner
from spmd_rl.engine.micro_batch import MicroBatch, to_device
from spmd_rl.engine.optimizer import learning_rate
from spmd_rl.engine.preference import PreferenceLoss
from spmd_rl.engine.sharded_model import ShardedModel
from spmd_rl.metrics import average
from spmd_rl.models.lora import adapters_off

Steps = list[list[MicroBatch]]  # the micro-batches of each optimizer step


@dataclass
class Updater:
    """Trains the actor and any critic. Metrics are means over a rollout's optimizer steps, the same on all ranks."""

    actor: Actor
    critic: Critic | None
    reference: ShardedModel | None  # with LoRA, the policy itself
    teacher: ShardedModel | None
    estimator: AdvantageEstimator | None  # `sft` has none
    total_steps: int
    critic_warmup: int
    max_response_length: int

    def __post_init__(self) -> None:
        self.policy = self.actor.model
        self.learners: list[Learner] = [self.actor, self.critic] if self.critic else [self.actor]
        # The reference is left out, since it has the policy's shape.
        self.models = [*(learner.model for learner in self.learners), *filter(None, [self.teacher])]
        self._ranks = self.policy.trainers.dp_group
        self._phase = self._ranks.status.phase

    def update(self, mini_batches: list[MiniBatch], step: int) -> dict[str, float]:
        steps = [self._prepare(mini_batch) for mini_batch in mini_batches]
        assert self.estimator
        self._run_frozen_passes(steps, self.estimator)
        metrics = self._add_token_advantages(self.estimator, _flat(steps)) if self.estimator.needs_tokens else {}
        metrics |= self._update_critic(steps, step) | self._update_actor(steps, step)
        return metrics | average({"perf/rank_imbalance": mini_batch.imbalance} for mini_batch in mini_batches)

    def sft_step(self, mini_batch: MiniBatch, step: int) -> dict[str, float]:
        micro_batches = self._prepare(mini_batch)
        start = time.perf_counter()
        with self._phase("update_actor"), self.policy.on_device(is_training=True):
            metrics = self.actor.sft_step(micro_batches, self._lr(self.actor, step))
            return metrics | usage_metrics(self.policy, micro_batches, 1, start)

    def dpo_step(self, mini_batch: MiniBatch, beta: float, step: int | None) -> dict[str, float]:
        """Without a step it only measures, and the metrics' names have no prefix."""
        micro_batches = self._prepare(mini_batch)
        self._add_reference(micro_batches)
        start = time.perf_counter()
        with self.policy.on_device(is_training=step is not None):
            loss = PreferenceLoss(self.policy, beta, mini_batch.trajectories // 2, micro_batches)
            if step is None:
                return self.actor.evaluate(micro_batches, loss)
            with self._phase("update_actor"):
                lr = self._lr(self.actor, step)
                metrics = self.actor.accumulate(micro_batches, loss) | {"grad_norm": self.actor.step(lr), "lr": lr}
            usage = usage_metrics(self.policy, micro_batches, 1, start)
        return {f"train/{name}": value for name, value in metrics.items()} | usage

    def log_likelihood(self, mini_batch: MiniBatch) -> float:
        """The summed log-probs of the trained tokens of all ranks."""
        micro_batches = self._prepare(mini_batch)
        _add_outputs("old", self.policy, micro_batches)
        return sum(self._ranks.gather(sum(float(micro.arrays["old"].sum()) for micro in micro_batches)))

    def tensor_state(self) -> dict[str, Any]:
        return self.actor.tensor_state() | ({"critic": self.critic.tensor_state()} if self.critic else {})

    def counters(self) -> dict[str, Any]:
        counters: dict[str, Any] = {learner.name: learner.counters() for learner in self.learners}
        if self.estimator and self.estimator.config.kl_ctrl.type == "adaptive":
            counters["kl_coef"] = self.estimator.kl_coef
        return counters

    def restore_counters(self, state: dict[str, Any]) -> None:
        """Restores those that `state` has. A run that goes on with another algorithm may lack some."""
        state = {name: state.get(name, value) for name, value in self.counters().items()}
        for learner in self.learners:
            learner.restore_counters(state[learner.name])
        if self.estimator and "kl_coef" in state:
            self.estimator.kl_coef = state["kl_coef"]

    def _prepare(self, step: MiniBatch) -> list[MicroBatch]:
        if self.policy.routing:
            self.policy.routing.reset()  # the probe for the token budget has counted too
        settings = self.actor.config, self.max_response_length, self._ranks.device
        return [to_device(rows, step, *settings) for rows in step.micro_batches]

    def _lr(self, learner: Learner, step: int) -> float:
        return learning_rate(learner.config.optim, step, self.total_steps)

    def _run_frozen_passes(self, steps: Steps, estimator: AdvantageEstimator) -> None:
        correction = estimator.config.rollout_correction
        normalises = correction.rollout_is_batch_normalize and not correction.bypass_mode
        # The first mini-batch's own forward gives its old log-probs, unless its rewards or weights depend on them.
        needs_all = estimator.config.use_kl_in_reward or estimator.has_token_baseline or normalises
        if later := _flat(steps if needs_all else [] if correction.bypass_mode else steps[1:]):
            with self._phase("old_log_prob"), self.policy.on_device():
                self.actor.frozen_pass(later, squares=estimator.has_token_baseline)
        if normalises:
            self.actor.corrector.normalise(later)
        self._add_reference(_flat(steps))
        for name, model in (("teacher", self.teacher), ("values", self.critic and self.critic.model)):
            if model:
                with self._phase(name):
                    _add_outputs(name, model, _flat(steps))

    def _add_reference(self, micro_batches: list[MicroBatch]) -> None:
        if self.reference:
            as_reference = adapters_off(self.policy.model) if self.reference is self.policy else nullcontext()
            with self._phase("ref"), as_reference:
                _add_outputs("reference", self.reference, micro_batches)

    def _add_token_advantages(self, estimator: AdvantageEstimator, micro_batches: list[MicroBatch]) -> dict[str, float]:
        rows = _joined([micro.rows for micro in micro_batches])
        tokens = _joined([micro.arrays for micro in micro_batches])
        added, metrics = estimator.per_token(rows, tokens, self._ranks.gather)
        for name, values in added.items():
            parts = values.to(self._ranks.device).split([len(micro.weights) for micro in micro_batches])
            for micro, part in zip(micro_batches, parts, strict=True):
                micro.arrays[name] = part
        return metrics

    def _update_critic(self, steps: Steps, step: int) -> dict[str, float]:
        if not self.critic:
            return {}
        lr = self._lr(self.critic, step)
        with self._phase("update_critic"), self.critic.model.on_device(is_training=True):
            results = [self.critic.fit(each, lr) for each in steps * self.actor.config.ppo_epochs]
        return average(results) | {"critic/lr": lr}

    def _update_actor(self, steps: Steps, step: int) -> dict[str, float]:
        lr = self._lr(self.actor, step)
        epochs = self.actor.config.ppo_epochs
        start = time.perf_counter()
        with self._phase("update_actor"), self.policy.on_device(is_training=True):
            if step < self.critic_warmup:
                return self.actor.measure(steps[0], version=step - 1)
            results = [self.actor.policy_step(each, lr, step - 1, n == 0) for n, each in enumerate(steps * epochs)]
            usage = usage_metrics(self.policy, _flat(steps), epochs, start)
        skipped = sum(not math.isfinite(result["actor/grad_norm"]) for result in results)
        return average(results) | usage | {"actor/lr": lr, "actor/skipped_updates": skipped}


@torch.no_grad()
def _add_outputs(name: str, model: ShardedModel, micro_batches: list[MicroBatch]) -> None:
    with model.on_device():
        for micro in micro_batches:
            micro.arrays[name] = micro.counted(model.predict(micro.packed._replace(routes=None))[0])
            model.trainers.everyone.status.progress()
        model.release_gathered()


def _joined(parts: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    """The tensors that all parts have, concatenated on the host."""
    names = [name for name in parts[0] if all(name in part for part in parts)]
    return {name: torch.cat([part[name] for part in parts]).cpu() for name in names}


def _flat(steps: Steps) -> list[MicroBatch]:
    return [micro for step in steps for micro in step]
