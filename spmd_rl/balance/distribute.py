"""Moves a step's samples to the ranks that will train them, and cuts them into micro-batches."""

from dataclasses import dataclass

import numpy as np
import torch

from spmd_rl.balance.micro_batches import agreed_bins
from spmd_rl.balance.plan import Plan, plan_ranks
from spmd_rl.balance.workload import Workload
from spmd_rl.batch import DataProto
from spmd_rl.errors import RunError
from spmd_rl.parallel.dims import ParallelDims
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.runtime.status import status

# Gathered from all ranks for planning. Sorting by them gives an order that no placement affects.
_OUTLINE = ("mini_batch", "group", "sample", "prompt_length", "response_length", "trained_tokens", "needs_pass")
_NOWHERE = -1


@dataclass(frozen=True)
class MiniBatch:
    """This rank's part of one optimizer step. The counts are over all ranks, skipped samples included."""

    micro_batches: list[DataProto]
    sequences: int
    trained_tokens: int
    imbalance: float  # the busiest rank's load over the mean


@dataclass(frozen=True)
class Balancer:
    """Rows may come from any rank. They go to teams of trainers, whose ranks each get a copy."""

    ranks: Ranks
    layout: ParallelDims
    workload: Workload
    budget_per_rank: int
    share_prefix: bool = True
    one_sequence_at_a_time: bool = False

    @property
    def _budget(self) -> int:
        return self.budget_per_rank * self.layout.sp_size

    @status.phase("balance")
    def distribute(self, batch: DataProto) -> list[MiniBatch]:
        """Rows gain a `unit` column: adjacent rows with one value share their prompt's computation."""
        outline, own_rows = self._gather_outline(batch)
        if not len(outline["group"]):
            raise RunError("the rewards of this step left no sample to train on")
        steps = [np.flatnonzero(outline["mini_batch"] == n) for n in np.unique(outline["mini_batch"])]
        spans = [_to_compute(outline, step) for step in steps]
        plans = [self._plan(outline, span) for span in spans]
        destinations = np.full(len(outline["group"]), _NOWHERE)
        for span, plan in zip(spans, plans, strict=True):
            destinations[span] = plan.rank_of_unit[plan.unit_of_sample]
        rows = self._move(batch, own_rows, destinations)
        return [
            MiniBatch(
                self._cut(rows[np.isin(rows.batch["position"].numpy(), span)], plan),
                sequences=len(step),
                trained_tokens=int(outline["trained_tokens"][step].sum()),
                imbalance=float(plan.load_of_rank.max() / max(plan.load_of_rank.mean(), 1e-9)),
            )
            for step, span, plan in zip(steps, spans, plans, strict=True)
        ]

    def _gather_outline(self, batch: DataProto) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """All ranks' outlines in sorted order, and where this rank's rows fall in it."""
        tables = self.ranks.gather(np.stack([batch.batch[name].numpy() for name in _OUTLINE]))
        table = np.concatenate(tables, axis=1)
        order = np.lexsort(table[2::-1])
        first = sum(other.shape[1] for other in tables[: self.ranks.rank])
        return dict(zip(_OUTLINE, table[:, order], strict=True)), np.argsort(order)[first : first + len(batch)]

    def _plan(self, outline: dict[str, np.ndarray], span: np.ndarray) -> Plan:
        groups = outline["group"][span] if self.share_prefix and not self.one_sequence_at_a_time else span
        lengths = outline["prompt_length"][span], outline["response_length"][span]
        return plan_ranks(groups, *lengths, self.layout.dp_size, self._budget, self.workload)

    def _move(self, batch: DataProto, positions: np.ndarray, destinations: np.ndarray) -> DataProto:
        batch = batch[:]
        batch.batch["position"] = torch.from_numpy(positions)
        targets = destinations[positions]
        leaving = {team: batch[targets == team] for team in np.unique(targets).tolist()}
        arrived = self.ranks.exchange([leaving.get(self._team_of(rank)) for rank in range(self.ranks.size)])
        rows = DataProto.concat([part for part in arrived if part is not None] or [batch[:0]])
        return rows[rows.batch["position"].argsort()]

    def _team_of(self, rank: int) -> int:
        """For a rank that only samples, one that no plan has."""
        return rank // self.layout.sp_size

    def _cut(self, rows: DataProto, plan: Plan) -> list[DataProto]:
        row_units = plan.unit_of_sample[plan.rank_of_unit[plan.unit_of_sample] == self._team_of(self.ranks.rank)]
        rows.batch["unit"] = torch.from_numpy(row_units)
        units = np.unique(row_units)
        if self.one_sequence_at_a_time:
            bins = agreed_bins(np.ones_like(units), 1, self.ranks.control)
        else:
            bins = agreed_bins(plan.tokens_of_unit[units], self._budget, self.ranks.control)
        return [rows[np.isin(row_units, units[members])] for members in bins]


def _to_compute(outline: dict[str, np.ndarray], step: np.ndarray) -> np.ndarray:
    """Where no sample needs a pass, one group gets it: garbage weights give equal rewards, and the gap must show it."""
    needed, step = step[outline["needs_pass"][step] != 0], step[outline["trained_tokens"][step] > 0]
    if not len(step):
        raise RunError("no episode of this update sampled a token, so there is nothing to train on")
    return needed if len(needed) else step[outline["group"][step] == outline["group"][step[0]]]
