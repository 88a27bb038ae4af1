"""The optimizers' update rules. Each works on a rank's own shards, and has its moments sharded alike."""

import importlib.util
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.adamw import adamw
from transformers.pytorch_utils import Conv1D

from spmd_rl.config.schema import OptimConfig
from spmd_rl.errors import UsageError
from spmd_rl.models.experts import is_fused_experts, split_parameters
from spmd_rl.models.spec import ModelSpec
from spmd_rl.parallel.ranks import Ranks

Tensors = list[Tensor]
Shapes = dict[str, tuple[torch.Size, torch.dtype]]  # of a parameter's moments, by kind
_STREAMED_ELEMENTS = 1 << 26
_LARGEST_BLOCK = 256
_SMALLEST_BLOCK = 32
_MUON_MOMENTUM = 0.95
_EPSILON = 1e-8
_fused_adamw: Any = partial(adamw, fused=True, amsgrad=False, maximize=False)


@dataclass
class Shard:
    """This rank's part of a parameter, with its gradient and its moments."""

    shape: torch.Size  # of the whole parameter
    weight: Tensor
    grad: Tensor
    moments: Tensors


@dataclass
class Step:
    config: OptimConfig
    lr: float
    done: int  # the steps before it
    ranks: Ranks  # that hold one copy of the weights
    is_offloaded: bool


class AdamW:
    @staticmethod
    def moments(shape: torch.Size) -> Shapes:
        return dict.fromkeys(("exp_avg", "exp_avg_sq"), (shape, torch.float32))

    @staticmethod
    def apply(shards: list[Shard], step: Step) -> None:
        rows = [[each.weight, each.grad, *each.moments] for each in shards if each.weight.numel()]
        if step.is_offloaded:
            for piece in (piece for row in rows for piece in _in_pieces(row)):
                _adamw([piece], step)
        elif rows:
            _adamw(rows, step)


