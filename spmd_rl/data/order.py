"""Which row each draw gets. It depends on the seed and the draw's number alone, so there is no state."""

from functools import lru_cache

import numpy as np


def index_of_draw(draw: int, rows: int, seed: int, shuffle: bool) -> int:
    """Draws run on through the epochs, so a batch may span two and no row is ever left out."""
    epoch, position = divmod(draw, rows)
    return int(_permutation(rows, seed, epoch)[position]) if shuffle else position


@lru_cache(maxsize=2)
def _permutation(rows: int, seed: int, epoch: int) -> np.ndarray:
    # NumPy promises that RandomState's stream never changes; Generator's may.
    return np.random.RandomState([seed % 2**32, seed >> 32 & 0xFFFFFFFF, epoch]).permutation(rows)
