"""Loads and audits weights in SGLang's scheduler, through its `custom_weight_loader` hook. For 0.5.17 and 1.0.1.

SGLang skips names that it does not know, and reports success. So every sync starts by filling the
parameters with NaN and ends by looking for any that is left, and notes each tensor that nothing read.
A message is a JSON header and a byte buffer shared with the rank; the last one's buffer takes the report.
"""

import json
import re
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from spmd_rl.parallel.buckets import Bucket, flatten, unflatten
from spmd_rl.rollout.backends.sglang.patches.derived_weights import restore_derived_weights
from spmd_rl.rollout.backends.sglang.patches.fp8_weights import cast_on_load
from spmd_rl.rollout.backends.sglang.patches.image_cache import forget_image_features

_problems: list[str] = []

Message = tuple[str, torch.Tensor]


def control_message(action: str, tower_pattern: str, device: torch.device) -> Message:
    return json.dumps({"action": action, "towers": tower_pattern}), torch.zeros(4096, dtype=torch.uint8, device=device)


def bucket_message(bucket: Bucket, device: torch.device) -> Message:
    entries, buffer = flatten(bucket, device)
    return json.dumps({"action": "load", "entries": entries}), buffer


def read_report(buffer: torch.Tensor) -> str:
    """What went wrong in the sync; empty if nothing did."""
    report = buffer.cpu().numpy().tobytes().rstrip(b"\0").decode(errors="replace")
    return "" if report == "ok" else report or "SGLang did not run the check of the weight sync"


@torch.no_grad()
def handle_message(model: Any, messages: list[Message]) -> None:
    [(header, buffer)] = messages
    request = json.loads(header)
    if request["action"] == "begin":
        _problems.clear()
        forget_image_features()
        cast_on_load(model)
        for parameter in _text_parameters(model, request["towers"]).values():
            parameter.fill_(torch.nan)
    elif request["action"] == "load":
        _load(model, unflatten(request["entries"], buffer))
    else:
        restore_derived_weights(model)
        problems = _problems + _unreached(_text_parameters(model, request["towers"]))
        report = ("; ".join(problems) or "ok").encode()[: len(buffer)]
        buffer[: len(report)] = torch.tensor(list(report), dtype=torch.uint8)
    if buffer.is_cuda:
        torch.cuda.synchronize()  # the rank frees or reads the buffer as soon as we return


class _Watched(torch.Tensor):
    """Notes whether anything looked at it, and is a plain tensor from then on."""

    was_read = False

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def unwrap(tensor: _Watched) -> torch.Tensor:
            tensor.was_read = True
            return tensor.as_subclass(torch.Tensor)

        with torch._C.DisableTorchFunctionSubclass():
            args, kwargs = tree_map_only(cls, unwrap, (args, kwargs or {}))
            return func(*args, **kwargs)


def _load(model: Any, tensors: Bucket) -> None:
    watched = [(name, tensor.as_subclass(_Watched)) for name, tensor in tensors]
    try:
        model.load_weights(watched)
    except Exception as error:  # raising would kill the scheduler
        _problems.append(f"SGLang could not load the weights: {type(error).__name__}: {error}")
        return
    if unread := [name for name, tensor in watched if not tensor.was_read]:
        _problems.append(f"the engine does not know {len(unread)} tensors: {', '.join(unread[:4])}")


def _unreached(parameters: dict[str, torch.Tensor]) -> list[str]:
    peaks = torch.stack(list(map(_peak, parameters.values())))
    names = [name for name, is_nan in zip(parameters, peaks.isnan().tolist(), strict=True) if is_nan]
    return [f"the weight sync did not reach {len(names)} tensors: {', '.join(names[:4])}"] if names else []


def _peak(parameter: torch.Tensor) -> torch.Tensor:
    """The largest value, or NaN if there is one. torch has no `max` for float8."""
    return (parameter.bfloat16() if parameter.itemsize == 1 else parameter).max().float()


def _text_parameters(model: Any, tower_pattern: str) -> dict[str, torch.Tensor]:
    return {
        name: parameter
        for name, parameter in model.named_parameters()
        if parameter.is_floating_point() and parameter.numel() and not re.search(tower_pattern, name)
    }
