"""Moves a step's rows to the ranks that will train them, and cuts them into micro-batches."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from spmd_rl.balance.bins import agreed_bins
from spmd_rl.balance.plan import Plan, plan_ranks
from spmd_rl.balance.tree import shared_lengths
from spmd_rl.balance.workload import Workload
from spmd_rl.batch import DataProto
from spmd_rl.errors import RunError
from spmd_rl.parallel.dims import ParallelDims
from spmd_rl.parallel.ranks import Ranks

Outline = dict[str, np.ndarray]  # a few numbers for each row of all ranks, from which every rank derives the same plan
_NOWHERE = -1


@dataclass(frozen=True)
class MiniBatch:
    """This rank's part of one optimizer step. The counts are over all ranks, skipped rows included."""

    micro_batches: list[DataProto]
    trajectories: int
    trained_tokens: int
    imbalance: float  # the busiest rank's load over the mean


@dataclass(frozen=True)
class Balancer:
    """Takes rows from any rank, and gives each to all ranks of one sp_group."""

    ranks: Ranks
    dims: ParallelDims
    workload: Workload
    budget_per_rank: Callable[[], int]  # asked at the first update, when the memory that the engine leaves can be seen
    share_prefix: bool = True
    packs: bool = True  # or else each micro-batch is one sequence

    def distribute(self, batch: DataProto) -> list[MiniBatch]:
        """This rank's part of each optimizer step. In `batch`, a group's rows must all be on one rank."""
        budget = self.budget_per_rank() * self.dims.sp_size
        with self.ranks.status.phase("balance"):
            batch = _in_tree_order(batch)
            outline, own_rows = self._gather_outline(batch)
            steps = [np.flatnonzero(outline["mini_batch"] == n) for n in np.unique(outline["mini_batch"])]
            spans = [_to_compute(outline, step) for step in steps]
            plans = [self._plan(outline, span, budget) for span in spans]
            destinations = np.full(len(outline["group"]), _NOWHERE)
            for span, plan in zip(spans, plans, strict=True):
                destinations[span] = plan.rank_of_unit[plan.unit_of_row]
            rows = self._move(batch, own_rows, destinations)
            return [
                MiniBatch(
                    self._cut(rows[np.isin(rows.batch["position"].numpy(), span)], plan, budget),
                    trajectories=int((outline["sequence"][step] == 0).sum()),
                    trained_tokens=int(outline["trained_tokens"][step].sum()),
                    imbalance=float(plan.load_of_rank.max() / max(plan.load_of_rank.mean(), 1e-9)),
                )
                for step, span, plan in zip(steps, spans, plans, strict=True)
            ]

    def _gather_outline(self, batch: DataProto) -> tuple[Outline, np.ndarray]:
        """The outline, in an order that no placement affects, and where this rank's rows fall in it."""
        inputs = [ids[:-1] for ids in batch.non_tensor_batch["token_ids"]]  # the last token is only a target
        own = {name: batch.batch[name] for name in ("group", "mini_batch", "sequence", "trained_tokens", "needs_pass")}
        own |= {"length": list(map(len, inputs)), "shared": shared_lengths(inputs)}
        tables = self.ranks.gather(np.array(list(own.values()), dtype=np.int32))
        table = np.concatenate(tables, axis=1)
        if not table.size:
            raise RunError("the rewards of this step left no sample to train on")
        order = np.argsort(table[0], kind="stable")
        first = sum(other.shape[1] for other in tables[: self.ranks.rank])
        return dict(zip(own, table[:, order], strict=True)), np.argsort(order)[first : first + len(batch)]

    def _plan(self, outline: Outline, span: np.ndarray, budget: int) -> Plan:
        groups = outline["group"][span] if self.share_prefix and self.packs else span
        shared = np.where(np.diff(groups, prepend=-1) == 0, outline["shared"][span], 0)
        return plan_ranks(groups, outline["length"][span], shared, self.dims.dp_size, budget, self.workload)

    def _move(self, batch: DataProto, positions: np.ndarray, destinations: np.ndarray) -> DataProto:
        batch.batch["position"] = torch.from_numpy(positions)
        targets = destinations[positions]
        leaving = {dp_rank: batch[targets == dp_rank] for dp_rank in np.unique(targets).tolist()}
        arrived = self.ranks.exchange([leaving.get(self._dp_rank(rank)) for rank in range(self.ranks.size)])
        rows = DataProto.concat([part for part in arrived if part is not None] or [batch[:0]])
        return rows[rows.batch["position"].argsort()]

    def _dp_rank(self, rank: int) -> int:
        """The number of that rank's sp_group. A rank that only samples gets a number that no plan has."""
        return rank // self.dims.sp_size

    def _cut(self, rows: DataProto, plan: Plan, budget: int) -> list[DataProto]:
        row_units = plan.unit_of_row[plan.rank_of_unit[plan.unit_of_row] == self._dp_rank(self.ranks.rank)]
        units = np.unique(row_units)
        if self.packs:
            bins = agreed_bins(plan.tokens_of_unit[units], budget, self.ranks.control)
        else:
            bins = agreed_bins(np.ones_like(units), 1, self.ranks.control)
        return [rows[np.isin(row_units, units[members])] for members in bins]


def _in_tree_order(batch: DataProto) -> DataProto:
    """Sorts each group's rows by their tokens. Those to be computed come first, so that they stay adjacent."""
    columns = batch.batch["group"], ~batch.batch["needs_pass"], batch.batch["trained_tokens"] == 0
    tokens = (ids[:-1].tobytes() for ids in batch.non_tensor_batch["token_ids"])
    keys = list(zip(*(column.tolist() for column in columns), tokens, strict=True))
    return batch[np.array(sorted(range(len(keys)), key=keys.__getitem__), dtype=int)]


def _to_compute(outline: Outline, step: np.ndarray) -> np.ndarray:
    """The step's rows that need a pass. If none does, one group gets it, so that the gap still shows broken weights."""
    needed = step[outline["needs_pass"][step] != 0]
    sampled = step[outline["trained_tokens"][step] > 0]
    if not len(sampled):
        raise RunError("no episode of this update sampled a token, so there is nothing to train on")
    return needed if len(needed) else sampled[outline["group"][sampled] == outline["group"][sampled[0]]]
