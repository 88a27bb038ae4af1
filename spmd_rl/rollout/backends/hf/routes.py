"""Notes the experts that the hf engine's tokens visit."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from spmd_rl.models.experts import experts_by_layer
from spmd_rl.types import ROUTE_DTYPE


@contextmanager
def noting_routes(model: Any, is_on: bool) -> Iterator[dict[int, np.ndarray]]:
    """Gives, by layer, the experts of each token of the latest forward."""
    chosen: dict[int, np.ndarray] = {}

    def note(layer: int, experts: Any, inputs: tuple[Any, ...]) -> None:
        chosen[layer] = inputs[1].cpu().numpy()

    with ExitStack() as hooks:
        for layer, (_, experts) in experts_by_layer(model).items() if is_on else ():
            hooks.enter_context(experts.register_forward_pre_hook(partial(note, layer)))
        yield chosen


def routes_by_row(chosen: dict[int, np.ndarray], layers: int, rows: int) -> list[list[bytes]]:
    """As Sequence holds them."""
    dense = np.zeros_like(next(iter(chosen.values())))
    routes = np.stack([chosen.get(layer, dense) for layer in range(layers)], axis=1).astype(ROUTE_DTYPE)
    return [[token.tobytes() for token in row] for row in np.split(routes, rows)]
