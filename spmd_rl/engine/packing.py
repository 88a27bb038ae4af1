"""A micro-batch as one flat row of tokens on the device: a prefix tree, and what attention must know of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from spmd_rl.balance.tree import PrefixTree, build_tree
from spmd_rl.engine.cudnn_attention import has_cudnn
from spmd_rl.images import Image, ImageToken
from spmd_rl.types import ROUTE_DTYPE

ANCESTORS_FILLER = 2  # compiled code would take a length of 0 or 1 for a constant
_LONG_SEGMENT = 3072  # from here on split_attention.py is the faster


@dataclass
class ImageBlocks:
    """Queries that see all of these keys: see tower.py. Compiled code would look into a bare list, and depend on it."""

    pairs: list[tuple[slice, slice]]


class VarlenMetadata:
    """A segment's queries are the tokens that it adds to the tree, and its keys are its whole sequence."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self.tree = tree
        paths = [tree.paths[row] for row, _ in tree.segments]
        self.query_lengths = [added for _, added in tree.segments]
        self.key_lengths = [len(path) for path in paths]
        self.max_seqlen_q = max(self.query_lengths)
        self.max_seqlen_k = max(self.key_lengths)
        self.cu_seqlens_q = torch.tensor(np.cumsum([0, *self.query_lengths]), dtype=torch.int32, device=device)
        self.cu_seqlens_k = torch.tensor(np.cumsum([0, *self.key_lengths]), dtype=torch.int32, device=device)
        self.key_index = torch.tensor(np.concatenate(paths), device=device)
        self.image_blocks: ImageBlocks | None = None
        # For long segments, the same apart: the keys before each segment, and where it begins in the row and in those.
        self.ancestors: tuple[torch.Tensor, torch.Tensor] | None = None
        if self._typical_length() >= _LONG_SEGMENT and has_cudnn(device):
            rows = [path[:-added] for path, added in zip(paths, self.query_lengths, strict=True)]
            index = torch.tensor(np.concatenate([np.zeros(ANCESTORS_FILLER, int), *rows]), device=device)
            self.ancestors = index, torch.stack([self.cu_seqlens_q, self.cu_seqlens_k - self.cu_seqlens_q])

    def _typical_length(self) -> float:
        """Of a token's segment."""
        return sum(length**2 for length in self.query_lengths) / sum(self.query_lengths)


class PackedRow(NamedTuple):
    """The hidden state at `predictors[i]` predicts `targets[i]`. Targets are the trained tokens, in the order given."""

    token_ids: torch.Tensor
    positions: torch.Tensor
    predictors: torch.Tensor
    targets: torch.Tensor
    varlen: VarlenMetadata
    images: tuple[Image, ...] = ()  # the places of the first have the id -1, those of the second -2, and so on
    routes: torch.Tensor | None = None  # for each token, the experts that the engine chose in all layers, or -1


def pack(
    sequences: Sequence[np.ndarray], loss_masks: Sequence[np.ndarray], device: torch.device, share_prefix: bool = True
) -> PackedRow:
    tree = build_tree([ids[:-1] for ids in sequences], share_prefix)  # the last token is only a target
    positions = [np.arange(len(tree.paths[row]))[-added:] for row, added in tree.segments]
    predictors = [path[mask[1:]] for path, mask in zip(tree.paths, loss_masks, strict=True)]
    targets = [ids[mask] for ids, mask in zip(sequences, loss_masks, strict=True)]

    def joined(parts: list[np.ndarray]) -> torch.Tensor:
        return torch.tensor(np.concatenate(parts), dtype=torch.long, device=device)

    varlen = VarlenMetadata(tree, device)
    return PackedRow(joined([tree.token_ids]), joined(positions), joined(predictors), joined(targets), varlen)


def number_images(
    sequences: Sequence[np.ndarray], image_tokens: Sequence[Sequence[ImageToken]]
) -> tuple[list[np.ndarray], tuple[Image, ...]]:
    """The ids and images of a PackedRow. Two sequences then share an image's places only if it is the same image."""
    numbers: dict[Image, int] = {}
    numbered = [ids.copy() for ids in sequences]
    for ids, tokens in zip(numbered, image_tokens, strict=True):
        ids[ids < 0] = [-1 - numbers.setdefault(token.image, len(numbers)) for token in tokens]
    return numbered, tuple(numbers)


def routes_of(tree: PrefixTree, routes: Sequence[np.ndarray], device: torch.device) -> torch.Tensor | None:
    """The `routes` of a PackedRow. A token that sequences share follows the one whose segment it lies in."""
    own = [route for row, added in tree.segments for route in routes[row][:-1][-added:]]
    if not (known := next(filter(None, own), None)):
        return None
    unknown = b"\xff" * len(known)
    numbers = np.frombuffer(b"".join(route or unknown for route in own), ROUTE_DTYPE)
    return torch.tensor(numbers.reshape(len(own), -1), device=device)


def dummy_row(sequences: int, length: int, device: torch.device, vocabulary: int = 1) -> PackedRow:
    """Separate sequences of random ids, each `length` tokens of prompt and as many of response."""
    ids = np.random.default_rng(0).integers(vocabulary, size=(sequences, 2 * length))
    masks = [np.arange(2 * length) >= length] * sequences
    return pack(list(ids), masks, device, share_prefix=False)
