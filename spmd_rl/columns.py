"""The columns of the DataProto that the trainer works on. A row is one sequence, unpadded."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from spmd_rl.batch import DataProto
from spmd_rl.images import ImageToken, image_tokens
from spmd_rl.types import TOKEN_ARRAYS, Group, Sequence

_DTYPES = {int: torch.long, float: torch.float32, bool: torch.bool}


class Row(NamedTuple):
    """The tensor columns. Each array of Sequence is a further column, of numpy arrays, and so is `image_tokens`."""

    mini_batch: int
    group: int  # the draw
    trajectory: int  # counted within its group
    sequence: int  # counted within its trajectory
    trained_tokens: int
    trajectory_tokens: int  # the trained tokens of the whole trajectory
    reward: float  # the trajectory's
    advantage: float  # the trajectory's
    needs_pass: bool  # a row without it counts in the loss's denominator, but is not computed


def to_batch(groups: list[Group], draws: list[int], mini_batch_size: int, skips_zero_advantages: bool) -> DataProto:
    """The rows of this rank's groups. `draws` has those of all ranks, and each `mini_batch_size` make an update."""
    mini_batches = {draw: place // mini_batch_size for place, draw in enumerate(draws)}
    rows = [row for group in groups for row in _rows(group, mini_batches[group.draw], skips_zero_advantages)]
    tensors = {
        name: torch.tensor([getattr(row, name) for row, _ in rows], dtype=_DTYPES[kind])
        for name, kind in Row.__annotations__.items()
    }
    arrays = {
        name: [np.array(getattr(sequence, name), declared["dtype"]) for _, sequence in rows]
        for name, declared in TOKEN_ARRAYS.items()
    }
    images = [_mark_images(ids, sequence) for ids, (_, sequence) in zip(arrays["token_ids"], rows, strict=True)]
    return DataProto.from_dict(tensors, {**arrays, "image_tokens": images})


def _mark_images(ids: np.ndarray, sequence: Sequence) -> list[ImageToken]:
    """Gives each image's places a negative id of their own, so that no plan counts on sharing them with another's."""
    if tokens := image_tokens(sequence.token_ids):
        is_image = [type(token) is ImageToken for token in sequence.token_ids]
        ids[is_image] = [-1 - int(token.image.digest[:7], 16) for token in tokens]
    return tokens


def _rows(group: Group, mini_batch: int, skips_zero_advantages: bool) -> Iterator[tuple[Row, Sequence]]:
    for number, trajectory in enumerate(group.trajectories):
        counts = [sum(sequence.loss_mask) for sequence in trajectory.sequences]
        is_skipped = skips_zero_advantages and trajectory.advantage == 0
        for place, sequence in enumerate(trajectory.sequences):
            position = mini_batch, group.draw, number, place
            values = counts[place], sum(counts), trajectory.reward, trajectory.advantage
            yield Row(*position, *values, needs_pass=counts[place] > 0 and not is_skipped), sequence
