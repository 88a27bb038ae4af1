"""Gets each training step its groups from the pool, and holds those that are carried to a later step.

With `rollout.max_staleness` above 0, two batches are under way, and a step takes the first batch's worth to finish.
No group is given up: one that reaches the bound is due, and the step waits for it. Ranks that only sample go on
with them during the update.
With `algorithm.filter_groups`, a step takes the earliest draws that pass, however long they took.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np

from spmd_rl.config.derived import is_multi_turn
from spmd_rl.jobs.train_plan import TrainPlan
from spmd_rl.rollout.quota import Quota
from spmd_rl.rollout.worker import new_group
from spmd_rl.run.checkpoint import Checkpoint
from spmd_rl.runtime.status import status
from spmd_rl.types import Group, Sample, samples_as_json, samples_from_json


@dataclass(frozen=True)
class Rollout:
    groups: list[Group]  # this rank's
    draws: list[int]  # those of all ranks, in order
    version: int  # of the weights that they are about to train
    timings: dict[str, float]
    dropped: list[Group] = field(default_factory=list)  # this rank's, by the filter


@dataclass(frozen=True)
class _Round:
    """One stretch of sampling under the same weights."""

    version: int
    quota: Quota
    fresh: Iterator[Group | None]
    in_flight: int
    under_way: int  # over all ranks
    known_before: int  # groups that all ranks held or had dropped


class Collector:
    def __init__(self, plan: TrainPlan) -> None:
        self._plan, self._ranks, self._pool = plan, plan.ranks, plan.sampler.new_pool(plan.recipe)
        self._batch_size, self._staleness = plan.config.data.train_batch_size, plan.config.rollout.max_staleness
        self._finished: list[Group] = []
        self._dropped: list[Group] = []  # by the filter, since the last step
        self.draws = 0  # prompts drawn so far, by all ranks

    def collect(self, version: int) -> Rollout:
        """Raises Stopped, on all ranks, if asked to stop."""
        with status.phase("gen"):
            start, first_draw = time.perf_counter(), self.draws
            work = self._deal(version, steps_done=version)
            self._sample(work, lambda: work.under_way > self._batch_size and work.quota.is_met())
            self._ranks.stop_if_asked()
            self._count_draws(work)
            seconds = max(0, self._pool.last_token_time - start), time.perf_counter() - start
        sampling, total = np.max(self._ranks.gather(seconds), axis=0).tolist()
        urgency = self._ranks.gather([(not self._is_due(group, version), group.draw) for group in self._finished])
        chosen = {draw for _, draw in sorted(entry for own in urgency for entry in own)[: self._batch_size]}
        groups = [self._for_training(group) for group in self._finished if group.draw in chosen]
        self._finished = [group for group in self._finished if group.draw not in chosen]
        dropped, self._dropped = self._dropped, []
        if not self._staleness and len(chosen) == self._batch_size:
            # Draws that the filter turned out not to need are made again, under the next weights.
            self.draws = max(first_draw, max(chosen) + 1)
            self._finished, dropped = ([g for g in each if g.draw < self.draws] for each in (self._finished, dropped))
        # Rewards overlap sampling, so their time is what they add after the last token.
        timings = {"timing_s/gen": sampling, "timing_s/reward": total - sampling}
        return Rollout(sorted(groups, key=lambda group: group.draw), sorted(chosen), version, timings, dropped)

    @contextmanager
    def sampling_ahead(self, version: int) -> Iterator[None]:
        """Around the update that `version` gets. A rank that leaves the block samples until all have."""
        if not (self._staleness and self._plan.topology.dims.only_sampling):
            yield
            return
        work, arrived = self._deal(version, steps_done=version + 1), self._ranks.counter()
        yield
        arrived.add(1)
        with status.phase("gen_ahead"):
            self._sample(work, lambda: arrived.add(0) == self._ranks.size)
            self._count_draws(work)

    def carried(self) -> list[dict[str, Any]]:
        """This rank's groups that no step has trained on, for a checkpoint. Those of a stopped step are drawn again."""
        return [
            {
                "draw": group.draw,
                "prompt_ids": group.prompt.token_ids,
                "samples": samples_as_json(self._storable(group)),
            }
            for group in self._held()
            if group.draw < self.draws
        ]

    def restore(self, checkpoint: Checkpoint) -> None:
        self.draws, topology = checkpoint.state["draws"], self._plan.topology
        if not topology.takes_prompts:
            return
        for stored in checkpoint.carried(topology.engine_number, topology.dims.engines):
            group = self._draw(stored["draw"])
            # They differ only in a run that was made to go on with other settings.
            if (group.prompt.token_ids, len(group.samples)) == (stored["prompt_ids"], len(stored["samples"])):
                group.samples = samples_from_json(stored["samples"])
            self._pool.add(group)

    def _storable(self, group: Group) -> list[Sample]:
        """The state of an open episode's tools cannot be saved, so it will begin again."""
        restarts = is_multi_turn(self._plan.config.rollout)
        return [Sample() if restarts and sample.finish_reason is None else sample for sample in group.samples]

    def _held(self) -> list[Group]:
        return self._finished + self._pool.unfinished

    def _is_due(self, group: Group, version: int) -> bool:
        oldest = min((s.weight_versions[0] for s in group.samples if s.weight_versions), default=version)
        return oldest + self._staleness <= version and oldest < version

    def _deal(self, version: int, steps_done: int) -> _Round:
        """Tops up the groups under way, but not beyond what the run will train on."""
        plan = self._plan
        quota = Quota(plan.config, self._ranks, {group.draw for group in self._held() if self._is_due(group, version)})
        held, dropped = np.sum(self._ranks.gather((len(self._held()), len(self._dropped))), axis=0).tolist()
        under_way = max(held, min(plan.groups_under_way, (plan.total_steps - steps_done) * self._batch_size))
        for group in self._finished:
            quota.note(group.draw, is_kept=True)
        first, in_flight = plan.sampler.deal(under_way - held, under_way, plan.recipe, self._is_fixed())
        refills = quota.refills(under_way - held, lambda: len(self._pool.unfinished))
        fresh = (None if number is None else self._draw(self.draws + number) for number in chain(first, refills))
        return _Round(version, quota, fresh, in_flight, under_way, held + dropped)

    def _sample(self, work: _Round, is_enough: Callable[[], bool]) -> None:
        plan = self._plan
        for group in self._pool.stream(work.fresh, work.in_flight, work.version, is_enough):
            trained = self._for_training(group)
            is_kept = not plan.config.algorithm.filter_groups.enable or plan.algorithm.keeps(trained)
            work.quota.note(group.draw, is_kept)
            if is_kept:
                self._finished.append(group)
            else:
                self._dropped.append(trained)

    def _count_draws(self, work: _Round) -> None:
        self.draws += sum(self._ranks.gather(len(self._held()) + len(self._dropped))) - work.known_before

    def _for_training(self, group: Group) -> Group:
        if (index := self._plan.recipe.greedy_index) is None:
            return group
        return replace(group, samples=group.samples[:index], greedy=group.samples[index])

    def _is_fixed(self) -> bool:
        """The hf engine's rounding depends on what shares a batch, and an on-policy run must repeat bit for bit."""
        return self._plan.engine_name == "hf" and not self._staleness

    def _draw(self, draw: int) -> Group:
        return new_group(draw, self._plan.prompt_of(draw), self._plan.recipe)
