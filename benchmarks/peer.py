"""The faster of TRL's GRPOTrainer and its tree packing, with Liger's kernels, fed by a stock SGLang engine.

Short trials pick between them, and the size of a micro-batch.
As on our side: float32 weights with bfloat16 compute, fused AdamW, no KL term, one update per rollout.
"""

import gc
import math
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.measuring import card_peak_gib, medians, record
from benchmarks.reward import compute_score
from benchmarks.stock_engine import StockEngine
from benchmarks.tree_peer import TreeTrainer
from benchmarks.workloads import CASES, SAMPLES, Workload
from spmd_rl.config.load import load_config

Sampler = Callable[[int], tuple[list[list[int]], list[list[int]]]]  # a step's prompts and responses
_MOST_TOKENS = {False: 40_000, True: 80_000}  # worth trying in a micro-batch, without and with recomputation
_MOST_TREE_TOKENS = 32768


class Trial(NamedTuple):
    label: str
    seconds: float  # estimated, for an update
    train: Callable[[Sampler, int], list[list[float]]]  # takes steps, and gives the times within each


def measure(cases: list[str], steps: int, folder: Path, settings: list[str]) -> None:
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    model = folder / CASES[cases[0]].shape
    engine = StockEngine(model, load_config(["model.path=m", "data.train_files=d", *settings]).rollout.engine_kwargs)
    if "generate" in cases:
        workload, start = CASES["generate"].workload, time.perf_counter()
        engine.in_one_call(_prompts(workload), workload.lengths(0))
        record(folder, "peer", "generate", {"rollout_s": time.perf_counter() - start})
    engine.sleep()
    peer = Peer(model, folder / "trl")
    for name in (name for name in cases if name != "generate"):
        trials = peer.tune(CASES[name].workload)
        best = min(trials, key=lambda trial: trial.seconds)
        with card_peak_gib() as peak:
            figures = medians(peer.run(CASES[name].workload, engine, steps, best)) | {"peak_gib": peak()}
        tried = {trial.label: round(trial.seconds, 1) for trial in trials}
        record(folder, "peer", name, figures | {"micro_batch": best.label, "estimates_s": tried})
    engine.shutdown()


class _Clock(TrainerCallback):
    """The time at which each micro-batch ended, by step."""

    def __init__(self) -> None:
        self.steps: list[list[float]] = []

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.steps.append([_now()])

    def on_substep_end(self, *args: Any, **kwargs: Any) -> None:
        self.steps[-1].append(_now())

    on_step_end = on_substep_end