class AdamW8bit:
    """torchao's. A block of moments that share a scale lies within one row, so no layout cuts it."""

    @staticmethod
    def moments(shape: torch.Size) -> Shapes:
        codes = shape, torch.uint8
        scales = torch.Size([*shape[:-1], shape[-1] // _block(shape)]), torch.float32
        return {"avg_codes": codes, "avg_scales": scales, "avg_sq_codes": codes, "avg_sq_scales": scales}

    @staticmethod
    def apply(shards: list[Shard], step: Step) -> None:
        from torchao.optim.subclass_8bit import OptimState8bit

        kernel, signed, unsigned = _torchao(step.ranks.device)
        count, lr = torch.tensor(step.done + 1.0), torch.tensor(step.lr)
        settings = lr, *step.config.betas, step.config.weight_decay, _EPSILON, True, False
        rows = [[each.weight, each.grad, *each.moments] for each in shards if each.weight.numel()]
        with torch._dynamo.utils.disable_cache_limit():  # a kernel for each size of piece
            for weight, grad, *stored in (piece for row in rows for piece in _in_pieces(row)):
                # A second moment that was rounded to 0 would leave the first to be divided by epsilon alone.
                stored[2].clamp_(min=1)
                first = OptimState8bit(stored[0], stored[1], signed, True, torch.float32)
                second = OptimState8bit(stored[2], stored[3], unsigned, False, torch.float32)
                kernel(weight, grad, count, first, second, None, *settings)


class Muon:
    """torch's. It needs whole matrices: each expert's is on one rank already, and the others take turns to travel."""

    @staticmethod
    def moments(shape: torch.Size) -> Shapes:
        return {"momentum": (shape, torch.float32)}

    @staticmethod
    def apply(shards: list[Shard], step: Step) -> None:
        for each in shards:
            for _, grad, momentum in _in_pieces([each.weight, each.grad, *each.moments]):
                grad.lerp_(momentum.lerp_(grad, 1 - _MUON_MOMENTUM), _MUON_MOMENTUM)  # Nesterov's
            each.weight.mul_(1 - step.lr * step.config.weight_decay)
            for weight, grad in zip(each.weight, each.grad, strict=True) if len(each.shape) == 3 else ():
                weight.add_(_orthogonal_step(grad), alpha=step.lr)
        matrices = sorted((each for each in shards if len(each.shape) == 2), key=lambda each: each.shape)
        for start in range(0, len(matrices), step.ranks.size):
            turn = matrices[start : start + step.ranks.size]
            for each, change in zip(turn, _a_matrix_per_rank(turn, step.ranks), strict=False):
                each.weight.add_(change.view_as(each.weight), alpha=step.lr)


Rule = type[AdamW] | type[AdamW8bit] | type[Muon]


def choose_rules(model: Any, optimizer: str) -> dict[str, Rule]:
    """The rule of each trained parameter. What does not suit the chosen optimizer is left to plain AdamW."""
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    if optimizer == "adamw_8bit":
        suits = {name: p.ndim > 1 and _block(p.shape) >= _SMALLEST_BLOCK for name, p in trained.items()}
        return {name: AdamW8bit if suits[name] else AdamW for name in trained}
    hidden = set(map(id, _hidden_matrices(model))) if optimizer == "muon" else set()
    return {name: Muon if id(parameter) in hidden else AdamW for name, parameter in trained.items()}


def moment_bytes(model: Any, optimizer: str) -> int:
    rules = choose_rules(model, optimizer)
    parts = split_parameters(model)
    moments = {name: rule.moments(model.get_parameter(name).shape).values() for name, rule in rules.items()}
    return sum(
        shape.numel() * dtype.itemsize * parts.get(name, 1) for name in moments for shape, dtype in moments[name]
    )


def check_installed(optims: Mapping[str, OptimConfig]) -> None:
    for section, config in optims.items():
        if config.optimizer == "adamw_8bit" and not importlib.util.find_spec("torchao"):
            advice = "Install it from the project's folder with `pip install '.[8bit]'`"
            raise UsageError(f"{section}.optim.optimizer=adamw_8bit needs torchao. {advice}")


def _hidden_matrices(model: Any) -> Iterator[Tensor]:
    for layer in ModelSpec.of(model.config).layers(model):
        for name, module in layer.named_modules():
            if isinstance(module, torch.nn.Linear | Conv1D) and not ("router" in name or name.endswith("gate")):
                yield module.weight
            elif is_fused_experts(module):
                yield from (parameter for parameter in module.parameters(recurse=False) if parameter.ndim == 3)


def _block(shape: torch.Size) -> int:
    return math.gcd(shape[-1], _LARGEST_BLOCK)


def _in_pieces(tensors: Tensors) -> Iterator[Tensors]:
    """Flat pieces of a weight, its gradient and its moments. Offloaded moments visit the device for one piece."""
    if not (size := tensors[0].numel()):
        return
    for weight, grad, *homes in zip(
        *(each.view(-1).split(_STREAMED_ELEMENTS * each.numel() // size) for each in tensors), strict=True
    ):
        moments = [home.to(weight.device, non_blocking=True) for home in homes]
        yield [weight, grad, *moments]
        for home, moment in zip(homes, moments, strict=True):
            if moment is not home:
                home.copy_(moment, non_blocking=True)


def _adamw(rows: list[Tensors], step: Step) -> None:
    counts = torch.full([len(rows)], float(step.done), device=step.ranks.device)
    beta1, beta2 = step.config.betas
    settings = {"beta1": beta1, "beta2": beta2, "eps": _EPSILON, "weight_decay": step.config.weight_decay}
    _fused_adamw(*map(list, zip(*rows, strict=True)), [], list(counts.unbind()), lr=step.lr, **settings)


@cache
def _torchao(device: torch.device) -> tuple[Callable[..., None], Tensor, Tensor]:
    """Its step of one tensor, compiled on a GPU as its own optimizer does, and the values of the 256 codes."""
    from torchao.optim.adam import single_param_adam
    from torchao.optim.subclass_8bit import get_qmap_signed, get_qmap_unsigned

    kernel = torch.compile(single_param_adam, fullgraph=True, dynamic=False, disable=device.type != "cuda")
    return kernel, torch.tensor(get_qmap_signed(), device=device), torch.tensor(get_qmap_unsigned(), device=device)


def _orthogonal_step(direction: Tensor) -> Tensor:
    """What torch's Muon adds to a matrix at a rate of 1, scaled to the size of AdamW's steps."""
    change = torch.zeros_like(direction)
    change.grad = direction
    torch.optim.Muon([change], lr=1, weight_decay=0, momentum=0, adjust_lr_fn="match_rms_adamw").step()
    return change


def _a_matrix_per_rank(matrices: list[Shard], ranks: Ranks) -> tuple[Tensor, ...]:
    """Rank r makes the step of the whole matrix r. Returns this rank's shard of each step."""
    if ranks.size == 1:
        return (_orthogonal_step(matrices[0].grad),)
    shape = matrices[ranks.rank].shape if ranks.rank < len(matrices) else torch.Size([0, 0])
    own = [each.grad.numel() for each in matrices] + [0] * (ranks.size - len(matrices))
    rows = -(-shape[0] // ranks.size)  # FSDP leaves the last shards short, or empty
    parts = [shape[1] * len(range(shape[0])[rank * rows : (rank + 1) * rows]) for rank in range(ranks.size)]
    flat = torch.cat([each.grad.flatten() for each in matrices])
    whole = flat.new_empty(shape.numel())
    dist.all_to_all_single(whole, flat, parts, own, group=ranks.compute)
    change = _orthogonal_step(whole.view(shape)).flatten() if shape.numel() else whole
    dist.all_to_all_single(flat, change, own, parts, group=ranks.compute)
    return flat.split(own)
