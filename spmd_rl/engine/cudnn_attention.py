"""Causal attention within packed segments by cuDNN, whose kernels for Hopper beat `varlen_attn` on long ones.

torch's own operator for this plans anew at each call. Here sizes are rounded up, so that a few plans serve all rows.
"""

import atexit
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from spmd_rl.console import say_here
from spmd_rl.parallel.devices import is_hopper

_FEWEST_SEGMENTS = 64
_FEWEST_TOKENS = 4096
_FORWARD = "q", "k", "v", "o", "stats"
_BACKWARD = *_FORWARD, "dO", "dQ", "dK", "dV"


class _Shape(NamedTuple):
    """The first two are upper bounds."""

    segments: int
    tokens: int
    heads: int
    kv_heads: int
    head_size: int
    scale: float


@cache
def has_cudnn(device: torch.device) -> bool:
    """Its Python package comes with SGLang. The first long row may come hours into a run, and must not end it."""
    if not is_hopper(device) or not find_spec("cudnn"):
        return False
    try:
        for names in (_FORWARD, _BACKWARD):
            _plan(_Shape(_FEWEST_SEGMENTS, _FEWEST_TOKENS, 4, 2, 128, 1.0), names, device)
    except Exception as error:
        say_here(f"warning: long sequences train more slowly, since nvidia-cudnn-frontend fails here: {error!r}")
        return False
    return True


def execute(tensors: list[Tensor], bounds: Tensor, scale: float) -> None:
    """Takes the tensors of _FORWARD or _BACKWARD, and fills the outputs among them.

    Each is (tokens, heads, head size) in bfloat16, but `stats` is the log of each softmax's sum.
    """
    q, k = tensors[:2]
    names = _BACKWARD[: len(tensors)]
    sizes = _rounded(len(bounds) - 1, _FEWEST_SEGMENTS), _rounded(len(q), _FEWEST_TOKENS)
    graph, ports = _plan(_Shape(*sizes, q.shape[1], k.shape[1], k.shape[2], scale), names, q.device)
    starts = pad(bounds, (0, sizes[0] + 1 - len(bounds)), value=len(q))
    given = dict(zip(names, tensors, strict=True)) | {"q_lengths": (lengths := starts.diff()), "k_lengths": lengths}
    given |= {f"{name}_starts": starts.long() * given[name].stride(0) for name in ("q", "k", "stats")}
    workspace = q.new_empty(max(1, graph.get_workspace_size()), dtype=torch.uint8)
    import_module("cudnn").set_stream(_handle(q.device), torch.cuda.current_stream().cuda_stream)
    graph.execute({ports[name]: tensor for name, tensor in given.items()}, workspace, handle=_handle(q.device))


def _rounded(size: int, least: int) -> int:
    return max(least, 1 << (size - 1).bit_length())


@cache
def _handle(device: torch.device) -> Any:
    atexit.register(_plan.cache_clear)  # or the package reports each plan as a leak
    return import_module("cudnn").create_handle()


@cache
def _plan(shape: _Shape, names: tuple[str, ...], device: torch.device) -> tuple[Any, dict[str, Any]]:
    """A graph, and its inputs and outputs by name."""
    cudnn = import_module("cudnn")
    types = cudnn.data_type
    floats = {"intermediate_data_type": types.FLOAT, "compute_data_type": types.FLOAT}
    graph = cudnn.pygraph(io_data_type=types.BFLOAT16, handle=_handle(device), **floats)

    def vector(length: int, dtype: Any) -> Any:
        return graph.tensor(dim=[length, 1, 1, 1], stride=[1, 1, 1, 1], data_type=dtype)

    def packed(name: str, tensor: Any = None) -> Any:
        side = "k" if name in ("k", "v", "dK", "dV") else "stats" if name == "stats" else "q"
        heads = shape.kv_heads if side == "k" else shape.heads
        size, dtype = (1, types.FLOAT) if side == "stats" else (shape.head_size, types.BFLOAT16)
        dim, stride = [shape.segments, heads, shape.tokens, size], [shape.tokens * heads * size, size, heads * size, 1]
        if tensor is None:
            tensor = graph.tensor(dim=dim, stride=stride, data_type=dtype)
        else:
            tensor.set_output(True).set_dim(dim).set_stride(stride).set_data_type(dtype)
        tensor.set_ragged_offset(ports[f"{side}_starts"])
        return tensor

    ports = {f"{side}_starts": vector(shape.segments + 1, types.INT64) for side in ("q", "k", "stats")}
    ports |= {f"{side}_lengths": vector(shape.segments, types.INT32) for side in ("q", "k")}
    options = {"attn_scale": shape.scale, "use_causal_mask": True, "use_padding_mask": True}
    options |= {"seq_len_q": ports["q_lengths"], "seq_len_kv": ports["k_lengths"]}
    inputs = {name: packed(name) for name in (names[:3] if names == _FORWARD else names[:6])}
    if names == _FORWARD:
        outputs = graph.sdpa(**inputs, **options, generate_stats=True)
    else:
        totals = dict.fromkeys(("max_total_seq_len_q", "max_total_seq_len_kv"), shape.tokens)
        outputs = graph.sdpa_backward(**inputs, **options, **totals)
    ports |= inputs | {name: packed(name, each) for name, each in zip(names[len(inputs) :], outputs, strict=True)}
    graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    return graph, ports