class Peer:
    def __init__(self, model: Path, folder: Path) -> None:
        self._folder, self._tokenizer = folder, AutoTokenizer.from_pretrained(model)
        self._model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        if torch.cuda.is_available():
            from liger_kernel.transformers import apply_liger_kernel_to_qwen2

            apply_liger_kernel_to_qwen2(model=self._model.cuda(), fused_linear_cross_entropy=False)  # TRL has its own

    def tune(self, workload: Workload) -> list[Trial]:
        """For trees and for padded batches, ever smaller sizes while that gains; and the largest with recomputation."""
        trials = [*_while_gaining(self._trees(workload)), *_while_gaining(self._padded(workload, recompute=False))]
        return [*trials, *islice(self._padded(workload, recompute=True), 1)]

    def run(self, workload: Workload, engine: StockEngine, steps: int, trial: Trial) -> list[dict]:
        prompts, figures = _prompts(workload), []

        def sample(step: int) -> tuple[list[list[int]], list[list[int]]]:
            start, lengths = _now(), workload.lengths(step)
            engine.wake(self._model.named_parameters())
            woken, outputs, sampled = _now(), engine.one_request_each(prompts, lengths), _now()
            engine.sleep()
            assert [len(output["output_ids"]) for output in outputs] == lengths
            tokens = sum(lengths) + sum(map(len, prompts))
            figures.append(
                {"rollout_s": sampled - woken, "hand_over_s": woken - start + _now() - sampled, "tokens": tokens}
            )
            return prompts, [list(output["output_ids"]) for output in outputs]

        for step, times in zip(figures, trial.train(sample, steps), strict=True):
            step["step_s"] = times[-1] - times[0]
            step["update_s"] = step["step_s"] - step["rollout_s"] - step["hand_over_s"]
        return figures

    def _trees(self, workload: Workload) -> Iterator[Trial]:
        """The budgets that fit, from the largest down. Each is tried on the groups of about two micro-batches."""
        prompts = _prompts(workload)
        responses = [[1 + number % 50] * length for number, length in enumerate(workload.lengths(1))]
        tokens = workload.prompts * workload.prompt_length + sum(map(len, responses))
        budget = _MOST_TREE_TOKENS
        while budget >= workload.prompt_length + workload.cap:
            groups = min(workload.prompts, math.ceil(2 * budget / tokens * workload.prompts))
            part = prompts[: groups * SAMPLES], responses[: groups * SAMPLES]
            share = (groups * workload.prompt_length + sum(map(len, part[1]))) / tokens
            try:
                _, (start, end) = self._train_on_trees(lambda step, part=part: part, 2, budget)
                yield Trial(f"trees of {budget}", (end - start) / share, partial(self._train_on_trees, budget=budget))
            except torch.OutOfMemoryError:
                print(f"trees of {budget} tokens do not fit", flush=True)
            budget //= 2

    def _train_on_trees(self, sample: Sampler, steps: int, budget: int) -> list[list[float]]:
        self._reset()
        trainer, times = TreeTrainer(self._model, budget), []
        for step in range(steps):
            start = _now()
            prompts, responses = sample(step)
            trainer.update(prompts, responses, _rewards(self._tokenizer.batch_decode(responses)))
            times.append([start, _now()])
        return times

    def _padded(self, workload: Workload, recompute: bool) -> Iterator[Trial]:
        """The sizes that fit, from the largest down."""
        size = 2 ** int(math.log2(_MOST_TOKENS[recompute] / (workload.prompt_length + workload.cap)))
        size = min(size, workload.prompts * SAMPLES // 4)
        while size:
            try:
                train = partial(self._train, rows=workload.prompts * SAMPLES, size=size, recompute=recompute)
                yield Trial(f"{size}{' recomputed' * recompute}", self._estimate(workload, size, recompute), train)
            except torch.OutOfMemoryError:
                print(f"micro-batches of {size} do not fit (recompute={recompute})", flush=True)
            size //= 2

    def _estimate(self, workload: Workload, size: int, recompute: bool) -> float:
        trial = workload.trial_micro_batches(size)
        widths = [8, *(width for width, _ in trial)]  # the first one's time includes the rollout's
        responses = [[1 + number % 50] * width for width in widths for number in range(size)]
        prompts = _prompts(workload)[:1] * len(responses)
        times = self._train(lambda step: (prompts, responses), 2, len(responses), size, recompute, group=len(widths))[1]
        return sum((end - start) * count for (start, end), (_, count) in zip(pairwise(times[1:]), trial, strict=True))

    def _train(
        self, sample: Sampler, steps: int, rows: int, size: int, recompute: bool, group: int = SAMPLES
    ) -> list[list[float]]:
        def rollout(prompts: list[str], trainer: Any) -> dict[str, Any]:
            prompt_ids, responses = sample(trainer.state.global_step)
            return {"prompt_ids": prompt_ids, "completion_ids": responses, "logprobs": None}

        self._reset()
        arguments = GRPOConfig(
            output_dir=str(self._folder),
            per_device_train_batch_size=size,
            gradient_accumulation_steps=rows // size,
            num_generations=group,
            gradient_checkpointing=recompute,
            max_steps=steps,
            **(
                {"bf16": True, "optim": "adamw_torch_fused"}
                if torch.cuda.is_available()
                else {"use_cpu": True, "bf16": False}
            ),
            **{"save_strategy": "no", "logging_strategy": "no", "report_to": "none", "disable_tqdm": True},
        )
        data, clock = Dataset.from_dict({"prompt": ["a"] * (rows // group * steps)}), _Clock()
        trainer = GRPOTrainer(
            self._model,
            _rewards,
            arguments,
            data,
            processing_class=self._tokenizer,
            callbacks=[clock],
            rollout_func=rollout,
        )
        try:
            trainer.train()
        finally:
            for name in ("forward", "_original_forward"):  # each trainer wraps it anew
                vars(self._model).pop(name, None)
            trainer.accelerator.free_memory()
            trainer.optimizer = trainer.lr_scheduler = trainer.callback_handler = None  # or its moments stay
        return clock.steps

    def _reset(self) -> None:
        self._model.zero_grad()
        self._model.gradient_checkpointing_disable()
        gc.collect()
        torch.cuda.empty_cache()


def _while_gaining(trials: Iterator[Trial]) -> Iterator[Trial]:
    best = math.inf
    for trial in trials:
        yield trial
        if trial.seconds > best:
            return
        best = trial.seconds


def _rewards(completions: list[str], **columns: Any) -> list[float]:
    return [compute_score("", text, None, None) for text in completions]


def _prompts(workload: Workload) -> list[list[int]]:
    return [ids for ids in workload.prompt_ids() for _ in range(SAMPLES)]


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()
