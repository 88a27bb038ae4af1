"""Prefix trees of token ids. A shared prompt, a shared system prompt and an agent's history are all computed once."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np


class PrefixTree(NamedTuple):
    """The distinct tokens of some sequences, laid out flat. Each sequence adds a segment: what no earlier one has."""

    token_ids: np.ndarray
    paths: list[np.ndarray]  # for each sequence, in the order given: where each of its tokens lies in `token_ids`
    segments: list[tuple[int, int]]  # in the order of `token_ids`: a sequence, and how many of its last tokens it adds


def build_tree(sequences: Sequence[np.ndarray], share_prefix: bool = True) -> PrefixTree:
    order = sorted(range(len(sequences)), key=lambda row: sequences[row].tobytes())
    shared = shared_lengths([sequences[row] for row in order]) if share_prefix else [0] * len(order)
    paths = {}
    path = np.arange(0)
    segments = []
    size = 0
    for row, common in zip(order, shared, strict=True):
        added = len(sequences[row]) - common
        path = paths[row] = np.concatenate([path[:common], np.arange(size, size + added)])
        size += added
        if added:
            segments.append((row, added))
    token_ids = np.concatenate([sequences[row][-added:] for row, added in segments])
    return PrefixTree(token_ids, [paths[row] for row in range(len(order))], segments)


def shared_lengths(sequences: Sequence[np.ndarray]) -> list[int]:
    """How many first tokens each sequence has in common with the one before. Sorted, they share the most."""
    lengths = [0] if len(sequences) else []
    for before, after in pairwise(sequences):
        most = min(len(before), len(after))
        differences = np.flatnonzero(before[:most] != after[:most])
        lengths.append(int(differences[0]) if len(differences) else most)
    return lengths
