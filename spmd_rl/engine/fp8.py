"""Chooses the layers whose matrix products are in FP8. Weights and their gradients keep their dtypes."""

import re
from typing import Any

from torch import nn

from spmd_rl.models.spec import ModelSpec

ALIGNMENT = 16  # of a product's sizes, for the kernels
_NARROWEST = 128  # below it the casts cost more than they save
_KEPT = re.compile(r"lora_|router|\bgate$|\bexperts\.")  # adapters, routers, and experts, which may get no token
_GATED_MLPS = "LlamaMLP", "MistralMLP", "Qwen2MLP", "Qwen3MLP", "Qwen3_5MLP", "Qwen3VLTextMLP"


def fp8_candidates(model: Any) -> list[nn.Module]:
    return [
        module
        for layer in ModelSpec.of(model.config).layers(model)
        for name, module in layer.named_modules()
        if type(module) is nn.Linear and not _KEPT.search(name)
        if all(size % ALIGNMENT == 0 and size >= _NARROWEST for size in module.weight.shape)
    ]


def use_fp8(model: Any) -> None:
    from spmd_rl.engine.fp8_products import GatedMLP, Linear  # only torch's builds for GPUs come with Triton

    for module in fp8_candidates(model):
        module.__class__ = Linear  # in place, since FSDP knows the module
    for mlp in model.modules():
        if type(mlp).__name__ in _GATED_MLPS and type(mlp.act_fn).__name__ in ("SiLU", "SiLUActivation"):
            parts = mlp.gate_proj, mlp.up_proj, mlp.down_proj
            if all(type(part) is Linear and part.bias is None for part in parts):
                mlp.__class__ = GatedMLP
