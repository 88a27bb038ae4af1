"""Makes every advantage of a step: one per trajectory before balancing, and one per token after it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from spmd_rl.algorithms.advantages import ESTIMATORS, by_group, gae, moments, overlong_penalty, whiten
from spmd_rl.algorithms.choice import group_estimator
from spmd_rl.algorithms.kl import adapted_kl_coef, kl_estimate
from spmd_rl.algorithms.sequences import on_last_tokens, sequence_sums
from spmd_rl.config.schema import AlgorithmConfig, OverlongConfig
from spmd_rl.types import Group, Trajectory

Columns = dict[str, Tensor]
Gather = Callable[[Any], list[Any]]  # from this rank's value to those of all ranks


class AdvantageEstimator:
    def __init__(self, config: AlgorithmConfig, overlong: OverlongConfig, room: Callable[[int], int]) -> None:
        """`room` gives the longest response that may follow a prompt of a given length."""
        self.config = config
        self._overlong = overlong
        self._room = room
        self.of_group = group_estimator(config)
        self._whitens = ESTIMATORS[config.adv_estimator].whitens
        self.needs_tokens = self._whitens or config.use_kl_in_reward
        self.kl_coef = config.kl_ctrl.kl_coef

    def per_trajectory(self, groups: list[Group]) -> list[Group]:
        """Sets each trajectory's reward and advantage, and returns the groups without those whose reward failed.

        Runs before balancing, while a group is still on one rank, so that a zero advantage need not be computed.
        """
        scored = [
            replace(group, trajectories=[each for each in group.trajectories if each.score.value is not None])
            for group in groups
            if not (group.greedy and group.greedy.score.failure)
        ]
        for group in (group for group in scored if group.trajectories):
            rewards = self._rewards(group, group.trajectories)
            if group.greedy:
                rewards -= self._rewards(group, [group.greedy])
            lengths = torch.tensor([trajectory.trained_tokens for trajectory in group.trajectories])
            advantages = self.of_group(rewards.double(), lengths).float() if self.of_group else rewards
            for trajectory, reward, advantage in zip(group.trajectories, rewards, advantages, strict=True):
                trajectory.reward = float(reward)
                trajectory.advantage = float(advantage)
        return scored

    def per_token(self, rows: Columns, tokens: Columns, gather: Gather) -> tuple[Columns, dict[str, float]]:
        """The `advantages` and `returns` of this rank's tokens, and metrics: for KL in the reward, GAE and whitening.

        `tokens` has the models' log-probs and values. It stays on its rank: only a few numbers a row are gathered.
        """
        lengths = rows["trained_tokens"]
        kl = lengths.new_zeros(int(lengths.sum()), dtype=torch.float32)
        if self.config.use_kl_in_reward:
            kl = kl_estimate(tokens["old"], tokens["reference"], self.config.kl_penalty)
        values = tokens.get("values", torch.zeros_like(kl))
        rewards = -self.kl_coef * kl
        starts = lengths.cumsum(0) - lengths
        summary = {"kl": sequence_sums(kl, lengths), "value": values[starts]}
        summary["gae"] = self._gae(rewards, values, lengths)[starts]
        table, own = _gathered(rows | summary, gather)
        if self.of_group:
            advantages = self._within_groups(table)[own].repeat_interleave(lengths)
        else:
            advantages = self._gae(rewards + on_last_tokens(self._carries(table)[own], lengths), values, lengths)
        returns = advantages + values
        if self._whitens:
            advantages = whiten(advantages, torch.stack(gather(moments(advantages))).sum(0))
        return {"advantages": advantages, "returns": returns}, self._adapt_kl(table)

    def _rewards(self, group: Group, trajectories: list[Trajectory]) -> Tensor:
        scores = torch.tensor([trajectory.score.value for trajectory in trajectories], dtype=torch.float32)
        if not self._overlong.len:
            return scores
        lengths = torch.tensor([group.response_length(trajectory) for trajectory in trajectories])
        room = self._room(len(group.prompt_ids))
        return scores + overlong_penalty(lengths, room, self._overlong.len, self._overlong.penalty_factor)

    def _gae(self, rewards: Tensor, values: Tensor, lengths: Tensor) -> Tensor:
        """Without a critic the values are 0 and lambda is 1, which makes this the discounted reward to go."""
        return gae(rewards, values, lengths, self.config.gamma, self.config.lam)

    def _within_groups(self, table: Columns) -> Tensor:
        """Each row's advantage, from rewards that now include the KL."""
        assert self.of_group
        if not self.config.use_kl_in_reward:
            return table["advantage"]
        counts = table["rows_of_trajectory"]
        firsts = counts.cumsum(0) - counts
        rewards = table["reward"][firsts] - self.kl_coef * sequence_sums(table["kl"], counts)
        advantages = by_group(self.of_group, rewards, table["trajectory_tokens"][firsts], table["group"][firsts])
        return advantages.repeat_interleave(counts)

    def _carries(self, table: Columns) -> Tensor:
        """What reaches each row's last token from beyond it: the reward, or else the trajectory's next sequence."""
        gamma = self.config.gamma
        decay = gamma * self.config.lam
        carries = table["reward"].tolist()
        lasts = set((table["rows_of_trajectory"].cumsum(0) - 1).tolist())
        values, advantages, lengths = (table[name].tolist() for name in ("value", "gae", "trained_tokens"))
        for row in reversed(range(len(carries))):
            if row not in lasts:
                following = advantages[row + 1] + decay ** (lengths[row + 1] - 1) * carries[row + 1]
                carries[row] = gamma * values[row + 1] + decay * following
        return torch.tensor(carries)

    def _adapt_kl(self, table: Columns) -> dict[str, float]:
        if not self.config.use_kl_in_reward:
            return {}
        control = self.config.kl_ctrl
        trajectories = len(table["rows_of_trajectory"])
        kl = float((table["kl"].double() / table["trajectory_tokens"]).sum()) / trajectories
        metrics = {"actor/reward_kl_penalty": kl, "actor/reward_kl_penalty_coeff": self.kl_coef}
        if control.type == "adaptive":
            self.kl_coef = adapted_kl_coef(self.kl_coef, kl, control.target_kl, trajectories, control.horizon)
        return metrics


def _gathered(rows: Columns, gather: Gather) -> tuple[Columns, Tensor]:
    """The rows of all ranks, sorted by group, trajectory and sequence; and where this rank's are among them."""
    parts = gather(rows)
    table = {name: torch.cat([part[name] for part in parts]) for name in rows}
    sizes = table["trajectory"].max() + 1, table["sequence"].max() + 1

    def place(columns: Columns) -> Tensor:
        return (columns["group"] * sizes[0] + columns["trajectory"]) * sizes[1] + columns["sequence"]

    places, order = place(table).sort()
    table = {name: column[order] for name, column in table.items()}
    table["rows_of_trajectory"] = (places // sizes[1]).unique_consecutive(return_counts=True)[1]
    return table, torch.searchsorted(places, place(rows))
