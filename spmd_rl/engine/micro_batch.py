"""A micro-batch on the device: its packed row, and one value per trained token for the loss."""

from dataclasses import dataclass

import numpy as np
import torch

from spmd_rl.algorithms.losses import token_weights
from spmd_rl.balance.distribute import MiniBatch
from spmd_rl.batch import DataProto
from spmd_rl.engine.packing import PackedRow, filler, pack


@dataclass
class MicroBatch:
    """A filler has a row to compute, and no tokens that count."""

    row: PackedRow
    advantages: torch.Tensor
    weights: torch.Tensor
    sampler_log_probs: torch.Tensor
    is_stale: torch.Tensor  # sampled by earlier weights
    old_log_probs: torch.Tensor | None = None
    reference_log_probs: torch.Tensor | None = None

    def counted(self, values: torch.Tensor) -> torch.Tensor:
        return values[: len(self.weights)]


def to_device(rows: DataProto, step: MiniBatch, mode: str, max_length: int, device: torch.device) -> MicroBatch:
    counts, columns = rows.batch["trained_tokens"], rows.non_tensor_batch
    if not counts.sum():
        nothing = torch.zeros(0, device=device)
        return MicroBatch(filler(device), nothing, nothing, nothing, nothing.bool())
    prompts, responses, masks = (list(columns[name]) for name in ("prompt_ids", "response_ids", "response_mask"))
    weights = token_weights(mode, counts.repeat_interleave(counts), step.trained_tokens, step.sequences, max_length)
    sampled, is_stale = (
        torch.tensor(np.concatenate(list(columns[name]))[np.concatenate(masks)], device=device)
        for name in ("rollout_log_probs", "is_stale")
    )
    return MicroBatch(
        pack(prompts, responses, masks, rows.batch["unit"].tolist(), device),
        advantages=rows.batch["advantage"].repeat_interleave(counts).to(device),
        weights=weights.to(device),
        sampler_log_probs=sampled,
        is_stale=is_stale,
    )
