"""Proves at start that our head, kernels and packing give what the model's own forward gives."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.nn.functional import linear
from transformers import AttentionInterface

from spmd_rl.balance.tree import build_tree
from spmd_rl.console import say, warn
from spmd_rl.engine.attention import PACKED_ATTENTION, unknown_arguments
from spmd_rl.engine.delta_rule import Inputs, Kernel, delta_rule, kernel_for, torch_kernel
from spmd_rl.engine.head import LogProbHead
from spmd_rl.engine.packing import PackedRow, pack
from spmd_rl.engine.pieces import Pieces
from spmd_rl.errors import UsageError
from spmd_rl.models.spec import DeltaShape, ModelSpec

_SURVEY_ATTENTION = "spmd_rl_survey"
_DELTA_TOLERANCE = 0.05  # bfloat16 gave 0.007 on an H100


def check_head(model: Any, spec: ModelSpec, head: LogProbHead, device: torch.device) -> None:
    hidden: list[torch.Tensor] = []
    hook = spec.decoder(model).register_forward_hook(lambda module, inputs, output: hidden.append(output[0]))
    ids = torch.tensor(_tokens(model, 8, seed=0), device=device)[None]
    expected = model(input_ids=ids, use_cache=False).logits.float()
    hook.remove()
    layer = model.get_output_embeddings()
    states = hidden[0] if hidden else spec.decoder(model)(input_ids=ids, use_cache=False)[0]
    if not expected.isfinite().all():  # NaN would pass every comparison here
        raise UsageError(f"the logits of {model.name_or_path} are not finite: its weights are broken")
    if _distance(head.logits(linear(states, layer.weight, getattr(layer, "bias", None))), expected) > 0.02:
        raise UsageError(
            f"{model.name_or_path} makes its logits in a way that the log-prob head does not know "
            "(it knows a linear layer, a scale and a soft cap, which models/spec.py gives it)"
        )


@cache  # the reference and the critic have the policy's shape
def check_delta_kernel(shape: DeltaShape, device: torch.device, dtype: torch.dtype) -> None:
    """Compares fla's output and gradients with torch's, at the model's head sizes. A forward would miss a gradient."""
    kernel = kernel_for(device)
    if kernel is torch_kernel:
        if device.type == "cuda":
            warn("without fla-core, gated delta layers are many times slower: `pip install '.[hybrid]'` adds it")
        return
    say("checking fla's kernel, which takes minutes to tune the first time")
    actual, expected = (_delta_results(shape, each, device, dtype) for each in (kernel, torch_kernel))
    for name, values in expected.items():
        if not (distance := _distance(actual[name], values)) <= _DELTA_TOLERANCE:  # or NaN
            raise UsageError(
                f"fla's gated delta kernel is wrong on this GPU: its {name} is off by {distance:.0%}. "
                "Try another version of fla-core or Triton, or uninstall fla-core to train on slow torch code"
            )


@torch.enable_grad()
def _delta_results(shape: DeltaShape, kernel: Kernel, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """On a tree with a branch of a branch, whose pieces are both shorter and longer than the kernel's chunks."""
    sequences = [np.repeat([0, 1, 2], lengths) for lengths in ((150, 0, 0), (70, 90, 0), (70, 5, 40), (0, 30, 0))]
    pieces = Pieces(build_tree(sequences), 0, device)
    random = torch.Generator().manual_seed(0)
    size = 1, len(pieces.tokens), shape.value_heads
    widths = shape.key_size, shape.key_size, shape.value_size, shape.value_size
    query, key, value, weights = (torch.randn(*size, width, generator=random).to(device, dtype) for width in widths)
    decay, beta = (torch.rand(size, generator=random).to(device) for _ in range(2))
    inputs = Inputs(*(each.requires_grad_() for each in (query, key, value, -0.1 * decay, beta.to(dtype))))
    output = delta_rule(inputs, pieces, kernel)
    gradients = zip(Inputs._fields, torch.autograd.grad(output, inputs, weights), strict=True)
    return {"output": output.detach()} | {f"gradient by {name}": gradient for name, gradient in gradients}


def packing_obstacle(
    model: Any, spec: ModelSpec, hidden_states: Callable[..., torch.Tensor], device: torch.device
) -> str | None:
    """Why the model cannot be packed, or None. `hidden_states(row, packed)` runs its decoder."""
    if obstacle := spec.packing_obstacle(model):
        return obstacle
    prompt, other, *responses = (_tokens(model, length, seed) for seed, length in enumerate((5, 5, 4, 4, 6)))
    row = _row([other, prompt, prompt], responses, device)
    changed = _row([other[::-1], prompt, prompt], [responses[1], responses[0], responses[2]], device)
    alone = _row([prompt], responses[2:], device)
    plain = hidden_states(alone, False)[alone.predictors]
    if obstacle := _survey(model, spec, lambda: hidden_states(row, True)):
        return obstacle
    model.set_attn_implementation(PACKED_ATTENTION)
    packed, repacked = (hidden_states(r, True)[r.predictors[-len(plain) :]] for r in (row, changed))
    is_exact = plain.dtype == torch.float32
    if _distance(repacked, packed) > (1e-5 if is_exact else 0.02):
        return "packed sequences affect each other"
    if not _distance(packed, plain) <= (1e-3 if is_exact else 0.1):  # or NaN
        return "its packed forward differs from its plain one"
    return None


def _survey(model: Any, spec: ModelSpec, forward: Callable[[], Any]) -> str | None:
    """Why the layers' calls of attention cannot be packed, or None. It only records: raising would upset FSDP."""
    calls: list[dict[str, Any]] = []

    def record(module: Any, query: Any, key: Any, value: Any, attention_mask: Any = None, **arguments: Any) -> Any:
        calls.append({**arguments, "attention_mask": attention_mask})
        return value.new_zeros(1, query.shape[2], query.shape[1], value.shape[3]), None

    AttentionInterface.register(_SURVEY_ATTENTION, record)
    model.set_attn_implementation(_SURVEY_ATTENTION)
    forward()
    AttentionInterface.register(_SURVEY_ATTENTION, None)  # or `record` would keep the calls' tensors for ever
    if not calls or not all("varlen_metadata" in call for call in calls):
        return "its layers do not pass arguments on to attention"
    if unknown := {name for call in calls for name in unknown_arguments(call)}:
        return f"its attention takes {', '.join(sorted(unknown))}, which packed attention does not know"
    if spec.has_sliding_window and not any(call.get("sliding_window") for call in calls):
        return "its sliding window exists only in its attention mask"
    return None


def _tokens(model: Any, count: int, seed: int) -> np.ndarray:
    return np.random.RandomState(seed).randint(0, model.config.get_text_config().vocab_size, count)


def _row(prompts: list[np.ndarray], responses: list[np.ndarray], device: Any) -> PackedRow:
    pairs = list(zip(prompts, responses, strict=True))
    masks = [np.repeat([False, True], list(map(len, pair))) for pair in pairs]
    return pack(list(map(np.concatenate, pairs)), masks, device)


def _distance(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-9))
