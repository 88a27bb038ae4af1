"""Gets each training step its groups from the pool, and holds those that are carried to a later step.

With `rollout.max_staleness` above 0, two batches are under way, and a step takes the first batch's worth to finish.
No group is dropped: one that reaches the bound is due, and the step waits for it.
"""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from spmd_rl.config.schema import is_multi_turn
from spmd_rl.jobs.sampler import new_group
from spmd_rl.jobs.train_plan import TrainPlan
from spmd_rl.parallel.status import status
from spmd_rl.records import Group, Sample, samples_as_json, samples_from_json


@dataclass(frozen=True)
class Rollout:
    groups: list[Group]  # this rank's
    draws: list[int]  # those of all ranks, in order
    version: int  # of the weights that they are about to train
    timings: dict[str, float]


class Collector:
    def __init__(self, plan: TrainPlan) -> None:
        self._plan, self._ranks, self._pool = plan, plan.ranks, plan.sampler.new_pool(plan.recipe)
        self._batch_size, self._staleness = plan.config.data.train_batch_size, plan.config.rollout.max_staleness
        self._finished: list[Group] = []
        self.draws = 0  # prompts drawn so far, by all ranks

    def collect(self, version: int) -> Rollout:
        """Raises Stopped, on all ranks, if asked to stop."""
        with status.phase("gen"):
            start = time.perf_counter()
            self._sample(version)
            seconds = max(0, self._pool.last_token_time - start), time.perf_counter() - start
        sampling, total = np.max(self._ranks.gather(seconds), axis=0).tolist()
        urgency = self._ranks.gather([(not self._is_due(group, version), group.draw) for group in self._finished])
        chosen = {draw for _, draw in sorted(entry for own in urgency for entry in own)[: self._batch_size]}
        groups = sorted((group for group in self._finished if group.draw in chosen), key=lambda group: group.draw)
        self._finished = [group for group in self._finished if group.draw not in chosen]
        # Rewards overlap sampling, so their time is what they add after the last token.
        return Rollout(groups, sorted(chosen), version, {"timing_s/gen": sampling, "timing_s/reward": total - sampling})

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

    def restore(self, draws: int, carried: list[dict[str, Any]]) -> None:
        self.draws = draws
        for stored in carried:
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

    def _sample(self, version: int) -> None:
        """Runs the pool until all ranks together have finished the due groups, and a batch in all."""
        due = {group.draw for group in self._held() if self._is_due(group, version)}
        held, all_due = np.sum(self._ranks.gather((len(self._held()), len(due))), axis=0).tolist()
        still_needed = (self._plan.total_steps - version) * self._batch_size
        under_way = max(held, min(self._plan.groups_under_way, still_needed))
        count, count_due = self._ranks.counter(), self._ranks.counter()

        def note(group: Group) -> None:
            count.add(1)
            count_due.add(group.draw in due)

        def is_enough() -> bool:
            return under_way > self._batch_size and count.add(0) >= self._batch_size and count_due.add(0) >= all_due

        for group in self._finished:
            note(group)
        fresh, in_flight = self._plan.sampler.deal(under_way - held, under_way, self._plan.recipe, self._is_fixed())
        for group in self._pool.stream((self._draw(self.draws + n) for n in fresh), in_flight, version, is_enough):
            self._finished.append(group)
            note(group)
        self._ranks.stop_if_asked()
        self.draws += sum(self._ranks.gather(len(self._held()))) - held

    def _is_fixed(self) -> bool:
        """The hf engine's rounding depends on what shares a batch, and an on-policy run must repeat bit for bit."""
        return self._plan.engine_name == "hf" and not self._staleness

    def _draw(self, draw: int) -> Group:
        return new_group(draw, self._plan.prompt_of(draw), self._plan.recipe)
