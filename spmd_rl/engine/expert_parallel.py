"""Expert parallelism: each rank of an ep_group has some of a layer's experts, and tokens travel to them and back."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from spmd_rl.parallel.ranks import Ranks
from spmd_rl.parallel.topology import Trainers
from spmd_rl.runtime.host_memory import mesh_on_host


def send_tokens_to_experts(experts: Any, ep_group: Ranks) -> None:
    """Makes a module with this rank's experts act as if it had all."""
    forward = partial(_forward, experts.forward, experts.num_experts, ep_group)
    experts.forward = torch.compiler.disable(forward)  # the sizes of the exchanges depend on the tokens


def among_all_experts(own: DTensor, trainers: Trainers) -> DTensor:
    """A view of FSDP's shard of this rank's experts as its shard of all, which is how a checkpoint holds it."""
    shape = torch.Size([len(own) * trainers.ep_group.size, *own.shape[1:]])
    mesh = trainers.all_experts_mesh
    if own.device_mesh.device_type != mesh.device_type:  # it is offloaded
        mesh = mesh_on_host(mesh, *mesh.get_all_groups())
    placements = Replicate(), Shard(0), Shard(0)
    return DTensor.from_local(own.to_local().detach(), mesh, placements, shape=shape, stride=own.stride())


def _forward(
    own_experts: Callable[..., Tensor], count: int, ep_group: Ranks, tokens: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    order = chosen.flatten().argsort(stable=True)
    leaving = torch.bincount(chosen.flatten(), minlength=count * ep_group.size)
    arriving = torch.empty_like(leaving)
    dist.all_to_all_single(arriving, leaving, group=ep_group.compute)
    sent, received = torch.stack([leaving, arriving]).view(2, ep_group.size, count).sum(-1).tolist()
    # An expert's gradient is a sum over the ep_group, where FSDP expects a mean. So it is scaled down in between.
    inputs = _Exchange.apply(tokens[order // chosen.shape[1]], sent, received, ep_group.compute, ep_group.size)
    local = torch.arange(count, device=tokens.device).repeat(ep_group.size)
    local = local.repeat_interleave(arriving, output_size=len(inputs))
    # One more token, of zeros, gives a rank that got none a gradient to reduce with the others'.
    inputs = torch.cat([inputs, inputs.new_zeros(1, inputs.shape[1])])
    local = torch.cat([local, local.new_zeros(1)])[:, None]
    outputs = own_experts(inputs, local, torch.ones_like(local, dtype=weights.dtype))[:-1]
    outputs = _Exchange.apply(outputs, received, sent, ep_group.compute, 1 / ep_group.size)
    by_token = outputs[order.argsort()].view(*chosen.shape, -1)
    return (by_token * weights[..., None]).sum(1).to(tokens.dtype)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: Any, grad_scale: float) -> Tensor:
        ctx.way_back = received, sent, group
        ctx.grad_scale = grad_scale
        return _all_to_all(rows, sent, received, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return _all_to_all(grad, *ctx.way_back).mul_(ctx.grad_scale), None, None, None, None


def _all_to_all(rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
    arrived = rows.new_empty(sum(received), rows.shape[1])
    dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=group)
    return arrived
