"""The update of TRL's AsyncGRPOTrainer: its packing into prefix trees, its attention over them, and its fused head.

That trainer needs a vLLM server on another GPU and refuses Liger, so a plain loop drives its parts. Its attention
comes from the hub, which a cluster's node may not reach, so torch's `varlen_attn` stands in for that kernel.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from trl.trainer import async_grpo_trainer as packing
from trl.trainer.utils import add_fused_lm_head

from benchmarks.workloads import SAMPLES
from spmd_rl.engine.attention import _GROUPED_HEADS, varlen_attn

Ids = list[list[int]]


class TreeTrainer:
    def __init__(self, model: Any, budget: int) -> None:
        self._model, self._budget = model, budget
        self._optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)

    def update(self, prompts: Ids, responses: Ids, rewards: list[float]) -> None:
        self.backward(prompts, responses, rewards)
        torch.nn.utils.clip_grad_norm_(self._model.parameters(), 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()

    def backward(self, prompts: Ids, responses: Ids, rewards: list[float]) -> None:
        scores = np.reshape(rewards, (-1, SAMPLES))
        advantages = (scores - scores.mean(1, keepdims=True)) / (scores.std(1, ddof=1, keepdims=True) + 1e-6)
        samples = list(map(_sample, range(len(prompts)), prompts, responses, advantages.flat))
        tokens = sum(map(len, responses))
        with _on_trees(self._model):
            for row in _rows(samples, self._budget):
                batch = {name: each.to(self._model.device)[None] for name, each in row.items()}
                (self._loss(batch) / tokens).backward()

    def _loss(self, row: dict[str, torch.Tensor]) -> torch.Tensor:
        """On-policy, where no ratio is clipped."""
        inputs = {name: row[name] for name in ("input_ids", "position_ids", "shift_labels")}
        with torch.autocast("cuda", torch.bfloat16, enabled=self._model.device.type == "cuda"):
            output = self._model(**inputs, fused_lm_head=True, **packing.unpad_tree(row))
        return -(output.log_probs.flatten()[row["token_index"]] * row["advantages"]).sum()


def _sample(number: int, prompt: list[int], response: list[int], advantage: float) -> dict[str, Any]:
    length = len(prompt) + len(response)
    return {
        "input_ids": np.array(prompt + response),
        "completion_mask": np.arange(length) >= len(prompt),
        "old_log_probs": np.zeros(length),
        "sampling_mask": np.zeros(0, int),
        "sampling_mask_counts": np.zeros(length, int),
        "sampler_ids": np.zeros((length, 0), int),
        "sampler_log_probs": np.zeros((length, 0)),
        "advantage": advantage,
        "group_id": number // SAMPLES,
    }


def _rows(samples: list[dict[str, Any]], budget: int) -> Iterator[dict[str, torch.Tensor]]:
    """TRL's batcher serves a stream without end, and closes a row only when a sample does not fit."""
    filler = _sample(-SAMPLES, [-1] * (budget - 1), [-1], 0)
    for [row] in packing.TokenBudgetBatcher([*samples, filler], 1, budget, defaultdict(list)):
        yield row.pack()


@contextmanager
def _on_trees(model: Any) -> Iterator[None]:
    packing.register_tree_attention()
    model.set_attn_implementation(packing.TREE_ATTENTION)
    add_fused_lm_head(model, outputs=("log_probs", "entropy"))
    try:
        with mock.patch.object(packing, "_flash_attn", partial(SimpleNamespace, flash_attn_varlen_func=_attend)):
            yield
    finally:
        del model.forward
        model.set_attn_implementation("sdpa")


def _attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **named: Any) -> Any:
    bounds = (named[name] for name in ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"))
    return varlen_attn(query, key, value, *bounds, scale=named["softmax_scale"], window_size=(-1, 0), **_GROUPED_HEADS)
