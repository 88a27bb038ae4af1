"""Metrics as sums that add up over micro-batches and ranks, and stay on the device until the end."""

import numpy as np
import torch
from torch import Tensor

from spmd_rl.parallel.ranks import Ranks

Figures = dict[str, Tensor]


def total(values: Tensor) -> Tensor:
    return values.detach().double().sum()[None]


def mean(values: Tensor, where: Tensor | None = None) -> Tensor:
    counts = torch.ones_like(values) if where is None else where
    return torch.cat([total(values * counts), total(counts)])


def reduce_figures(parts: list[Figures], ranks: Ranks) -> dict[str, float]:
    """The same on all ranks. A mean over nothing is left out."""
    own = {name: torch.stack([part[name] for part in parts]).sum(0).tolist() for name in parts[0]}
    gathered, metrics = ranks.gather(own), {}
    for name in own:
        value, *count = np.sum([each[name] for each in gathered], axis=0).tolist()
        if count != [0]:
            metrics[name] = value / (count[0] if count else 1)
    return metrics


def average(results: list[dict[str, float]]) -> dict[str, float]:
    """Each metric over the results that have it."""
    names = dict.fromkeys(name for result in results for name in result)
    return {name: float(np.mean([result[name] for result in results if name in result])) for name in names}
