"""A prefix tree cut at its branches, and put in an order in which a recurrent layer can run it."""

from typing import NamedTuple

import numpy as np
import torch

from spmd_rl.balance.tree import PrefixTree

_NO_TOKEN = -1


class Level(NamedTuple):
    """Pieces that lie side by side, and can run at once."""

    lengths: list[int]
    bounds: torch.Tensor
    bounds_on_host: torch.Tensor
    parents: torch.Tensor  # the piece whose last state each starts from, counted from 1 over all levels; 0 for none


class Pieces:
    """A piece is a run of tokens without a branch. It comes after its parent, with `context` earlier tokens before it.

    A causal convolution over these rows therefore sees each token's own history, and needs no state.
    """

    def __init__(self, tree: PrefixTree, context: int, device: torch.device) -> None:
        previous = _previous_tokens(tree)
        starts, ends, parents = _cut(previous)
        levels = _levels(parents)
        order = np.concatenate(levels)
        before = [starts]
        for _ in range(context):
            before.append(np.append(previous, _NO_TOKEN)[before[-1]])
        history = np.stack(before[::-1], axis=1)[:, :-1]
        tokens = np.concatenate([part for n in order for part in (history[n], np.arange(starts[n], ends[n]))])
        lengths = ends - starts + context
        is_own = np.concatenate([np.arange(lengths[n]) >= context for n in order])
        numbers = np.append(np.argsort(order) + 1, 0)
        self.count = len(order)
        self.tokens = torch.tensor(tokens + 1, device=device)  # of each row, counted from 1; 0 before a sequence
        self.is_own = torch.tensor(is_own, device=device)  # false in the rows of context
        self.rows = torch.tensor(np.flatnonzero(is_own)[np.argsort(tokens[is_own])], device=device)  # of each token
        self.levels = [_level(lengths[level], numbers[parents[level]], device) for level in levels]


def _previous_tokens(tree: PrefixTree) -> np.ndarray:
    previous = np.arange(len(tree.token_ids)) - 1
    for row, added in tree.segments:
        path = tree.paths[row]
        previous[path[-added]] = path[-added - 1] if added < len(path) else _NO_TOKEN
    return previous


def _cut(previous: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each piece's first token, its end, and its parent piece or -1."""
    jumps = np.flatnonzero(previous != np.arange(len(previous)) - 1)
    starts = np.unique(np.concatenate([[0], jumps, previous[jumps] + 1]))
    parents = np.searchsorted(starts, previous[starts], side="right") - 1
    return starts, np.append(starts[1:], len(previous)), parents


def _levels(parents: np.ndarray) -> list[np.ndarray]:
    """The pieces by depth. All leaves go last, since they are the long ones, and a level lasts as its longest."""
    depths = np.zeros(len(parents), int)
    for piece, parent in enumerate(parents):
        depths[piece] = 0 if parent < 0 else depths[parent] + 1
    depths[~np.isin(np.arange(len(parents)), parents)] = len(parents)
    return [np.flatnonzero(depths == depth) for depth in np.unique(depths)]


def _level(lengths: np.ndarray, parents: np.ndarray, device: torch.device) -> Level:
    bounds = torch.tensor(np.cumsum([0, *lengths]))
    return Level(lengths.tolist(), bounds.to(device), bounds, torch.tensor(parents, device=device))
