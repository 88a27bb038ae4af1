"""Helpers for callers who hold padded batches. Training itself never pads."""

import torch


def compute_position_id_with_mask(mask: torch.Tensor) -> torch.Tensor:
    """Counts unmasked tokens from 0 along the last dimension."""
    return (mask.long().cumsum(-1) - 1).clamp(min=0)


def pad_sequence_to_length(
    tensor: torch.Tensor, length: int, pad_token_id: int, left_pad: bool = False
) -> torch.Tensor:
    """Pads the last dimension to `length`. A tensor that is long enough is returned as it is."""
    missing = length - tensor.shape[-1]
    if missing <= 0:
        return tensor
    return torch.nn.functional.pad(tensor, (missing, 0) if left_pad else (0, missing), value=pad_token_id)
