"""A transformers causal LM under FSDP2, which maps packed rows to log-probs or values."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch._inductor.config
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from spmd_rl.engine.expert_parallel import among_all_experts, send_tokens_to_experts
from spmd_rl.engine.gated_delta import accept_pieces
from spmd_rl.engine.head import Head, LogProbHead
from spmd_rl.engine.listed_experts import give_idle_experts_gradients
from spmd_rl.engine.memory.offload import OffloadedWeights
from spmd_rl.engine.packing import PackedRow
from spmd_rl.engine.pieces import Pieces
from spmd_rl.engine.probe import check_delta_kernel, check_head, packing_obstacle
from spmd_rl.engine.routing import Routing
from spmd_rl.engine.tower import decode_with_images
from spmd_rl.engine.ulysses import Whole, split_among
from spmd_rl.models.experts import experts_by_layer, keep_own_experts, split_parameters
from spmd_rl.models.instantiate import as_on_disk, compute_dtype, saved_tensors, trained_tensors
from spmd_rl.models.lora import adapter_tensors
from spmd_rl.models.spec import ModelSpec
from spmd_rl.parallel.topology import Trainers


class _Root(nn.Module):
    """FSDP gathers embeddings and head around this module's forward, so any use of the model goes through it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


class ShardedModel:
    """A model on all trainers. It stays in eval mode, since dropout would make its log-probs unlike the engine's."""

    def __init__(self, model: Any, head: Head, trainers: Trainers, keep_gathered: bool, is_offloaded: bool) -> None:
        """Parameters that require a gradient get float32 master weights."""
        self.model = model.eval()
        self._head = head
        self.trainers = trainers
        self.keeps_gathered = keep_gathered
        self.device = trainers.everyone.device
        self.dtype = compute_dtype(trainers.everyone.device)
        self.spec = ModelSpec.of(model.config)
        self._layers = self.spec.layers(model)
        for layer in self.spec.delta_layers(model):
            accept_pieces(layer)
        give_idle_experts_gradients(model)
        self.routing: Routing | None = None  # a policy with experts is given one
        self._split = split_parameters(keep_own_experts(model, trainers.ep_group.rank, trainers.ep_group.size))
        self._root = _Root(model)
        self._shard()
        # Taken now: while a forward runs, the modules hold gathered copies under the same names.
        tensors = saved_tensors(model)
        trained = trained_tensors(model)
        parameters = dict(model.named_parameters())
        self.parameters: dict[str, Any] = {name: p for name, p in parameters.items() if p.requires_grad}
        self.packing_obstacle = self._probe()
        self._offloaded = OffloadedWeights(parameters) if is_offloaded else None
        self._tensors = self.as_whole(tensors | (self._offloaded.on_host if self._offloaded else {}))
        self.trained_tensors = {name: self._tensors[name] for name in trained}
        self._adapters = adapter_tensors(self._tensors)

    def on_device(self, is_training: bool = False) -> AbstractContextManager[None]:
        """Brings offloaded weights to the device. Every pass and optimizer step must lie inside this."""
        return self._offloaded.on_device(is_training) if self._offloaded else nullcontext()

    def as_whole(self, tensors: dict[str, Any]) -> dict[str, Any]:
        """The tensors by parameter name, with this rank's experts seen as a part of all."""
        return tensors | {
            name: among_all_experts(tensors[name], self.trainers) for name in self._split if name in tensors
        }

    def speed_up(self, compile_layers: bool, recompute: bool) -> None:
        if compile_layers:
            # Sizes that happen to be equal at first would be assumed equal, and compiled again later.
            torch.fx.experimental._config.use_duck_shape = False
            torch._dynamo.config.specialize_float = True  # scales and epsilons never change
            # Both decide by the number of tokens, and so would compile again.
            torch._inductor.config.shape_padding = False
            torch._inductor.config.triton.mix_order_reduction = False
            # Policy, reference and critic share their layers' code, and each runs with and without gradients.
            torch._dynamo.config.recompile_limit = 64
            if isinstance(self._head, LogProbHead):
                self._head.compile()
        for layer in self._layers:
            if compile_layers and not self.packing_obstacle:
                layer.forward = torch.compile(layer.forward, dynamic=True)
            if recompute:
                layer.forward = partial(_recomputed, layer.forward)

    def predict(self, row: PackedRow, *per_target: torch.Tensor, **options: Any) -> tuple[torch.Tensor, ...]:
        """For each of the row's targets: its log-prob and entropy, or the value before it. The rest is for the head."""

        def work() -> tuple[torch.Tensor, ...]:
            hidden = self._decode(row, packed=not self.packing_obstacle)
            split = split_among(self.trainers.sp_group, len(row.targets))
            hidden = hidden.index_select(0, split.own(row.predictors))
            own = map(split.own, (row.targets, *per_target))
            return tuple(map(split.joined, self._head(hidden, self.model.get_output_embeddings(), *own, **options)))

        if not self.routing:
            return self._root(work)
        routes = None if row.routes is None else split_among(self.trainers.sp_group, len(row.routes)).own(row.routes)
        with self.routing.following(routes):
            return self._root(work)

    def expect_more(self, more: bool) -> None:
        """Tells FSDP whether another micro-batch follows, so that it reshards and reduces only after the last."""
        root: Any = self._root
        if self.keeps_gathered:
            root.set_reshard_after_backward(not more)
            root.set_requires_gradient_sync(not more)
        elif self.trainers.replicas.size > 1:
            root.set_requires_all_reduce(not more)

    def release_gathered(self) -> None:
        """Drops gathered weights. Call it after forwards without a backward, or the next would use old weights."""
        for module in self._root.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def named_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Whole tensors in the compute dtype, a layer at a time. All ranks must consume this together."""
        return as_on_disk(self.model, self._tensors, lambda names: {name: self._gather(name) for name in names})

    def adapters(self) -> dict[str, torch.Tensor]:
        """LoRA's whole tensors, if there are any. All ranks must call this together."""
        return {name: self._gather(name) for name in self._adapters}

    def _gather(self, name: str) -> torch.Tensor:
        self.trainers.everyone.status.progress()
        tensor = self._tensors[name].detach()
        dtype = torch.float32 if name in self._adapters else self.dtype
        if not isinstance(tensor, DTensor):
            return tensor
        shard = tensor.to_local().to(self.device).to(dtype)
        if self.trainers.shards.size == 1:
            return shard
        # Not the tensor's own mesh: an offloaded one's is on the host, and nothing can be sent over that.
        mesh = self.trainers.all_experts_mesh if name in self._split else self.trainers.mesh
        placements = tensor.placements
        return DTensor.from_local(shard, mesh, placements, shape=tensor.shape, stride=tensor.stride()).full_tensor()

    def _shard(self) -> None:
        """Casts and shards one layer at a time, so that no rank holds the whole model in float32."""
        precision = MixedPrecisionPolicy(self.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        experts = [module for _, module in experts_by_layer(self.model).values() if self._split]
        for module in experts:
            send_tokens_to_experts(module, self.trainers.ep_group)
        for module in (*experts, *self._layers, self._root):
            for parameter in module.parameters():
                if not isinstance(parameter, DTensor):
                    dtype = torch.float32 if parameter.requires_grad else self.dtype
                    parameter.data = parameter.data.to(self.device).to(dtype)
            reshard = module is not self._root and not self.keeps_gathered
            mesh = self.trainers.own_experts_mesh if module in experts else self.trainers.mesh
            fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=reshard)
            self.trainers.everyone.status.progress()

    def _decode(self, row: PackedRow, packed: bool) -> torch.Tensor:
        split = split_among(self.trainers.sp_group, len(row.token_ids)) if packed else Whole()
        packing = {"position_ids": split.own(row.positions)[None], "varlen_metadata": row.varlen, "token_split": split}
        if packed and self.spec.delta:
            packing["pieces"] = Pieces(row.varlen.tree, self.spec.delta.context, self.device)
        inputs = {"input_ids": split.own(row.token_ids)[None], **(packing if packed else {})}
        if packed and getattr(self.model, "vision", None):
            return split.joined(decode_with_images(self.model, row, split, inputs))
        return split.joined(self.spec.decoder(self.model)(**inputs, use_cache=False)[0][0])

    @torch.no_grad()
    def _probe(self) -> str | None:
        device = self.device
        native = self.model.config._attn_implementation
        if self.spec.delta:
            check_delta_kernel(self.spec.delta, device, self.dtype)
        if isinstance(head := self._head, LogProbHead):
            self._root(lambda: check_head(self.model, self.spec, head, device))
        found = packing_obstacle(self.model, self.spec, lambda *args: self._root(lambda: self._decode(*args)), device)
        self.release_gathered()
        obstacle = next(filter(None, self.trainers.everyone.gather(found)), None)
        if obstacle:
            self.model.set_attn_implementation(native)
        return obstacle


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
