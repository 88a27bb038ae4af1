"""`spmd_rl train`."""

import time
from functools import cached_property

import torch

from spmd_rl.balance.distribute import Balancer
from spmd_rl.balance.workload import Workload
from spmd_rl.config.load import dump_config
from spmd_rl.config.schema import Config
from spmd_rl.console import say
from spmd_rl.engine.actor import Actor
from spmd_rl.engine.budget import token_budget
from spmd_rl.engine.optimizer import learning_rate
from spmd_rl.errors import Stopped
from spmd_rl.jobs.collector import Collector
from spmd_rl.jobs.experience import add_advantages, to_batch
from spmd_rl.jobs.recorder import Recorder
from spmd_rl.jobs.review import Reviewer
from spmd_rl.jobs.train_plan import TrainPlan
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.parallel.status import status
from spmd_rl.rollout.episode import EpisodeFunction, single_turn
from spmd_rl.rollout.handover import Handover
from spmd_rl.run.claim import claim_folder
from spmd_rl.run.progress import progress
from spmd_rl.run.resume import NEW_FOLDER, Start, prepare_folder
from spmd_rl.run.trace import trace_into
from spmd_rl.storage import atomic_file


def train(config: Config, ranks: Ranks, episode: EpisodeFunction = single_turn) -> None:
    plan = TrainPlan(config, ranks)
    with claim_folder(plan.folder.path, ranks, NEW_FOLDER):
        start = plan.find_start()
        if start.is_finished:
            say(f"this run has finished already; its model is in {plan.folder.model}")
            return
        say(plan.describe(start))
        ranks.on_first(lambda: _open_folder(plan, start))
        Trainer(plan, start, episode).fit()


class Trainer:
    def __init__(self, plan: TrainPlan, start: Start, episode: EpisodeFunction) -> None:
        self.plan, self.config, self.ranks = plan, plan.config, plan.ranks
        with status.phase("load_model"):
            self.actor = Actor(plan.config, plan.source, plan.ranks)
        self.handover = _start_engine(plan, start, episode)
        self.collector, self.reviewer = Collector(plan), Reviewer(plan.ranks)
        self.recorder = Recorder(plan, self.actor, self.collector, start)

    def fit(self) -> None:
        recorder, total = self.recorder, self.plan.total_steps
        self.handover.sync(self.actor.policy.named_weights(), version=recorder.step)
        status.can_stop_cleanly, status.stop_file = True, self.plan.folder.stop_file
        try:
            recorder.begin()
            with progress("step", recorder.step, total, is_shown=self.ranks.rank == 0) as report:
                for step in range(recorder.step + 1, total + 1):
                    with trace_into(self.plan.trace_file(step)):
                        metrics = self.step(step)
                    report(step, _headline(metrics, self.ranks.size))
        except Stopped:
            recorder.save_and_stop()
            raise
        recorder.finish()

    def step(self, step: int) -> dict[str, float]:
        began = time.perf_counter()
        rollout = self.collector.collect(version=step - 1)
        metrics = self.reviewer.review(rollout)
        self.handover.sleep()
        batch = add_advantages(to_batch(rollout, self.config), self.config)
        mini_batches = self.balancer.distribute(batch)
        lr = learning_rate(self.config.actor.optim, step, self.plan.total_steps)
        metrics |= self.actor.update(mini_batches, lr)
        self.handover.sync(self.actor.policy.named_weights(), version=step)
        metrics |= _performance(self.plan, metrics, time.perf_counter() - began)
        self.recorder.end_step(rollout, metrics)
        return metrics

    @cached_property
    def balancer(self) -> Balancer:
        """Made at the first update, when the memory that the engine leaves can be seen."""
        settings, policy = self.config.actor, self.actor.policy
        budget = settings.ppo_max_token_len_per_gpu
        if budget is None:
            with status.phase("measure_memory"):
                budget = token_budget(policy, self.plan.recipe.max_total_length)
            say(f"micro-batches hold up to {budget} tokens (actor.ppo_max_token_len_per_gpu)")
        workload = Workload.of_model(self.plan.source.text_config)
        return Balancer(self.ranks, workload, budget, settings.share_prefix, bool(policy.packing_obstacle))


def _open_folder(plan: TrainPlan, start: Start) -> None:
    prepare_folder(plan.folder, start, plan.identity)
    with atomic_file(plan.folder.config) as file:
        file.write(dump_config(plan.config).encode())


def _start_engine(plan: TrainPlan, start: Start, episode: EpisodeFunction) -> Handover:
    loads = [(plan.groups_under_way, plan.recipe)]
    if plan.val_prompts:
        loads.append((len(plan.val_prompts), plan.val_recipe))
    torch.cuda.empty_cache()  # the engine sizes itself by the memory that is free
    engine = plan.sampler.start_engine(plan.engine_name, plan.source, loads, episode, start.step, from_disk=False)
    plan.ranks.barrier()
    return Handover(engine, plan.sampler.loop, plan.config.rollout)


def _performance(plan: TrainPlan, metrics: dict[str, float], seconds: float) -> dict[str, float]:
    samples = plan.config.data.train_batch_size * plan.recipe.n
    tokens = round(samples * (metrics["prompt_length/mean"] + metrics["response_length/mean"]))
    figures = {"timing_s/step": seconds, "perf/total_num_tokens": tokens}
    figures["perf/throughput"] = tokens / seconds / plan.ranks.size
    if plan.ranks.device.type == "cuda":
        figures["perf/max_memory_allocated_gb"] = max(plan.ranks.gather(torch.cuda.max_memory_allocated())) / 2**30
        torch.cuda.reset_peak_memory_stats()
    return figures


def _headline(metrics: dict[str, float], ranks: int) -> str:
    return (
        f"reward {metrics['critic/score/mean']:.3f}  length {metrics['response_length/mean']:.0f}  "
        f"{metrics['perf/throughput'] * ranks:,.0f} tokens/s"
    )
