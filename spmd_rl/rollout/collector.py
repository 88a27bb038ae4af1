"""Gets each training step its groups from the pool, and holds those that are carried to a later step.

With `rollout.max_staleness` above 0, two batches are under way, and a step takes the first batch's worth to finish.
No group is given up: one that reaches the bound is due, and the step waits for it. Ranks that only sample go on
with them during the update.
With `algorithm.filter_groups`, a step takes the earliest draws that pass, however long they took.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from spmd_rl.config.derived import batches_under_way, is_multi_turn
from spmd_rl.config.schema import FilterConfig
from spmd_rl.metrics import Metrics, Summary
from spmd_rl.rollout.quota import Quota
from spmd_rl.rollout.settings import SamplingSettings
from spmd_rl.rollout.worker import RolloutWorker
from spmd_rl.types import Group, Rollout, Score, Task, TaskResult, TaskSource, Trajectory


@dataclass(frozen=True)
class _Round:
    """One stretch of sampling under the same weights."""

    version: int
    quota: Quota
    fresh: Iterator[Group | None]
    in_flight: int
    under_way: int  # over all ranks
    known_before: int  # groups that all ranks held or had dropped


@dataclass
class Collector:
    worker: RolloutWorker
    settings: SamplingSettings
    tasks: TaskSource
    tokenise: Callable[[Task], list[int]]
    batch_size: int
    total_steps: int
    filter_groups: FilterConfig
    keeps: Callable[[Group], bool]
    draws: int = 0  # so far, by all ranks

    def __post_init__(self) -> None:
        self._ranks = self.worker.topology.world
        self._staleness = self.worker.config.max_staleness
        self._pool = self.worker.new_pool(self.settings)
        self._finished: list[Group] = []
        self._dropped: list[Group] = []  # by the filter, since the last step

    def collect(self, version: int) -> Rollout:
        """Samples the next step's groups. Raises Stopped, on all ranks, if asked to stop."""
        first_draw = self.draws
        with self._ranks.status.phase("gen"):
            start = time.perf_counter()
            work = self._deal(version, steps_done=version)
            self._sample(work, lambda: work.under_way > self.batch_size and work.quota.is_met())
            self._ranks.stop_if_asked()
            self._count_draws(work)
            metrics = self._timings(start) | self._acceptance()
        urgency = self._ranks.gather([(not self._is_due(group, version), group.draw) for group in self._finished])
        chosen = {draw for _, draw in sorted(chain(*urgency))[: self.batch_size]}
        if not self._staleness and len(chosen) == self.batch_size:
            # Draws that the filter turned out not to need are made again, under the next weights.
            self.draws = max(first_draw, max(chosen) + 1)
        groups = [self._for_training(group) for group in self._finished if group.draw in chosen]
        dropped = [group for group in self._dropped if group.draw < self.draws]
        self._finished = [group for group in self._finished if group.draw not in chosen and group.draw < self.draws]
        self._dropped = []
        return Rollout(sorted(groups, key=lambda group: group.draw), dropped, sorted(chosen), version, metrics)

    def report(self, rollout: Rollout) -> None:
        """Gives the task source of every rank the results of all ranks."""
        own = [
            TaskResult(group.draw, group.task.id, group.task.data_source, [t.score.value for t in group.trajectories])
            for group in rollout.groups + rollout.dropped
        ]
        self.tasks.update(sorted(chain(*self._ranks.gather(own)), key=lambda result: result.draw))

    @contextmanager
    def sampling_ahead(self, version: int) -> Iterator[None]:
        """Lets ranks that only sample go on during the block. A rank that leaves it samples until all have."""
        if not (self._staleness and self.worker.topology.dims.only_sampling):
            yield
            return
        work = self._deal(version, steps_done=version + 1)
        arrived = self._ranks.counter()
        yield
        arrived.add(1)
        with self._ranks.status.phase("gen_ahead"):
            self._sample(work, lambda: arrived.add(0) == self._ranks.size)
            self._count_draws(work)

    def release_tools(self, version: int) -> None:
        """Lets paused episodes of several turns end, since they may hold all of the sandboxes that validation needs."""
        if is_multi_turn(self.worker.config):
            with self._ranks.status.phase("testing"):
                self._pool.finish_open(version)
                self._ranks.stop_if_asked()  # also waits for the other ranks, whose tools may share the sandboxes

    def open_groups(self) -> list[Group]:
        """This rank's groups that no step has trained on, for a checkpoint. Those of a stopped step are drawn again."""
        return [self._storable(group) for group in self._held() if group.draw < self.draws]

    def restore(self, groups: list[Group]) -> None:
        for stored in groups:
            new = Group.new(stored.draw, stored.task, self.tokenise(stored.task), self.settings.n)
            # They differ only in a run that was made to go on with other settings.
            fits = new.prompt_ids == stored.prompt_ids and len(stored.trajectories) == self.settings.n
            self._pool.add(self._storable(stored) if fits and not self._is_lost(stored) else new)

    def _is_lost(self, group: Group) -> bool:
        """Whether failures left nothing to train on. The outage may be over by now."""
        group = self._for_training(group)
        lacks_baseline = group.greedy and group.greedy.score.failure
        return bool(lacks_baseline) or all(each.score.failure for each in group.trajectories)

    def _storable(self, group: Group) -> Group:
        """The group without its open episodes of several turns, whose tools' state cannot be saved."""
        if not is_multi_turn(self.worker.config):
            return group
        kept = [each if self._is_whole(each) else Trajectory.new(group.prompt_ids) for each in group.trajectories]
        return replace(group, trajectories=kept)

    def _is_whole(self, trajectory: Trajectory) -> bool:
        """What a custom episode returned is in the trajectory only once all of its rewards have come."""
        may_lack_reward = self.worker.config.custom_episode.path and trajectory.score == Score()
        return bool(trajectory.finish_reason) and not may_lack_reward

    def _held(self) -> list[Group]:
        return self._finished + self._pool.unfinished

    def _is_due(self, group: Group, version: int) -> bool:
        return max(each.staleness(version) for each in group.trajectories) >= max(1, self._staleness)

    def _deal(self, version: int, steps_done: int) -> _Round:
        """Tops up the groups under way, but not beyond what the run will train on."""
        due = {group.draw for group in self._held() if self._is_due(group, version)}
        quota = Quota(self.batch_size, self._ranks, due)
        held, dropped = np.sum(self._ranks.gather((len(self._held()), len(self._dropped))), axis=0).tolist()
        batches = min(batches_under_way(self.worker.config), self.total_steps - steps_done)
        under_way = max(held, batches * self.batch_size)
        for group in self._finished:
            quota.note(group.draw, is_kept=True)
        # The hf engine's rounding depends on what shares a batch, and an on-policy run must repeat bit for bit.
        is_fixed = self.worker.engine_name == "hf" and not self._staleness
        first, in_flight = self.worker.deal(under_way - held, under_way, self.settings.n, is_fixed)
        # With staleness nothing is drawn ahead: a second batch is under way, and a third could outlast the bound.
        ahead = (lambda: 0) if self._staleness else lambda: len(self._pool.unfinished)
        refills = quota.refills(under_way - held, self.filter_groups.max_num_gen_batches, ahead)
        numbers = chain(first, refills if self.filter_groups.enable else ())
        fresh = (None if number is None else self._new_group(self.draws + number) for number in numbers)
        return _Round(version, quota, fresh, in_flight, under_way, held + dropped)

    def _sample(self, work: _Round, is_enough: Callable[[], bool]) -> None:
        for group in self._pool.stream(work.fresh, work.in_flight, work.version, is_enough):
            trained = self._for_training(group)
            is_kept = self.keeps(trained)
            work.quota.note(group.draw, is_kept)
            if is_kept:
                self._finished.append(group)
            else:
                self._dropped.append(trained)

    def _count_draws(self, work: _Round) -> None:
        self.draws += sum(self._ranks.gather(len(self._held()) + len(self._dropped))) - work.known_before

    def _timings(self, start: float) -> dict[str, float]:
        """Rewards overlap sampling, so their time is what they add after the last token."""
        last_token = self._pool.runner.last_token_time if self._pool.runner else start
        seconds = max(0, last_token - start), time.perf_counter() - start
        sampling, total = np.max(self._ranks.gather(seconds), axis=0).tolist()
        return {"timing_s/gen": sampling, "timing_s/reward": total - sampling}

    def _acceptance(self) -> dict[str, float]:
        """The share of a draft's tokens that the policy has accepted since the last step, if there were any."""
        own = Metrics()
        if (runner := self._pool.runner) and runner.gate.drafts.count:
            own["rollout/draft_acceptance"].merge(runner.gate.drafts)
            runner.gate.drafts = Summary()
        return own.reduce(self._ranks.gather).to_dict()

    def _for_training(self, group: Group) -> Group:
        if (index := self.settings.greedy_index) is None:
            return group
        return replace(group, trajectories=group.trajectories[:index], greedy=group.trajectories[index])

    def _new_group(self, draw: int) -> Group:
        task = self.tasks.get(draw)
        return Group.new(draw, task, self.tokenise(task), self.settings.n)
