"""Replaces SGLang's sampler by our kernels, through its `register_sampler_backend` hook. For 0.5.17.

Decoding is bound by the host, and SGLang's own sampler launches a kernel for each of its many small steps.
"""

from typing import Any

import torch
import triton
from sglang.srt.layers.sampler import Sampler, register_sampler_backend

from spmd_rl.rollout.backends.sglang.draw import draw_tokens
from spmd_rl.rollout.backends.sglang.patches.sleep import SafelySleepingEngine
from spmd_rl.rollout.backends.sglang.truncate import truncate


class _FusedSampler(Sampler):
    def forward(self, output: Any, batch: Any, return_logprob: bool, *others: Any) -> torch.Tensor:
        """Uses the kernels only where log-probs are returned, since those show whether the logits were finite."""
        logits = output.next_token_logits
        has_kernel = logits.is_cuda or triton.knobs.runtime.interpret
        wants_more = (
            batch.need_min_p_sampling or batch.sampling_seed is not None or any(batch.return_sampling_masks or ())
        )
        if wants_more or not (return_logprob and has_kernel):
            return super().forward(output, batch, return_logprob, *others)
        tokens, output.next_token_logprobs = draw_tokens(logits, batch.temperatures)
        if batch.need_top_k_sampling or batch.need_top_p_sampling:  # to SGLang, greedy is a top-k of 1
            truncate(logits, batch.temperatures, batch.top_ks, batch.top_ps, tokens, output.next_token_logprobs)
        self._sync_token_ids_across_tp(tokens, batch)
        return tokens


class FusedEngine(SafelySleepingEngine):
    @staticmethod
    def run_scheduler_process_func(*args: Any, **kwargs: Any) -> None:
        for backend in ("flashinfer", "pytorch"):  # under SGLang's own names, by which it picks its top-p kernels
            register_sampler_backend(backend, _FusedSampler)
        SafelySleepingEngine.run_scheduler_process_func(*args, **kwargs)
