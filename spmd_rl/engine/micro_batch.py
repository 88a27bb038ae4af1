"""A micro-batch on the device: its packed row, and one value per trained token for the loss."""

from dataclasses import dataclass, field

import numpy as np
import torch
from tensordict import TensorDict

from spmd_rl.algorithms.losses import token_weights
from spmd_rl.balance.distribute import MiniBatch
from spmd_rl.batch import DataProto
from spmd_rl.config.schema import Config
from spmd_rl.engine.packing import PackedRow, filler, pack


@dataclass
class MicroBatch:
    """A filler has a row to compute, and no tokens that count."""

    row: PackedRow
    samples: TensorDict  # on the host, a row per sequence
    lengths: torch.Tensor  # trained tokens per sequence
    advantages: torch.Tensor
    weights: torch.Tensor
    policy_weights: torch.Tensor  # SAPO has an aggregation of its own
    sampler_log_probs: torch.Tensor
    is_stale: torch.Tensor  # sampled by earlier weights
    # Fixed before the first update: "old", "reference" and "teacher" log-probs, "values" and "returns".
    frozen: dict[str, torch.Tensor] = field(default_factory=dict)

    def counted(self, values: torch.Tensor) -> torch.Tensor:
        return values[: len(self.weights)]


def to_device(rows: DataProto, step: MiniBatch, config: Config, device: torch.device) -> MicroBatch:
    counts, columns = rows.batch["trained_tokens"], rows.non_tensor_batch
    prompts, responses, masks = (list(columns[name]) for name in ("prompt_ids", "response_ids", "response_mask"))

    def weights(mode: str) -> torch.Tensor:
        totals = step.trained_tokens, step.sequences, config.data.max_response_length
        return token_weights(mode, counts.repeat_interleave(counts), *totals).to(device)

    def trained(name: str, dtype: torch.dtype) -> torch.Tensor:
        values = np.concatenate(list(columns[name]))[np.concatenate(masks)] if masks else []
        return torch.tensor(values, dtype=dtype, device=device)

    mode, is_sapo = config.actor.loss_agg_mode, config.actor.policy_loss.loss_mode == "sapo"
    return MicroBatch(
        pack(prompts, responses, masks, rows.batch["unit"].tolist(), device) if masks else filler(device),
        samples=rows.batch,
        lengths=counts.to(device),
        advantages=rows.batch["advantage"].repeat_interleave(counts).to(device),
        weights=weights(mode),
        policy_weights=weights("seq-mean-token-mean" if is_sapo else mode),
        sampler_log_probs=trained("rollout_log_probs", torch.float32),
        is_stale=trained("is_stale", torch.bool),
    )
