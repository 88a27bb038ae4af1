"""The policy update: losses over micro-batches, optimizer steps over mini-batches and epochs."""

import math
import time
from collections import Counter
from typing import Any

import torch

from spmd_rl.algorithms.losses import clipped_policy_loss, importance_weights, kl_estimate
from spmd_rl.balance.distribute import MiniBatch
from spmd_rl.config.schema import Config
from spmd_rl.console import warn
from spmd_rl.engine.flops import peak_flops, training_flops
from spmd_rl.engine.micro_batch import MicroBatch, to_device
from spmd_rl.engine.optimizer import Optimizer
from spmd_rl.engine.sharded_model import ShardedModel
from spmd_rl.errors import RunError
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.parallel.status import status
from spmd_rl.pretrained.source import ModelSource

# Sums, and the counts that they are divided by. The other sums are weighted as in the loss.
_MEANS = dict.fromkeys(("actor/entropy", "actor/pg_clipfrac", "actor/ppo_kl"), "tokens")
_MEANS |= {"rollout/logprob_gap": "fresh_tokens", "rollout/importance_weight": "stale_tokens"}


class Actor:
    def __init__(self, config: Config, source: ModelSource, ranks: Ranks) -> None:
        self._config, self._settings, self._ranks = config, config.actor, ranks
        compile_layers = config.actor.use_torch_compile and ranks.device.type == "cuda"
        is_offloaded = config.actor.fsdp_config.optimizer_offload
        # Alone, a rank gains time by keeping its cast weights; one that offloads needs the memory more.
        self.policy = ShardedModel(
            source, ranks, config.rollout.temperature, keep_gathered=ranks.size == 1 and not is_offloaded
        )
        self.policy.speed_up(compile_layers, config.model.enable_gradient_checkpointing)
        if self.policy.packing_obstacle:
            warn(f"this model trains one sequence at a time, which is slow: {self.policy.packing_obstacle}")
        self._reference = None
        if config.actor.use_kl_loss:
            self._reference = ShardedModel(source, ranks, config.rollout.temperature, trainable=False)
            self._reference.speed_up(compile_layers, recompute=False)
        self.optimizer = Optimizer(self.policy.parameters, config.actor.optim, ranks, is_offloaded)
        self._skipped_in_a_row = 0

    def update(self, mini_batches: list[MiniBatch], lr: float) -> dict[str, float]:
        """Trains on one rollout. Metrics are means over its optimizer steps, and the same on all ranks."""
        steps = [self._prepare(mini_batch) for mini_batch in mini_batches]
        micro_batches = [micro for step in steps for micro in step]
        self._add_frozen_log_probs(steps)
        schedule = steps * self._settings.ppo_epochs
        with status.phase("update_actor"):
            start = time.perf_counter()
            results = [self._step(step, lr, weights_are_samplers=n == 0) for n, step in enumerate(schedule)]
            if self._ranks.device.type == "cuda":
                torch.cuda.synchronize()
            seconds = time.perf_counter() - start
        names = dict.fromkeys(name for result in results for name in result)
        metrics = {name: _mean([result[name] for result in results if name in result]) for name in names}
        metrics["actor/skipped_updates"] = sum(not math.isfinite(r["actor/grad_norm"]) for r in results)
        metrics["perf/rank_imbalance"] = _mean([mini_batch.imbalance for mini_batch in mini_batches])
        return metrics | {"actor/lr": lr} | self._usage(micro_batches, seconds)

    def imitate(self, mini_batches: list[MiniBatch], lr: float) -> dict[str, float]:
        """One update on the likelihood of the trained tokens."""
        [micro_batches] = map(self._prepare, mini_batches)
        with status.phase("update_actor"):
            start, sums = time.perf_counter(), []
            for micro in micro_batches:
                self.policy.expect_more(micro is not micro_batches[-1])
                loss = -(micro.counted(self.policy.log_probs(micro.row)[0]) * micro.weights).sum()
                self._backward(loss)
                sums.append(loss.detach())
            self._check_norm(norm := self.optimizer.step(lr, self._settings.grad_clip))
        metrics = {"train/loss": sum(self._ranks.gather(float(sum(sums)))), "train/grad_norm": norm, "train/lr": lr}
        return metrics | self._usage(micro_batches, time.perf_counter() - start)

    @torch.no_grad()
    def log_likelihood(self, mini_batch: MiniBatch) -> float:
        """Of the trained tokens of all ranks."""
        total = sum(micro.counted(self.policy.log_probs(micro.row)[0]).sum() for micro in self._prepare(mini_batch))
        self.policy.release_gathered()
        return sum(self._ranks.gather(float(total)))

    def tensor_state(self) -> dict[str, Any]:
        """The live tensors by name, to save from or load into."""
        return {"model": self.policy.tensors, "optimizer": self.optimizer.moments}

    def counters(self) -> dict[str, int]:
        return {"updates": self.optimizer.updates, "skipped_in_a_row": self._skipped_in_a_row}

    def restore_counters(self, counters: dict[str, int]) -> None:
        self.optimizer.updates, self._skipped_in_a_row = counters["updates"], counters["skipped_in_a_row"]

    def _prepare(self, step: MiniBatch) -> list[MicroBatch]:
        mode, max_length = self._settings.loss_agg_mode, self._config.data.max_response_length
        return [to_device(rows, step, mode, max_length, self._ranks.device) for rows in step.micro_batches]

    @torch.no_grad()
    def _add_frozen_log_probs(self, steps: list[list[MicroBatch]]) -> None:
        """The first mini-batch needs no old log-probs: its own first forward gives them."""
        if len(steps) > 1:
            with status.phase("old_log_prob"):
                for micro in (micro for step in steps[1:] for micro in step):
                    micro.old_log_probs = micro.counted(self.policy.log_probs(micro.row)[0])
                    status.progress()
                self.policy.release_gathered()
        if self._reference:
            with status.phase("ref"):
                for micro in (micro for step in steps for micro in step):
                    micro.reference_log_probs = micro.counted(self._reference.log_probs(micro.row)[0])
                    status.progress()
                self._reference.release_gathered()

    def _step(self, micro_batches: list[MicroBatch], lr: float, weights_are_samplers: bool) -> dict[str, float]:
        sums = []
        for micro in micro_batches:
            self.policy.expect_more(micro is not micro_batches[-1])
            sums.append(self._forward_backward(micro))
        metrics = self._reduce(sums)
        if weights_are_samplers:
            self._check_gap(metrics.get("rollout/logprob_gap", 0))
        else:
            metrics.pop("rollout/logprob_gap", None)
        norm = self.optimizer.step(lr, self._settings.grad_clip)
        self._check_norm(norm)
        return metrics | {"actor/grad_norm": norm}

    def _forward_backward(self, micro: MicroBatch) -> dict[str, torch.Tensor]:
        settings = self._settings
        log_probs, entropy = map(micro.counted, self.policy.log_probs(micro.row))
        if micro.old_log_probs is None:
            micro.old_log_probs = log_probs.detach()
        clips = settings.clip_ratio_low, settings.clip_ratio_high, settings.clip_ratio_c
        losses, clipped = clipped_policy_loss(log_probs, micro.old_log_probs, micro.advantages, *clips)
        threshold = self._config.algorithm.rollout_correction.rollout_is_threshold
        correction = importance_weights(micro.old_log_probs, micro.sampler_log_probs, threshold)
        losses = losses * torch.where(micro.is_stale, correction, 1.0)
        terms = {"actor/pg_loss": losses * micro.weights}
        if settings.entropy_coeff:
            losses = losses - settings.entropy_coeff * entropy
        if micro.reference_log_probs is not None:
            kl = kl_estimate(log_probs, micro.reference_log_probs, settings.kl_loss_type)
            losses = losses + settings.kl_loss_coef * kl
            terms["actor/kl_loss"] = kl * micro.weights
        self._backward((losses * micro.weights).sum())
        terms["actor/entropy"], terms["actor/pg_clipfrac"] = entropy, clipped
        terms["actor/ppo_kl"] = micro.old_log_probs - log_probs
        terms["rollout/logprob_gap"] = (log_probs - micro.sampler_log_probs).abs() * ~micro.is_stale
        terms["rollout/importance_weight"] = correction * micro.is_stale
        terms |= {"tokens": torch.ones_like(log_probs), "fresh_tokens": ~micro.is_stale, "stale_tokens": micro.is_stale}
        return {name: values.detach().double().sum() for name, values in terms.items()}

    def _backward(self, loss: torch.Tensor) -> None:
        # FSDP averages gradients over ranks, and the weights already divide by the whole step's count.
        (loss * self._ranks.size).backward()
        status.progress()

    def _reduce(self, sums: list[dict[str, torch.Tensor]]) -> dict[str, float]:
        totals: Counter[str] = Counter()
        for part in self._ranks.gather({name: float(sum(each[name] for each in sums)) for name in sums[0]}):
            totals.update(part)
        counts = {count: totals.pop(count) for count in set(_MEANS.values())}
        divisors = {name: counts[_MEANS[name]] if name in _MEANS else 1 for name in totals}
        return {name: totals[name] / divisor for name, divisor in divisors.items() if divisor}

    def _check_gap(self, gap: float) -> None:
        if gap > self._config.rollout.max_logprob_gap:
            raise RunError(
                f"the trainer's log-probs differ from the sampler's by {gap:.3g} on average (healthy: about 0.02 "
                "in bfloat16), so no step was taken. Usually the engine has the wrong weights, runs the model "
                "differently, or samples with other settings (see rollout.engine_kwargs). "
                f"rollout.max_logprob_gap ({self._config.rollout.max_logprob_gap}) sets this limit"
            )

    def _check_norm(self, norm: float) -> None:
        self._skipped_in_a_row = 0 if math.isfinite(norm) else self._skipped_in_a_row + 1
        if self._skipped_in_a_row >= self._settings.max_skipped_updates:
            raise RunError(
                f"{self._skipped_in_a_row} gradients in a row were not finite (actor.max_skipped_updates). "
                "Look for extreme rewards, or lower actor.optim.lr"
            )
        if self._skipped_in_a_row:
            warn("the gradient is not finite, so all ranks skip this update")

    def _usage(self, micro_batches: list[MicroBatch], seconds: float) -> dict[str, float]:
        rows = [micro.row for micro in micro_batches if len(micro.weights)]
        tokens, flops = sum(len(row.token_ids) for row in rows), training_flops(self.policy.model, rows)
        tokens, flops = map(sum, zip(*self._ranks.gather((tokens, flops)), strict=True))
        usage: dict[str, float] = {"perf/computed_tokens": tokens, "perf/micro_batches": len(micro_batches)}
        if peak := peak_flops(self._ranks.device):
            usage["perf/mfu/actor"] = flops * self._settings.ppo_epochs / (seconds * peak * self._ranks.size)
        return usage


def _mean(values: list[float]) -> float:
    return sum(values) / len(values)
