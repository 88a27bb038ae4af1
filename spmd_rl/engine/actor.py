"""The policy's objectives, and the check of its log-probs against the engine's."""

from functools import partial

import torch

from spmd_rl.algorithms.advantages import distillation
from spmd_rl.algorithms.kl import kl_estimate
from spmd_rl.algorithms.losses import PolicyLoss, importance_weights
from spmd_rl.config.schema import ActorConfig, CorrectionConfig, RolloutConfig
from spmd_rl.engine.learner import Learner
from spmd_rl.engine.micro_batch import MicroBatch
from spmd_rl.engine.sharded_model import ShardedModel
from spmd_rl.errors import RunError
from spmd_rl.metrics import Metrics

_GAP = "rollout/logprob_gap"
_STALE_GAP = "rollout/stale_logprob_gap"
_JUDGED_GAP = "judged gap"  # over all tokens; it is checked, and not logged


class Actor(Learner):
    """Trains the policy. `version` is the step whose weights the engine last sampled with. Older tokens are stale."""

    name = "actor"
    config: ActorConfig

    def __init__(
        self,
        model: ShardedModel,
        config: ActorConfig,
        loss: PolicyLoss,
        correction: CorrectionConfig,
        rollout: RolloutConfig,
    ) -> None:
        super().__init__(model, config, config.max_skipped_updates)
        self._loss = loss
        self._correction = correction
        self._max_gap = rollout.max_logprob_gap
        self._max_staleness = rollout.max_staleness

    def policy_step(self, micro_batches: list[MicroBatch], lr: float, version: int, is_first: bool) -> dict[str, float]:
        """Takes one optimizer step. Only a rollout's first has the engine's weights, so only it checks the gap."""
        metrics = self.accumulate(micro_batches, partial(self._policy_objective, version))
        if is_first:
            self._check_gap(metrics)
        else:
            metrics = {name: value for name, value in metrics.items() if name not in (_GAP, _STALE_GAP, _JUDGED_GAP)}
        return metrics | {"actor/grad_norm": self.step(lr)}

    @torch.no_grad()
    def measure(self, micro_batches: list[MicroBatch], version: int) -> dict[str, float]:
        """The metrics and the check of `policy_step`, without an update."""
        own = Metrics()
        for micro in micro_batches:
            self._policy_objective(version, micro, own)
            self._ranks.status.progress()
        self.model.release_gathered()
        metrics = own.reduce(self._ranks.gather).to_dict()
        self._check_gap(metrics)
        return metrics

    def sft_step(self, micro_batches: list[MicroBatch], lr: float) -> dict[str, float]:
        """Takes one optimizer step on the likelihood of the trained tokens."""
        return self.accumulate(micro_batches, self._sft_objective) | {"train/grad_norm": self.step(lr), "train/lr": lr}

    def _sft_objective(self, micro: MicroBatch, metrics: Metrics) -> torch.Tensor:
        loss = -(micro.counted(self.model.predict(micro.packed)[0]) * micro.weights).sum()
        metrics.add_loss("train/loss", loss)
        return loss

    def _policy_objective(self, version: int, micro: MicroBatch, metrics: Metrics) -> torch.Tensor:
        config = self.config
        log_probs, entropy = map(micro.counted, self.model.predict(micro.packed))
        old = micro.arrays.setdefault("old", log_probs.detach())
        advantages = micro.arrays["advantages"]
        if "teacher" in micro.arrays:
            advantages = distillation(micro.arrays["teacher"], old)
            metrics.add_tokens("distillation/kl", -advantages)
        losses, clipped = self._loss(log_probs, old, advantages, micro.lengths, config)
        loss = (losses * self._compare_with_engine(version, micro, log_probs, metrics) * micro.policy_weights).sum()
        metrics.add_loss("actor/pg_loss", loss)
        metrics.add_tokens("actor/entropy", entropy)
        metrics.add_tokens("actor/pg_clipfrac", clipped)
        metrics.add_tokens("actor/ppo_kl", old - log_probs)
        if config.entropy_coeff:
            loss = loss - config.entropy_coeff * (entropy * micro.weights).sum()
        if config.use_kl_loss:
            kl = (kl_estimate(log_probs, micro.arrays["reference"], config.kl_loss_type) * micro.weights).sum()
            metrics.add_loss("actor/kl_loss", kl)
            loss = loss + config.kl_loss_coef * kl
        return loss

    def _compare_with_engine(
        self, version: int, micro: MicroBatch, log_probs: torch.Tensor, metrics: Metrics
    ) -> torch.Tensor:
        """Measures the log-prob gap, and returns each token's importance weight, which is 1 where none applies."""
        is_stale = micro.arrays["weight_version"] < version
        gaps = (log_probs - micro.arrays["log_probs"]).abs()
        metrics.add_tokens(_GAP, gaps, ~is_stale)
        metrics.add_tokens(_STALE_GAP, gaps, is_stale)
        metrics.add_tokens(_JUDGED_GAP, gaps / (1 + is_stale * self._max_staleness))
        level = self._correction.rollout_is
        log_ratios = micro.arrays["old"] - micro.arrays["log_probs"]
        weights = importance_weights(log_ratios, micro.lengths, level, self._correction.rollout_is_threshold)
        is_corrected = is_stale | bool(level)
        metrics.add_tokens("rollout/importance_weight", weights, is_corrected)
        return torch.where(is_corrected, weights, 1.0)

    def _check_gap(self, metrics: dict[str, float]) -> None:
        """Raises if the gap is too large. Stale tokens count too, with more room, since there may be no others."""
        if (gap := metrics.pop(_JUDGED_GAP, 0)) <= self._max_gap:
            return
        message = (
            f"the trainer's log-probs differ from the sampler's by {gap:.3g} on average (healthy: about 0.02 "
            "in bfloat16), so no step was taken. Usually the engine has the wrong weights, runs the model "
            "differently, or samples with other settings (see rollout.engine_kwargs). "
            f"rollout.max_logprob_gap ({self._max_gap}) sets this limit"
        )
        if _STALE_GAP in metrics:
            message += (
                f". Tokens of earlier weights differ by {metrics[_STALE_GAP]:.3g}, and count with "
                f"1/{1 + self._max_staleness} of that: if the policy just moves fast, lower actor.optim.lr"
            )
        raise RunError(message)
