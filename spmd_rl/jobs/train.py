"""`spmd_rl train`."""

import time
from functools import partial

import torch

from spmd_rl.balance.distribute import MiniBatch
from spmd_rl.config.schema import Config
from spmd_rl.jobs.experience import add_advantages, to_batch
from spmd_rl.run.loop import Loop, run_loop
from spmd_rl.jobs.train_plan import TrainPlan
from spmd_rl.run.validation import validate
from spmd_rl.models.instantiate import NamedTensors
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.rollout.collector import Collector
from spmd_rl.rollout.episode import EpisodeFunction
from spmd_rl.rollout.weight_sync import WeightSync
from spmd_rl.run.recorder import Recorder
from spmd_rl.run.resume import Start
from spmd_rl.run.review import Reviewer


def train(config: Config, ranks: Ranks, episode: EpisodeFunction | None = None) -> None:
    """`episode` replaces the config's, for benchmarks and tests."""
    plan = TrainPlan(config, ranks)
    with plan.sampler.ending_episodes():
        run_loop(plan, lambda start: Trainer(plan, start, episode))


class Trainer(Loop):
    def __init__(self, plan: TrainPlan, start: Start, episode: EpisodeFunction | None) -> None:
        super().__init__(plan)
        self.weight_sync = _start_engine(plan, start, episode)
        self.collector, self.reviewer = Collector(plan), Reviewer(plan.config, plan.ranks)
        self.recorder = Recorder(plan, self.updater, self.collector, partial(validate, plan), start)
        self.weight_sync.sync(self._weights(), version=start.step)

    def step(self, step: int) -> dict[str, float]:
        began = time.perf_counter()
        rollout = self.collector.collect(version=step - 1)
        metrics = self.reviewer.review(rollout)
        self.weight_sync.sleep()
        batch = add_advantages(to_batch(rollout, self.config, self.plan.longest), self.plan.algorithm)
        mini_batches = self.balancer.distribute(batch)
        with self.collector.sampling_ahead(version=step - 1):
            metrics |= self._update(mini_batches, step)
        self.weight_sync.sync(self._weights(), version=step)
        metrics |= self.performance(self._tokens(len(rollout.draws), metrics), time.perf_counter() - began)
        self.recorder.write_samples(rollout)
        self.recorder.end_step(metrics)
        return metrics

    def headline(self, metrics: dict[str, float]) -> str:
        reward = metrics.get("filter/score", metrics["critic/score/mean"])  # the kept groups' says little
        teacher = f"  KL to teacher {metrics['distillation/kl']:.3f}" if "distillation/kl" in metrics else ""
        failed = sum(count for name, count in metrics.items() if name.startswith("reward/failed_"))
        failures = f" ({failed} failed)" if failed else ""
        return f"reward {reward:.3f}{failures}{teacher}  length {metrics['response_length/mean']:.0f}"

    def _update(self, mini_batches: list[MiniBatch], step: int) -> dict[str, float]:
        return self.updater.update(mini_batches, step) if self.updater else {}

    def _weights(self) -> NamedTensors | None:
        return self.updater.policy.named_weights() if self.updater else None

    def _tokens(self, groups: int, metrics: dict[str, float]) -> int:
        samples = groups * self.config.rollout.n
        return round(samples * (metrics["prompt_length/mean"] + metrics["response_length/mean"]))


def _start_engine(plan: TrainPlan, start: Start, episode: EpisodeFunction | None) -> WeightSync:
    loads = [(plan.groups_under_way, plan.recipe)]
    if plan.val_prompts:
        loads.append((len(plan.val_prompts), plan.val_recipe))
    torch.cuda.empty_cache()  # the engine sizes itself by the memory that is free
    engine = plan.sampler.start_engine(plan.engine_name, loads, episode, start.step, from_disk=False)
    plan.ranks.barrier()
    return WeightSync(engine, plan.sampler.loop, plan.config.rollout, plan.topology)
