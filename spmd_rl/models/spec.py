"""ModelSpec: all that depends on a model's family. To add a family, subclass it here and name it in SPECS."""

from typing import Any

import torch
from torch import nn
from transformers.core_model_loading import revert_weight_conversion


class ModelSpec:
    """Reads a family from its transformers config, which serves most. Probes at start check what it says."""

    # Matches the parameters of towers for other modalities. They never run on text, so a weight sync leaves them out.
    tower_pattern = "visual|vision|audio|multi_modal"

    def __init__(self, config: Any) -> None:
        self.config = config.get_text_config()
        self.hidden_size: int = self.config.hidden_size
        self.heads: int = self._given("num_attention_heads") or 0  # 0 without attention
        self.kv_heads: int = self._given("num_key_value_heads") or self.heads
        self.head_size: int = self._given("head_dim") or self.hidden_size // max(1, self.heads)
        self.active_experts: int = self._given("num_experts_per_tok") or 0  # that one token visits
        self.logit_softcap: float | None = self._given("final_logit_softcapping")
        # For unpacked rows. transformers' default silently drops an attention soft cap, and `eager` keeps it.
        self.attention_implementation = "eager" if self._given("attn_logit_softcapping") else None

    @staticmethod
    def of(config: Any) -> "ModelSpec":
        return SPECS.get(config.get_text_config().model_type, ModelSpec)(config)

    @property
    def mlp_width(self) -> int:
        """Summed over the experts that one token visits."""
        width = self._given("intermediate_size") or 4 * self.hidden_size
        return self.active_experts * (self._given("moe_intermediate_size") or width) or width

    @property
    def logit_scale(self) -> float:
        return (self._given("logit_scale", "lm_head_multiplier") or 1) / (self._given("logits_scaling") or 1)

    @property
    def has_sliding_window(self) -> bool:
        kinds = self._given("layer_types")
        return "sliding_attention" in kinds if kinds else bool(self._given("sliding_window"))

    def decoder(self, model: Any) -> Any:
        """The module that maps token ids to the last hidden states."""
        return model.base_model

    def layers(self, module: nn.Module) -> list[nn.Module]:
        """The modules that are sharded, compiled and recomputed one by one."""
        if isinstance(module, nn.ModuleList):
            return list(module)
        return [layer for child in module.children() for layer in self.layers(child)]

    def packing_obstacle(self, model: Any) -> str | None:
        """Why its sequences cannot share a row, or None."""
        if others := set(self._given("layer_types") or ()) - {"full_attention", "sliding_attention", "attention"}:
            return f"it has {', '.join(sorted(others))} layers"
        return None if model.is_backend_compatible() else "it has attention code of its own"

    def active_share(self, name: str) -> float:
        """The share of that parameter which one token uses."""
        experts = self._given("num_experts", "num_local_experts")
        return self.active_experts / experts if experts and ".experts." in name else 1

    def names_on_disk(self, model: Any, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """One layer's tensors as a checkpoint holds them. transformers fuses and renames some in memory."""
        return revert_weight_conversion(model, tensors)

    def _given(self, *names: str) -> Any:
        return next(filter(None, (getattr(self.config, name, None) for name in names)), None)


class HyperClovaX(ModelSpec):
    @property
    def logit_scale(self) -> float:
        """It multiplies by `logits_scaling`, where Granite divides."""
        return self.config.logits_scaling


SPECS: dict[str, type[ModelSpec]] = {"hyperclovax": HyperClovaX}  # by model_type
