"""The policy's routing: how evenly its experts are loaded, and replay of those that the engine chose."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from spmd_rl.errors import RunError
from spmd_rl.models.experts import experts_by_layer
from spmd_rl.models.spec import ModelSpec
from spmd_rl.parallel.ranks import Ranks


class Routing:
    def __init__(self, model: Any, replays: bool, device: torch.device) -> None:
        self._spec = ModelSpec.of(model.config)
        self._layers = experts_by_layer(model)
        own = (experts.num_experts * getattr(experts, "ep_size", 1) for _, experts in self._layers.values())
        experts = max([self._spec.experts, *own])  # a config may give their number under any name
        self._load = torch.zeros(self._spec.config.num_hidden_layers, experts, device=device).long()
        self._replayed = torch.zeros(3, device=device).long()  # visits to a layer: all, with a route, with another
        self._routes: Tensor | None = None
        self._is_counting = False
        for layer, (block, module) in self._layers.items():
            # Not a hook: code that was compiled for a critic's layer, which has none, would be reused without it.
            module.forward = partial(self._counted, self._load[layer], module.forward)
            if replays:
                block.forward = torch.compiler.disable(partial(self._replay, layer, block.forward))

    @contextmanager
    def following(self, routes: Tensor | None) -> Iterator[None]:
        """Goes around a forward. `routes` stay in force after it, for layers that backward computes again."""
        self._routes = None if routes is None else routes.unflatten(1, (-1, self._spec.active_experts))
        self._is_counting = torch.is_grad_enabled()
        yield
        self._is_counting = False

    def reset(self) -> None:
        self._load.zero_()
        self._replayed.zero_()

    def metrics(self, ranks: Ranks) -> dict[str, float]:
        """Of all training passes since `reset`."""
        load = torch.stack(ranks.gather(self._load.cpu())).sum(0)[list(self._layers)].double()
        visits, replayed, other = torch.stack(ranks.gather(self._replayed.cpu())).sum(0).tolist()
        metrics = {"moe/load/max": (load.amax(1) / load.mean(1)).max(), "moe/load/idle": (load == 0).double().mean()}
        if replayed:
            metrics |= {"moe/replayed": replayed / visits, "moe/router_disagreement": other / replayed}
        return {name: float(value) for name, value in metrics.items()}

    def _counted(self, load: Tensor, forward: Callable[..., Tensor], *args: Tensor, **kwargs: Tensor) -> Tensor:
        self._count(load, args[1].flatten())
        return forward(*args, **kwargs)

    @torch.compiler.disable  # a layer that backward computes again must run the same graph, and not count
    def _count(self, load: Tensor, chosen: Tensor) -> None:
        if self._is_counting:
            load.index_add_(0, chosen, torch.ones_like(chosen))

    def _replay(self, layer: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._routes is None:
            return forward(*args, **kwargs)
        routes = self._routes[:, layer].long()
        with _ChosenTopK(routes, self._spec.experts) as mode:
            output = forward(*args, **kwargs)
        if mode.own is None:
            raise RunError("rollout.enable_rollout_routing_replay: this model does not choose its experts by top-k")
        if self._is_counting:
            is_known = routes[:, 0] >= 0
            differs = (mode.own.sort().values != routes.sort().values).any(1) & is_known
            self._replayed += torch.stack([torch.ones_like(is_known), is_known, differs]).sum(1)
        return output


class _ChosenTopK(TorchFunctionMode):
    """Changes only which experts a router's top-k picks. Their weights, and so the gradient, stay the router's."""

    def __init__(self, routes: Tensor, experts: int) -> None:
        super().__init__()
        self._routes = routes
        self._scores_shape = len(routes), experts
        self.own: Tensor | None = None  # the router's choice
        self._unmasked: dict[Tensor, Tensor] = {}  # DeepSeek-V2 zeroes the scores outside the groups that it chose

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is Tensor.masked_fill:
            self._unmasked[result] = args[0]
        if func not in (torch.topk, Tensor.topk) or args[0].shape != self._scores_shape:
            return result
        if result.indices.shape != self._routes.shape:
            return result
        self.own = result.indices
        chosen = torch.where(self._routes >= 0, self._routes, result.indices)
        return torch.return_types.topk((self._unmasked.get(args[0], args[0]).gather(1, chosen), chosen))
