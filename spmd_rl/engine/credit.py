"""Advantages that need a model's view of each token, or the whole batch: KL in the reward, GAE and whitening."""

import numpy as np
import torch

from spmd_rl.algorithms.advantages import by_group, gae, moments, whiten
from spmd_rl.algorithms.choice import Algorithm
from spmd_rl.algorithms.kl import adapted_kl_coef, kl_estimate
from spmd_rl.algorithms.sequences import discounted_sums, on_last_tokens, sequence_sums
from spmd_rl.config.schema import AlgorithmConfig
from spmd_rl.engine.micro_batch import MicroBatch
from spmd_rl.parallel.ranks import Ranks


class Credit:
    """Tokens stay where the balancer put them. Ranks share only a few numbers per sequence."""

    def __init__(self, settings: AlgorithmConfig, algorithm: Algorithm, ranks: Ranks) -> None:
        self._settings, self._algorithm, self._ranks = settings, algorithm, ranks
        self.kl_coef = settings.kl_ctrl.kl_coef

    def assign(self, micro_batches: list[MicroBatch]) -> dict[str, float]:
        """Sets the advantages of a whole rollout."""
        if not self._algorithm.looks_at_tokens:
            return {}
        rewards = [on_last_tokens(m.samples["reward"].to(m.lengths.device), m.lengths) for m in micro_batches]
        metrics = self._subtract_kl(micro_batches, rewards) if self._settings.use_kl_in_reward else {}
        if not self._algorithm.of_group:
            for micro, own in zip(micro_batches, rewards, strict=True):
                self._along_tokens(micro, own)
        elif self._settings.use_kl_in_reward:
            self._within_groups(micro_batches, rewards)
        if self._algorithm.whitens:
            own = torch.stack([moments(micro.advantages) for micro in micro_batches]).sum(0).cpu()
            overall = torch.stack(self._ranks.gather(own)).sum(0)
            for micro in micro_batches:
                micro.advantages = whiten(micro.advantages, overall)
        return metrics

    def _subtract_kl(self, micro_batches: list[MicroBatch], rewards: list[torch.Tensor]) -> dict[str, float]:
        coef, control, means = self.kl_coef, self._settings.kl_ctrl, []
        for micro, own in zip(micro_batches, rewards, strict=True):
            kl = kl_estimate(micro.frozen["old"], micro.frozen["reference"], self._settings.kl_penalty)
            own -= coef * kl
            means += (sequence_sums(kl, micro.lengths) / micro.lengths).tolist()
        summed, samples = np.sum(self._ranks.gather((sum(means), len(means))), axis=0).tolist()
        if control.type == "adaptive":
            self.kl_coef = adapted_kl_coef(coef, summed / samples, control.target_kl, samples, control.horizon)
        return {"actor/reward_kl_penalty": summed / samples, "actor/reward_kl_penalty_coeff": coef}

    def _along_tokens(self, micro: MicroBatch, rewards: torch.Tensor) -> None:
        if (values := micro.frozen.get("values")) is None:
            micro.advantages = discounted_sums(rewards, micro.lengths, self._settings.gamma)
        else:
            micro.advantages = gae(rewards, values, micro.lengths, self._settings.gamma, self._settings.lam)
            micro.frozen["returns"] = micro.advantages + values

    def _within_groups(self, micro_batches: list[MicroBatch], rewards: list[torch.Tensor]) -> None:
        """The balancer may have spread a group over ranks. Its positions put the samples back in order."""
        assert self._algorithm.of_group
        own = [
            [m.samples["position"], sequence_sums(r, m.lengths).cpu(), m.samples["trained_tokens"], m.samples["group"]]
            for m, r in zip(micro_batches, rewards, strict=True)
        ]
        gathered = self._ranks.gather([torch.cat(column) for column in zip(*own, strict=True)])
        positions, *columns = map(torch.cat, zip(*gathered, strict=True))
        positions, order = positions.sort()
        advantages = by_group(self._algorithm.of_group, *(column[order] for column in columns))
        for micro in micro_batches:
            rows = advantages[torch.searchsorted(positions, micro.samples["position"])]
            micro.advantages = rows.to(micro.lengths.device).repeat_interleave(micro.lengths)
