"""A transformers causal LM under FSDP2 that maps packed rows to what its head makes of them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from spmd_rl.engine.head import Head, LogProbHead
from spmd_rl.engine.packing import PackedRow
from spmd_rl.engine.probe import check_head, packing_obstacle
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.parallel.status import status
from spmd_rl.pretrained.instantiate import as_on_disk, compute_dtype, saved_tensors, trained_tensors
from spmd_rl.pretrained.lora import adapter_tensors


class _Root(nn.Module):
    """FSDP gathers embeddings and head around this module's forward, so any use of the model goes through it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


class ShardedModel:
    """Stays in eval mode: dropout would make the trainer's log-probs differ from the sampler's."""

    def __init__(self, model: Any, head: Head, ranks: Ranks, keep_gathered: bool = False) -> None:
        """Parameters that require a gradient get float32 master weights."""
        self.model, self._head, self.ranks, self.dtype = model.eval(), head, ranks, compute_dtype(ranks.device)
        self._layers, self._root = find_layers(model), _Root(model)
        self._keep_gathered = keep_gathered
        self._shard()
        # Taken now: while a forward runs, the modules hold gathered copies under the same names.
        self.tensors, self.trained_tensors = saved_tensors(model), trained_tensors(model)
        self._adapters = adapter_tensors(self.tensors)
        self.parameters: dict[str, Any] = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.packing_obstacle = self._probe()

    def speed_up(self, compile_layers: bool, recompute: bool) -> None:
        if compile_layers:
            # Sizes that happen to be equal at first would be assumed equal, and compiled again later.
            torch.fx.experimental._config.use_duck_shape = False
            torch._dynamo.config.specialize_float = True  # scales and epsilons never change
            # Policy, reference and critic share their layers' code, and each runs with and without gradients.
            torch._dynamo.config.recompile_limit = 64
            if isinstance(self._head, LogProbHead):
                self._head.compile()
        for layer in self._layers:
            if compile_layers and not self.packing_obstacle:
                layer.forward = torch.compile(layer.forward, dynamic=True)
            if recompute:
                layer.forward = partial(_recomputed, layer.forward)

    def predict(self, row: PackedRow) -> tuple[torch.Tensor, ...]:
        """For each of the row's targets: its log-prob and entropy, or the value before it."""

        def work() -> tuple[torch.Tensor, ...]:
            hidden = self._decode(row, packed=not self.packing_obstacle).index_select(0, row.predictors)
            return self._head(hidden, self.model.get_output_embeddings(), row.targets)

        return self._root(work)

    def expect_more(self, more: bool) -> None:
        """Whether another micro-batch follows before the optimizer's step. Kept weights then stay for it."""
        if self._keep_gathered:
            root: Any = self._root
            root.set_reshard_after_backward(not more)
            root.set_requires_gradient_sync(not more)

    def update_bytes(self) -> int:
        """The memory that an update needs besides activations: gradients, and gathered weights."""
        elements = sum(parameter.numel() for parameter in self.model.parameters())
        layers = [sum(parameter.numel() for parameter in layer.parameters()) for layer in self._layers]
        in_use = elements - sum(layers) + 2 * max(layers, default=0)
        trained = sum(parameter.numel() for parameter in self.parameters.values())
        buffers = 10 * min(in_use, trained)  # their gradients, and float32 copies to reduce
        return 4 * trained // self.ranks.size + 2 * in_use + buffers + 2 * elements * self._keep_gathered

    def release_gathered(self) -> None:
        """Call after forwards that no backward follows, or the next would use weights gathered earlier."""
        for module in self._root.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def named_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Whole tensors in the compute dtype, a layer at a time. All ranks must consume this together."""
        return as_on_disk(self.model, self.tensors, lambda names: {name: self._gather(name) for name in names})

    def adapters(self) -> dict[str, torch.Tensor]:
        """Whole, and empty without LoRA. All ranks must call this together."""
        return {name: self._gather(name) for name in self._adapters}

    def _gather(self, name: str) -> torch.Tensor:
        status.progress()
        tensor, dtype = self.tensors[name].detach(), torch.float32 if name in self._adapters else self.dtype
        if not isinstance(tensor, DTensor):
            return tensor
        if self.ranks.size == 1:
            return tensor.to_local().to(dtype)
        shard: Any = tensor.to(dtype)
        return shard.full_tensor()

    def _shard(self) -> None:
        """Widens one layer at a time, so that no rank holds the whole model."""
        mesh = DeviceMesh.from_group(self.ranks.compute, self.ranks.device.type)
        precision = MixedPrecisionPolicy(self.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for module in (*self._layers, self._root):
            for parameter in module.parameters():
                if not isinstance(parameter, DTensor):
                    dtype = torch.float32 if parameter.requires_grad else self.dtype
                    parameter.data = parameter.data.to(self.ranks.device).to(dtype)
            reshard = module is not self._root and not self._keep_gathered
            fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=reshard)
            status.progress()

    def _decode(self, row: PackedRow, packed: bool) -> torch.Tensor:
        inputs = {"position_ids": row.positions[None], "packed_layout": row.layout} if packed else {}
        return self.model.base_model(input_ids=row.token_ids[None], use_cache=False, **inputs)[0][0]

    @torch.no_grad()
    def _probe(self) -> str | None:
        device, native = self.ranks.device, self.model.config._attn_implementation
        if isinstance(head := self._head, LogProbHead):
            self._root(lambda: check_head(self.model, head, device))
        found = packing_obstacle(self.model, lambda *args: self._root(lambda: self._decode(*args)), device)
        self.release_gathered()
        obstacle = next(filter(None, self.ranks.gather(found)), None)
        if obstacle:
            self.model.set_attn_implementation(native)
        return obstacle


def find_layers(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, nn.ModuleList):
        return list(module)
    return [layer for child in module.children() for layer in find_layers(child)]


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
