"""TRL's GRPOTrainer at its best micro-batch size, fed by a stock SGLang engine.

As on our side: float32 weights with bfloat16 compute, fused AdamW, no KL term, one update per rollout.
"""

import gc
import math
import os
import time
from collections.abc import Callable, Iterator
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.measuring import card_peak_gib, medians, record
from benchmarks.stock_engine import StockEngine
from benchmarks.workloads import CASES, SAMPLES, Workload, compute_score
from spmd_rl.config.load import load_config

Sampler = Callable[[int], tuple[list[list[int]], list[list[int]]]]  # a step's prompts and responses
_MOST_TOKENS = {False: 40_000, True: 80_000}  # worth trying in a micro-batch, without and with recomputation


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
        recompute, size = min(trials, key=trials.__getitem__)
        with card_peak_gib() as peak:
            figures = medians(peer.run(CASES[name].workload, engine, steps, size, recompute)) | {"peak_gib": peak()}
        tried = {f"{size}{' recomputed' * again}": round(seconds, 1) for (again, size), seconds in trials.items()}
        record(folder, "peer", name, figures | {"micro_batch": size, "recompute": recompute, "estimates_s": tried})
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

    def tune(self, workload: Workload) -> dict[tuple[bool, int], float]:
        """Estimated seconds per update: ever smaller sizes while that gains, and the largest with recomputation."""
        trials: dict[tuple[bool, int], float] = {}
        for size, seconds in self._sizes_that_fit(workload, recompute=False):
            trials[False, size] = seconds
            if seconds > min(trials.values()):
                break
        return trials | {(True, size): seconds for size, seconds in islice(self._sizes_that_fit(workload, True), 1)}

    def run(self, workload: Workload, engine: StockEngine, steps: int, size: int, recompute: bool) -> list[dict]:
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

        for step, times in zip(figures, self._train(sample, len(prompts), steps, size, recompute), strict=True):
            step["step_s"] = times[-1] - times[0]
            step["update_s"] = step["step_s"] - step["rollout_s"] - step["hand_over_s"]
        return figures

    def _sizes_that_fit(self, workload: Workload, recompute: bool) -> Iterator[tuple[int, float]]:
        """From the largest down, each with its estimate."""
        size = 2 ** int(math.log2(_MOST_TOKENS[recompute] / (workload.prompt_length + workload.cap)))
        size = min(size, workload.prompts * SAMPLES // 4)
        while size:
            try:
                yield size, self._estimate(workload, size, recompute)
            except torch.OutOfMemoryError:
                print(f"micro-batches of {size} do not fit (recompute={recompute})", flush=True)
            size //= 2

    def _estimate(self, workload: Workload, size: int, recompute: bool) -> float:
        trial = workload.trial_micro_batches(size)
        widths = [8, *(width for width, _ in trial)]  # the first one's time includes the rollout's
        responses = [[1 + number % 50] * width for width in widths for number in range(size)]
        prompts = _prompts(workload)[:1] * len(responses)
        times = self._train(lambda step: (prompts, responses), len(responses), 2, size, recompute, group=len(widths))[1]
        return sum((end - start) * count for (start, end), (_, count) in zip(pairwise(times[1:]), trial, strict=True))

    def _train(
        self, sample: Sampler, rows: int, steps: int, size: int, recompute: bool, group: int = SAMPLES
    ) -> list[list[float]]:
        def rollout(prompts: list[str], trainer: Any) -> dict[str, Any]:
            prompt_ids, responses = sample(trainer.state.global_step)
            return {"prompt_ids": prompt_ids, "completion_ids": responses, "logprobs": None}

        def reward(completions: list[str], **columns: Any) -> list[float]:
            return [compute_score("", text, None, None) for text in completions]

        self._model.zero_grad()
        self._model.gradient_checkpointing_disable()
        gc.collect()
        torch.cuda.empty_cache()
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
            reward,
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


def _prompts(workload: Workload) -> list[list[int]]:
    return [ids for ids in workload.prompt_ids() for _ in range(SAMPLES)]


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()
