"""The policy's objectives, and the check of its log-probs against the sampler's."""

import torch

from spmd_rl.algorithms.kl import kl_estimate
from spmd_rl.algorithms.losses import PolicyLoss, importance_weights
from spmd_rl.config.schema import Config
from spmd_rl.engine.figures import Figures, mean, reduce_figures, total
from spmd_rl.engine.learner import Learner
from spmd_rl.engine.micro_batch import MicroBatch
from spmd_rl.engine.sharded_model import ShardedModel
from spmd_rl.errors import RunError
from spmd_rl.runtime.status import status

_GAP, _STALE_GAP = "rollout/logprob_gap", "rollout/stale_logprob_gap"
_JUDGED_GAP = "judged gap"  # of all tokens, for the check alone


class Actor(Learner):
    def __init__(self, model: ShardedModel, config: Config, loss: PolicyLoss) -> None:
        super().__init__("actor", model, config)
        self._config, self._loss = config, loss

    def reinforce(self, micro_batches: list[MicroBatch], lr: float, weights_are_samplers: bool) -> dict[str, float]:
        metrics = self.accumulate(micro_batches, self._policy_objective)
        gap = metrics.pop(_JUDGED_GAP, 0)
        if weights_are_samplers:
            self._check_gap(gap, metrics)
        else:
            metrics = {name: value for name, value in metrics.items() if name not in (_GAP, _STALE_GAP)}
        return metrics | {"actor/grad_norm": self.step(lr)}

    @torch.no_grad()
    def watch(self, micro_batches: list[MicroBatch]) -> dict[str, float]:
        """The metrics and the check, without an update."""
        figures = []
        for micro in micro_batches:
            figures.append(self._policy_objective(micro)[1])
            status.progress()
        self.model.release_gathered()
        metrics = reduce_figures(figures, self._ranks)
        self._check_gap(metrics.pop(_JUDGED_GAP, 0), metrics)
        return metrics

    def sft_step(self, micro_batches: list[MicroBatch], lr: float) -> dict[str, float]:
        """One update on the likelihood of the trained tokens."""

        def objective(micro: MicroBatch) -> tuple[torch.Tensor, Figures]:
            loss = -(micro.counted(self.model.predict(micro.row)[0]) * micro.weights).sum()
            return loss, {"train/loss": total(loss)}

        return self.accumulate(micro_batches, objective) | {"train/grad_norm": self.step(lr), "train/lr": lr}

    def _policy_objective(self, micro: MicroBatch) -> tuple[torch.Tensor, Figures]:
        settings = self._config.actor
        log_probs, entropy = map(micro.counted, self.model.predict(micro.row))
        old = micro.frozen.setdefault("old", log_probs.detach())
        advantages = micro.frozen["teacher"] - old if "teacher" in micro.frozen else micro.advantages
        losses, clipped = self._loss(log_probs, old, advantages, micro.lengths, settings)
        correction, is_corrected = self._correction(micro)
        loss = (losses * torch.where(is_corrected, correction, 1.0) * micro.policy_weights).sum()
        gaps = (log_probs - micro.sampler_log_probs).abs()
        figures = {
            "actor/pg_loss": total(loss),
            "actor/entropy": mean(entropy),
            "actor/pg_clipfrac": mean(clipped),
            "actor/ppo_kl": mean(old - log_probs),
            _GAP: mean(gaps, ~micro.is_stale),
            _STALE_GAP: mean(gaps, micro.is_stale),
            _JUDGED_GAP: mean(gaps / (1 + micro.is_stale * self._config.rollout.max_staleness)),
            "rollout/importance_weight": mean(correction, is_corrected),
        }
        if "teacher" in micro.frozen:
            figures["distillation/kl"] = mean(-advantages)
        if settings.entropy_coeff:
            loss = loss - settings.entropy_coeff * (entropy * micro.weights).sum()
        if settings.use_kl_loss:
            kl = (kl_estimate(log_probs, micro.frozen["reference"], settings.kl_loss_type) * micro.weights).sum()
            loss, figures["actor/kl_loss"] = loss + settings.kl_loss_coef * kl, total(kl)
        return loss, figures

    def _correction(self, micro: MicroBatch) -> tuple[torch.Tensor, torch.Tensor]:
        """Importance weights, and where they apply."""
        settings, log_ratios = self._config.algorithm.rollout_correction, micro.frozen["old"] - micro.sampler_log_probs
        weights = importance_weights(log_ratios, micro.lengths, settings.rollout_is, settings.rollout_is_threshold)
        return weights, micro.is_stale | bool(settings.rollout_is)

    def _check_gap(self, gap: float, metrics: dict[str, float]) -> None:
        """Stale tokens count too, with more room: where sampling runs ahead there may be no others."""
        if gap <= (rollout := self._config.rollout).max_logprob_gap:
            return
        drift = (
            f". Tokens of earlier weights differ by {metrics.get(_STALE_GAP, 0):.3g}, and count with "
            f"1/{1 + rollout.max_staleness} of that: if the policy just moves fast, lower actor.optim.lr"
        )
        raise RunError(
            f"the trainer's log-probs differ from the sampler's by {gap:.3g} on average (healthy: about 0.02 "
            "in bfloat16), so no step was taken. Usually the engine has the wrong weights, runs the model "
            "differently, or samples with other settings (see rollout.engine_kwargs). "
            f"rollout.max_logprob_gap ({rollout.max_logprob_gap}) sets this limit{drift * (_STALE_GAP in metrics)}"
        )
