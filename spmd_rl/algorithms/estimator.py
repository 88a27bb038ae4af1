"""Makes every advantage of a step: one per trajectory before balancing, and one per token after it."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from spmd_rl.algorithms.advantages import ESTIMATORS, by_group, gae, moments, overlong_penalty, whiten
from spmd_rl.algorithms.choice import group_estimator, needs_tokens
from spmd_rl.algorithms.kl import adapted_kl_coef, kl_estimate
from spmd_rl.algorithms.sequences import on_last_tokens, sequence_sums
from spmd_rl.algorithms.token_baseline import gradient_sizes, token_baselines
from spmd_rl.config.schema import AlgorithmConfig, OverlongConfig
from spmd_rl.errors import RunError
from spmd_rl.types import Group, Score, Trajectory

Columns = dict[str, Tensor]
Gather = Callable[[Any], list[Any]]  # from this rank's value to those of all ranks


class AdvantageEstimator:
    def __init__(
        self, config: AlgorithmConfig, overlong: OverlongConfig, room: Callable[[int], int], rewards: Iterable[str] = ()
    ) -> None:
        """`room` gives the longest response that may follow a prompt of a given length. `rewards` are those in use."""
        self.config = config
        self._reward_names = list(rewards)
        self._overlong = overlong
        self._room = room
        self.of_group = group_estimator(config)
        self._whitens = ESTIMATORS[config.adv_estimator].whitens
        self.needs_tokens = needs_tokens(config)
        self.has_token_baseline = config.adv_estimator.endswith("token_baseline")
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
            if self.config.adv_estimator == "gdpo":
                advantages = self._decoupled(group.trajectories, lengths)
            else:
                advantages = self.of_group(rewards.double(), lengths).float() if self.of_group else rewards
            for trajectory, reward, advantage in zip(group.trajectories, rewards, advantages, strict=True):
                trajectory.reward = float(reward)
                trajectory.advantage = float(advantage)
        return scored

    def per_token(self, rows: Columns, tokens: Columns, gather: Gather) -> tuple[Columns, dict[str, float]]:
        """The `advantages` and `returns` of this rank's tokens, and metrics, where `needs_tokens`.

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
        if self.has_token_baseline:
            correction = self.config.rollout_correction
            importance = tokens["importance"] if correction.rollout_is and not correction.bypass_mode else 1.0
            sizes = gradient_sizes(tokens["old"], tokens["sum_pi_squared"], importance)
            summary["size"] = sequence_sums(sizes.double(), lengths)
        table, own = _gathered(rows | summary, gather)
        if self.of_group:
            advantages = self._within_groups(table)[own].repeat_interleave(lengths)
        else:
            advantages = self._gae(rewards + on_last_tokens(self._carries(table)[own], lengths), values, lengths)
        returns = advantages + values
        if self.has_token_baseline:
            advantages = returns - token_baselines(returns, sizes, rows | _context(table, own), gather)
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

    def _decoupled(self, trajectories: list[Trajectory], lengths: Tensor) -> Tensor:
        """GDPO's sum of each reward's own advantages. A reward that does not apply to a sample adds nothing to it."""
        assert self.of_group
        names = self.config.gdpo_reward_keys
        total = torch.zeros(len(trajectories), dtype=torch.float64)
        for name, weight in zip(names, self.config.gdpo_reward_weights or [1] * len(names), strict=True):
            parts = torch.tensor([self._part(each.score, name) for each in trajectories], dtype=torch.float32).double()
            if (applies := ~parts.isnan()).sum() > 1 or applies.all():
                total[applies] += weight * self.of_group(parts[applies], lengths[applies])
        return total.float()

    def _part(self, score: Score, name: str) -> float:
        if name == "score" or name in score.metrics:
            return score.metrics.get(name, score.value or 0)
        if name not in self._reward_names and not score.lacks(name):
            known = ", ".join(dict.fromkeys(["score", *score.metrics, *self._reward_names]))
            raise RunError(f"algorithm.gdpo_reward_keys: a sample has no reward or entry {name!r}, only {known}")
        value = score.reward_details.get(name, {}).get("score")
        return math.nan if value is None else value

    def _gae(self, rewards: Tensor, values: Tensor, lengths: Tensor) -> Tensor:
        """Without a critic the values are 0 and lambda is 1, which makes this the discounted reward to go."""
        return gae(rewards, values, lengths, self.config.gamma, self.config.lam)

    def _within_groups(self, table: Columns) -> Tensor:
        """Each row's advantage, from rewards that now include the KL."""
        assert self.of_group
        counts = table["rows_of_trajectory"]
        firsts = counts.cumsum(0) - counts
        rewards = table["reward"][firsts] - self.kl_coef * sequence_sums(table["kl"], counts)
        advantages = table["advantage"][firsts]
        if self.config.use_kl_in_reward:
            advantages = by_group(self.of_group, rewards, table["trajectory_tokens"][firsts], table["group"][firsts])
        if self.config.adv_estimator == "gpg":
            advantages = advantages * len(rewards) / rewards.count_nonzero().clamp(min=1)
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


def _context(table: Columns, own: Tensor) -> Columns:
    """For this rank's rows: what came before each in its trajectory, and whether other ranks have some of its group."""
    counts = table["rows_of_trajectory"]
    firsts = (counts.cumsum(0) - counts).repeat_interleave(counts)
    is_elsewhere = torch.ones_like(firsts, dtype=torch.bool).index_fill(0, own, False)
    context = {"is_split": torch.isin(table["group"][own], table["group"][is_elsewhere])}
    for name, column in (("tokens_before", table["trained_tokens"]), ("size_before", table["size"])):
        before = column.cumsum(0) - column
        context[name] = (before - before[firsts])[own]
    return context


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
