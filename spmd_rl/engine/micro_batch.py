"""A micro-batch on the device: its packed row, and one value per trained token for the loss."""

from dataclasses import dataclass

import numpy as np
import torch

from spmd_rl.algorithms.losses import policy_aggregation, token_weights
from spmd_rl.balance.distribute import MiniBatch
from spmd_rl.batch import DataProto
from spmd_rl.config.schema import ActorConfig
from spmd_rl.engine.packing import PackedRow, dummy_row, number_images, pack, routes_of
from spmd_rl.types import TOKEN_ARRAYS

_NUMBERS = [name for name, declared in TOKEN_ARRAYS.items() if declared["dtype"] != "object"]


@dataclass
class MicroBatch:
    """A rank that is short of micro-batches gets fillers for FSDP's collectives: a dummy row, and no trained token."""

    packed: PackedRow
    rows: dict[str, torch.Tensor]  # the DataProto's columns, on the host
    lengths: torch.Tensor  # trained tokens per sequence
    weights: torch.Tensor  # of each token in the loss
    policy_weights: torch.Tensor  # the same in the policy's loss, which may have an aggregation of its own
    # Sequence's arrays of numbers, and "advantages". Before the first update, models add their "old", "reference" and
    # "teacher" log-probs, and the critic's "values" and "returns".
    arrays: dict[str, torch.Tensor]

    def counted(self, values: torch.Tensor) -> torch.Tensor:
        """A model's outputs for the row, or none of them in a filler."""
        return values[: len(self.weights)]


def to_device(
    rows: DataProto, step: MiniBatch, config: ActorConfig, max_response_length: int, device: torch.device
) -> MicroBatch:
    counts = rows.batch["trained_tokens"]
    columns = {name: list(rows.non_tensor_batch[name]) for name in TOKEN_ARRAYS}
    masks = columns["loss_mask"]

    def weights(mode: str) -> torch.Tensor:
        sizes = rows.batch["trajectory_tokens"].repeat_interleave(counts)
        return token_weights(mode, sizes, step.trained_tokens, step.trajectories, max_response_length).to(device)

    def trained(name: str) -> torch.Tensor:
        values = np.concatenate(columns[name])[np.concatenate(masks)] if masks else []
        return torch.tensor(np.asarray(values, TOKEN_ARRAYS[name]["dtype"]), device=device)

    advantages = rows.batch["advantage"].repeat_interleave(counts).to(device)
    return MicroBatch(
        _packed(rows, config.share_prefix, device) if masks else dummy_row(1, 4, device),
        rows=dict(rows.batch.items()),
        lengths=counts.to(device),
        weights=weights(config.loss_agg_mode),
        policy_weights=weights(policy_aggregation(config)),
        arrays={name: trained(name) for name in _NUMBERS} | {"advantages": advantages},
    )


def _packed(rows: DataProto, share_prefix: bool, device: torch.device) -> PackedRow:
    columns = {name: list(column) for name, column in rows.non_tensor_batch.items()}
    ids, images = number_images(columns["token_ids"], columns["image_tokens"])
    row = pack(ids, columns["loss_mask"], device, share_prefix)
    return row._replace(images=images, routes=routes_of(row.varlen.tree, columns["routed_experts"], device))
