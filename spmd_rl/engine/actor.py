"""The policy's objectives, and the check of its log-probs against the engine's."""

from functools import partial

import torch
from torch import Tensor

from spmd_rl.algorithms.covariance import lots, pick_tokens
from spmd_rl.algorithms.kl import kl_estimate
from spmd_rl.algorithms.losses import PICKING_LOSSES, PolicyLoss
from spmd_rl.config.schema import ActorConfig, CorrectionConfig, DistillationConfig, RolloutConfig
from spmd_rl.engine.corrector import Corrector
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
        distillation: DistillationConfig,
    ) -> None:
        super().__init__(model, config, config.max_skipped_updates)
        self._loss = loss
        self.corrector = Corrector(correction, config, self._ranks)
        self._distillation = distillation
        self._renormalises = rollout.renormalize
        self._max_gap = rollout.max_logprob_gap
        self._has_fp8 = config.fp8 or rollout.quantization
        self._max_staleness = rollout.max_staleness

    def policy_step(self, micro_batches: list[MicroBatch], lr: float, version: int, is_first: bool) -> dict[str, float]:
        """Takes one optimizer step. Only a rollout's first has the engine's weights, so only it checks the gap."""
        self._look_ahead(micro_batches)
        metrics = self.accumulate(micro_batches, partial(self._policy_objective, version))
        if is_first:
            self._check_gap(metrics)
        else:
            metrics = {name: value for name, value in metrics.items() if name not in (_GAP, _STALE_GAP, _JUDGED_GAP)}
        return metrics | {"actor/grad_norm": self.step(lr)}

    def measure(self, micro_batches: list[MicroBatch], version: int) -> dict[str, float]:
        """The metrics and the check of `policy_step`, without an update."""
        self._look_ahead(micro_batches)
        metrics = self.evaluate(micro_batches, partial(self._policy_objective, version))
        self._check_gap(metrics)
        return metrics

    @torch.no_grad()
    def frozen_pass(self, micro_batches: list[MicroBatch], squares: bool = False) -> list[tuple[Tensor, ...]]:
        """A forward without a gradient. The first over a micro-batch leaves its "old" log-probs."""
        outputs: list[tuple[Tensor, ...]] = []
        for micro in micro_batches:
            outputs.append(self._forward(micro, squares))
            self._ranks.status.progress()
        self.model.release_gathered()
        return outputs

    def sft_step(self, micro_batches: list[MicroBatch], lr: float) -> dict[str, float]:
        """Takes one optimizer step on the likelihood of the trained tokens."""
        return self.accumulate(micro_batches, self._sft_objective) | {"train/grad_norm": self.step(lr), "train/lr": lr}

    def _sft_objective(self, micro: MicroBatch, metrics: Metrics) -> Tensor:
        loss = -(micro.counted(self.model.predict(micro.packed)[0]) * micro.weights).sum()
        metrics.add_loss("train/loss", loss)
        return loss

    def _forward(self, micro: MicroBatch, squares: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the log-probs, the entropy, and the log-probs as the engine takes them, which may be renormalised."""
        kept = []
        if self._renormalises:
            counts = micro.arrays["kept_tokens"] if len(micro.weights) else torch.ones_like(micro.packed.targets)
            kept = [counts.where(counts > 0, torch.iinfo(torch.int32).max)]
        log_probs, entropy, *more = map(micro.counted, self.model.predict(micro.packed, *kept, squares=squares))
        new = more[0] if kept else log_probs
        if squares:
            micro.arrays["sum_pi_squared"] = more[-1]
        micro.arrays.setdefault("old", log_probs.detach())
        self.corrector.add_arrays(micro, new.detach())
        return log_probs, entropy, new

    def _look_ahead(self, micro_batches: list[MicroBatch]) -> None:
        """One more pass, where a token's loss depends on the present log-probs of all tokens of the update."""
        normalises = self.corrector.config.bypass_mode and self.corrector.config.rollout_is_batch_normalize
        picks = self.config.policy_loss.loss_mode in PICKING_LOSSES
        passes = self.frozen_pass(micro_batches) if normalises or picks else []
        if normalises:
            self.corrector.normalise(micro_batches)
        if not picks:
            return
        parts = []
        for micro, (log_probs, _, new) in zip(micro_batches, passes, strict=True):
            tokens = micro.arrays["accepted"], new, micro.arrays["proximal"], self._advantages(micro, log_probs)
            parts.append([*(each.cpu() for each in tokens), lots(micro.rows, self.optimizer.updates)])
        is_kept, new, old, advantages, drawn = map(torch.cat, zip(*parts, strict=True))
        among_kept = pick_tokens(
            new[is_kept], old[is_kept], advantages[is_kept], drawn[is_kept], self.config, self._ranks.gather
        )
        picked = is_kept.masked_scatter(is_kept, among_kept).to(self._ranks.device)
        for micro, part in zip(micro_batches, picked.split([len(each.weights) for each in micro_batches]), strict=True):
            micro.arrays["picked"] = part

    def _policy_objective(self, version: int, micro: MicroBatch, metrics: Metrics) -> Tensor:
        config = self.config
        arrays = micro.arrays
        log_probs, entropy, new = self._forward(micro)
        is_stale = arrays["weight_version"] < version
        self._measure_gap((new - arrays["log_probs"]).abs(), is_stale, metrics)
        policy_weights, weights = self.corrector.weights(micro, is_stale, metrics)
        picked = [arrays["picked"]] if "picked" in arrays else []
        losses, clipped = self.corrector.losses(self._loss, micro, new, self._advantages(micro, log_probs), *picked)
        loss = (losses * policy_weights).sum()
        metrics.add_loss("actor/pg_loss", loss)
        metrics.add_tokens("actor/entropy", entropy)
        metrics.add_tokens("actor/pg_clipfrac", clipped)
        metrics.add_tokens("actor/ppo_kl", arrays["proximal"] - new)
        if "teacher" in arrays:
            metrics.add_tokens("distillation/kl", arrays["old"] - arrays["teacher"])
            coef = self._distillation.distillation_loss_coef
            kl = self._teacher_kl(micro, log_probs)
            if not self._distillation.use_policy_gradient:
                loss = loss + coef * (kl * weights).sum() if coef else (kl * weights).sum()
            elif coef:
                losses, _ = self.corrector.losses(self._loss, micro, new, -kl.detach(), *picked)
                loss = loss + coef * (losses * policy_weights).sum()
        if config.entropy_coeff:
            loss = loss - config.entropy_coeff * (entropy * weights).sum()
        if config.use_kl_loss:
            kl = (kl_estimate(log_probs, arrays["reference"], config.kl_loss_type) * weights).sum()
            metrics.add_loss("actor/kl_loss", kl)
            loss = loss + config.kl_loss_coef * kl
        return loss

    def _advantages(self, micro: MicroBatch, log_probs: Tensor) -> Tensor:
        """A teacher without a weight replaces the rewards."""
        if "teacher" in micro.arrays and not self._distillation.distillation_loss_coef:
            return -self._teacher_kl(micro, log_probs).detach()
        return micro.arrays["advantages"]

    def _teacher_kl(self, micro: MicroBatch, log_probs: Tensor) -> Tensor:
        kind = self._distillation.loss_mode
        bound = self._distillation.loss_max_clamp
        kl = kl_estimate(log_probs if kind else micro.arrays["old"], micro.arrays["teacher"], kind or "k1")
        return kl.clamp(-bound, bound) if bound else kl

    def _measure_gap(self, gaps: Tensor, is_stale: Tensor, metrics: Metrics) -> None:
        metrics.add_tokens(_GAP, gaps, ~is_stale)
        metrics.add_tokens(_STALE_GAP, gaps, is_stale)
        metrics.add_tokens(_JUDGED_GAP, gaps / (1 + is_stale * self._max_staleness))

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
        if self._has_fp8:
            message += ". With FP8 a healthy gap is several times as large: raise the limit, or turn that off"
        if _STALE_GAP in metrics:
            message += (
                f". Tokens of earlier weights differ by {metrics[_STALE_GAP]:.3g}, and count with "
                f"1/{1 + self._max_staleness} of that: if the policy just moves fast, lower actor.optim.lr"
            )
        raise RunError(message)
