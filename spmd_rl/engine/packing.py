"""A micro-batch as one flat row of tokens, in segments that may continue a shared parent."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch


class Segment(NamedTuple):
    """Its tokens attend causally to its parent's tokens and to its own."""

    start: int
    end: int
    parent: int | None


class VarlenMetadata:
    """What attention needs to know about a packed row. Each segment's keys are those along its path."""

    def __init__(self, segments: list[Segment], device: torch.device) -> None:
        paths: list[np.ndarray] = []
        for start, end, parent in segments:
            own = np.arange(start, end)
            paths.append(own if parent is None else np.concatenate([paths[parent], own]))
        self.query_lengths = [end - start for start, end, _ in segments]
        self.key_lengths = [len(path) for path in paths]
        self.max_seqlen_q, self.max_seqlen_k = max(self.query_lengths), max(self.key_lengths)
        self.cu_seqlens_q = torch.tensor(np.cumsum([0, *self.query_lengths]), dtype=torch.int32, device=device)
        self.cu_seqlens_k = torch.tensor(np.cumsum([0, *self.key_lengths]), dtype=torch.int32, device=device)
        self.key_index = torch.tensor(np.concatenate(paths), device=device)


class PackedRow(NamedTuple):
    """The hidden state at `predictors[i]` predicts `targets[i]`: trained tokens, sequence by sequence."""

    token_ids: torch.Tensor
    positions: torch.Tensor
    predictors: torch.Tensor
    targets: torch.Tensor
    varlen: VarlenMetadata


def pack(
    prompts: Sequence[np.ndarray],
    responses: Sequence[np.ndarray],
    masks: Sequence[np.ndarray],
    units: Sequence[int],
    device: torch.device,
) -> PackedRow:
    """Adjacent sequences with the same `units` value have the same prompt, which is laid down once."""
    segments: list[Segment] = []
    tokens, positions, predictors, targets = [], [], [], []

    def add_segment(ids: np.ndarray, first_position: int, parent: int | None) -> int:
        start = segments[-1].end if segments else 0
        segments.append(Segment(start, start + len(ids), parent))
        tokens.append(ids)
        positions.append(np.arange(len(ids)) + first_position)
        return len(segments) - 1

    parent = None
    for row, (prompt, response, mask) in enumerate(zip(prompts, responses, masks, strict=True)):
        if row == 0 or units[row] != units[row - 1]:
            is_shared = row + 1 < len(units) and units[row + 1] == units[row] and len(prompt) > 1
            parent = add_segment(prompt[:-1], 0, None) if is_shared else None
        # The prompt's last token goes with the response, so every predictor lies in the response's segment.
        skipped = 0 if parent is None else len(prompt) - 1
        add_segment(np.concatenate([prompt, response])[skipped:-1], skipped, parent)
        trained = np.flatnonzero(mask)
        predictors.append(segments[-1].end - len(response) + trained)
        targets.append(response[trained])
    columns = (tokens, positions, predictors, targets)
    ids, places, sources, wanted = (torch.tensor(np.concatenate(c), dtype=torch.long, device=device) for c in columns)
    return PackedRow(ids, places, sources, wanted, VarlenMetadata(segments, device))


def filler(device: torch.device) -> PackedRow:
    """For a rank that is short of micro-batches, which must still take part in FSDP's collectives."""
    return pack([np.zeros(4, int)], [np.zeros(4, int)], [np.ones(4, bool)], [0], device)
