"""What `train` and `sft` do around their steps: open the run folder, show progress, stop or finish."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property

import torch

from spmd_rl.balance.distribute import Balancer
from spmd_rl.balance.workload import Workload
from spmd_rl.config.load import dump_config
from spmd_rl.console import say
from spmd_rl.engine.memory.budget import token_budget
from spmd_rl.engine.models import Models
from spmd_rl.engine.updater import Updater
from spmd_rl.errors import NothingToLearn, Stopped
from spmd_rl.jobs.run_plan import RunPlan
from spmd_rl.run.claim import claim_folder
from spmd_rl.run.progress import progress
from spmd_rl.run.recorder import Recorder
from spmd_rl.run.resume import NEW_FOLDER, Start, prepare_folder
from spmd_rl.run.trace import trace_into
from spmd_rl.runtime.status import status
from spmd_rl.storage import atomic_file


class Loop(ABC):
    recorder: Recorder

    def __init__(self, plan: RunPlan) -> None:
        self.plan, self.config, self.ranks = plan, plan.config, plan.ranks
        self.updater: Updater | None = None  # a rank that only samples has none
        if trainers := plan.topology.trainers:
            with status.phase("load_model"):
                self.updater = Updater(plan.config, plan.sources, plan.algorithm, plan.total_steps, trainers)

    @abstractmethod
    def step(self, step: int) -> dict[str, float]: ...

    @abstractmethod
    def headline(self, metrics: dict[str, float]) -> str: ...

    def fit(self) -> None:
        recorder, total = self.recorder, self.plan.total_steps
        status.can_stop_cleanly, status.stop_file = True, self.plan.folder.stop_file
        status.enter("step")
        is_shown = self.ranks.rank == 0 and "console" in self.config.trainer.logger
        try:
            recorder.begin()
            with progress("step", recorder.step, total, is_shown) as report:
                for step in range(recorder.step + 1, total + 1):
                    with trace_into(self.plan.trace_file(step)):
                        metrics = self.step(step)
                    report(
                        step, f"{self.headline(metrics)}  {metrics['perf/throughput'] * self.ranks.size:,.0f} tokens/s"
                    )
        except (Stopped, NothingToLearn) as reason:
            recorder.save_now()
            advice = "; run the same command to go on" * isinstance(reason, Stopped)
            say(f"stopped after step {recorder.step}{', which is saved' * (recorder.step > 0)}{advice}")
            recorder.loggers.close()
            raise
        recorder.finish()
        recorder.loggers.close()

    @cached_property
    def balancer(self) -> Balancer:
        """Made at the first update, when the memory that the engine leaves can be seen."""
        models = self.updater.models if self.updater else None
        budget, packs = self.ranks.gather((self._token_budget(models), models.packs) if models else (0, False))[0]
        layout, workload = self.plan.topology.dims, Workload.of_model(self.plan.source.text_config)
        return Balancer(self.ranks, layout, workload, budget, self.config.actor.share_prefix, not packs)

    def _token_budget(self, models: Models) -> int:
        if budget := self.config.actor.ppo_max_token_len_per_gpu:
            return budget
        with status.phase("measure_memory"):
            budget = min(token_budget(model, self.plan.longest) for model in models.distinct())
        say(f"micro-batches hold up to {budget} tokens (actor.ppo_max_token_len_per_gpu)")
        return budget

    def performance(self, tokens: int, seconds: float) -> dict[str, float]:
        throughput = tokens / seconds / self.ranks.size
        figures = {"timing_s/step": seconds, "perf/total_num_tokens": tokens, "perf/throughput": throughput}
        if self.ranks.device.type == "cuda":
            figures["perf/max_memory_allocated_gb"] = max(self.ranks.gather(torch.cuda.max_memory_allocated())) / 2**30
            torch.cuda.reset_peak_memory_stats()
        return figures


def run_loop(plan: RunPlan, build: Callable[[Start], Loop]) -> None:
    with claim_folder(plan.folder.path, plan.ranks, NEW_FOLDER):
        start = plan.find_start()
        if start.is_finished:
            say(f"this run has finished already; its model is in {plan.folder.model}")
            return
        say(plan.describe(start))
        plan.ranks.on_first(lambda: _open_folder(plan, start))
        build(start).fit()


def _open_folder(plan: RunPlan, start: Start) -> None:
    prepare_folder(plan.folder, start, plan.identity)
    with atomic_file(plan.folder.config) as file:
        file.write(dump_config(plan.config).encode())
