"""Proves at start that our head and our packing give what the model's own forward gives."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn.functional import linear
from transformers import AttentionInterface

from spmd_rl.engine.attention import PACKED_ATTENTION, unknown_arguments
from spmd_rl.engine.head import LogProbHead
from spmd_rl.engine.packing import PackedRow, pack
from spmd_rl.errors import UsageError
from spmd_rl.models.spec import ModelSpec

_SURVEY_ATTENTION = "spmd_rl_survey"


def check_head(model: Any, spec: ModelSpec, head: LogProbHead, device: torch.device) -> None:
    hidden: list[torch.Tensor] = []
    hook = spec.decoder(model).register_forward_hook(lambda module, inputs, output: hidden.append(output[0]))
    ids = torch.tensor(_tokens(model, 8, seed=0), device=device)[None]
    expected = model(input_ids=ids, use_cache=False).logits.float()
    hook.remove()
    layer = model.get_output_embeddings()
    states = hidden[0] if hidden else spec.decoder(model)(input_ids=ids, use_cache=False)[0]
    if _distance(head.logits(linear(states, layer.weight, getattr(layer, "bias", None))), expected) > 0.02:
        raise UsageError(
            f"model.path: {type(model).__name__} makes its logits in a way that the log-prob head does not know "
            "(it knows a linear layer, a scale and a soft cap, which models/spec.py gives it)"
        )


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
    if _distance(packed, plain) > (1e-3 if is_exact else 0.1):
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
