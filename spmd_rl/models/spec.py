"""ModelSpec: all that depends on a model's family. To add a family, subclass it here and name it in SPECS."""

import math
import re
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.core_model_loading import revert_weight_conversion

from spmd_rl.models.vision import text_model


class DeltaShape(NamedTuple):
    """The gated delta layers of a hybrid."""

    layers: int
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    context: int  # the earlier tokens that the convolution sees


class ModelSpec:
    """Reads a family from its transformers config, which serves most. Probes at start check what it says."""

    # Matches the parameters of towers for other modalities. They never run on text, so a weight sync leaves them out.
    tower_pattern = "visual|vision|audio|multi_modal|connector"
    hf_engine_obstacle: str | None = None  # why the hf engine cannot sample from it
    sequence_split_obstacle: str | None = None  # why its packed rows cannot be split among ranks
    replay_obstacle: str | None = None  # why it cannot train through the experts that the engine chose
    sglang_ignores_window = False  # it attends to all earlier tokens, whatever `sliding_window` says

    def __init__(self, config: Any) -> None:
        self.config = config.get_text_config()
        self.hidden_size: int = self.config.hidden_size
        self.heads: int = self._given("num_attention_heads") or 0  # 0 without attention
        self.kv_heads: int = self._given("num_key_value_heads") or self.heads
        self.head_size: int = self._given("head_dim") or self.hidden_size // max(1, self.heads)
        self.experts: int = self._given("num_experts", "num_local_experts", "n_routed_experts") or 0  # in a layer
        self.active_experts: int = self._given("num_experts_per_tok", "top_k_experts") or 0  # that one token visits
        self.delta: DeltaShape | None = None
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
        width = max(width) if isinstance(width, list) else width  # Gemma 3n has one for each layer
        return self.active_experts * (self._given("moe_intermediate_size") or width) or width

    @property
    def logit_scale(self) -> float:
        return (self._given("logit_scale", "lm_head_multiplier") or 1) / (self._given("logits_scaling") or 1)

    @property
    def has_sliding_window(self) -> bool:
        kinds = self._given("layer_types")
        return "sliding_attention" in kinds if kinds else bool(self._given("sliding_window"))

    @property
    def attention_windows(self) -> list[int | None]:
        """For each layer that attends, the most keys that a query sees, or None for all."""
        window = self._given("sliding_window")
        if not (kinds := self._given("layer_types")):
            return [window] * self.config.num_hidden_layers
        windows = {"sliding_attention": window, "full_attention": None, "attention": None}
        return [windows[kind] for kind in kinds if kind in windows]

    @property
    def rotary_switch(self) -> int | None:
        """The length from which transformers rescales the rotary embedding of a whole batch, if there is one."""
        rope = self._given("rope_parameters") or {}
        key = {"longrope": "original_max_position_embeddings", "dynamic": "max_position_embeddings"}
        name = key.get(rope.get("rope_type", ""))
        return rope.get(name) or self._given(name) if name else None

    @property
    def attention_share(self) -> float:
        """The share of its layers that attend, and so have a KV cache."""
        return 1 - self.delta.layers / self.config.num_hidden_layers if self.delta else 1

    @property
    def caveat(self) -> str | None:
        """How the installed transformers departs from the published model, if it does."""
        return None

    def correct(self, model: Any) -> None:
        """Mends a model that transformers has just built, where some of its versions depart from the published one."""

    def delta_layers(self, model: Any) -> list[nn.Module]:
        """Its gated delta modules, for which packing has a forward of its own."""
        return []

    def decoder(self, model: Any) -> Any:
        """The module that maps token ids to the last hidden states."""
        return model.base_model

    def layers(self, module: nn.Module) -> list[nn.Module]:
        """The modules that are sharded, compiled and recomputed one by one."""
        if isinstance(module, nn.ModuleList):
            return list(module)
        if getattr(module, "vision", None):  # a tower that runs stays whole: see engine/tower.py
            return self.layers(text_model(module))
        return [layer for child in module.children() for layer in self.layers(child)]

    def packing_obstacle(self, model: Any) -> str | None:
        """Why its sequences cannot share a row, or None."""
        if others := set(self._given("layer_types") or ()) - {"full_attention", "sliding_attention", "attention"}:
            return f"it has {', '.join(sorted(others))} layers"
        return None if model.is_backend_compatible() else "it has attention code of its own"

    def sglang_obstacle(self, version: str, is_trained: bool) -> str | None:
        """Why that version of SGLang cannot sample from it, or None."""
        return None

    def sglang_settings(self) -> dict[str, Any]:
        """What SGLang reads from the text model's config.json, and transformers does not write there."""
        return {}

    def sglang_overrides(self) -> dict[str, Any]:
        """Those, and settings that SGLang needs in another form than an export should have."""
        return self.sglang_settings()

    def active_share(self, name: str) -> float:
        """The share of that parameter which one token uses."""
        if re.search(self.tower_pattern, name):
            return 0
        return self.active_experts / self.experts if self.experts and ".experts." in name else 1

    def names_on_disk(self, model: Any, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """One layer's tensors as a checkpoint holds them. transformers fuses and renames some in memory."""
        return revert_weight_conversion(model, tensors)

    def _given(self, *names: str) -> Any:
        """The first of these settings that is set. Of one that differs between layers, the first layer's."""
        per_layer = getattr(self.config, "per_layer_attributes", None) or ()
        configs = (self.config.per_layer_config[0] if name in per_layer else self.config for name in names)
        return next(filter(None, map(getattr, configs, names, repeat(None))), None)


class OptionalWindow(ModelSpec):
    """Families of which only a few models have a sliding window."""

    sglang_ignores_window = True


class DeepseekV2(ModelSpec):
    def correct(self, model: Any) -> None:
        """transformers 5.12 leaves YaRN's factor out of the attention's scale, and fails to route by groups."""
        rope = self.config.rope_parameters
        factor = 1 + 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(max(1, rope.get("factor") or 1))
        for module in model.modules():
            if hasattr(module, "qk_head_dim"):
                module.scaling = factor**2 / math.sqrt(module.qk_head_dim)
            if hasattr(module, "topk_method"):
                module.num_experts = self.config.n_routed_experts


class GptOss(ModelSpec):
    def sglang_overrides(self) -> dict[str, Any]:
        """It would build some layers in the dtype of config.json, whatever the engine's."""
        return {"dtype": None}


class Llama(ModelSpec):
    def sglang_obstacle(self, version: str, is_trained: bool) -> str | None:
        return "it would leave out the biases of the MLPs" if self._given("mlp_bias") else None


class HyperClovaX(ModelSpec):
    @property
    def logit_scale(self) -> float:
        """It multiplies by `logits_scaling`, where Granite divides."""
        return self.config.logits_scaling

    def sglang_settings(self) -> dict[str, Any]:
        return {"logit_scale": self.logit_scale}


class Llama4(ModelSpec):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._is_whole = config is not self.config

    def sglang_obstacle(self, version: str, is_trained: bool) -> str | None:
        if self._is_whole or not is_trained:  # files may hold each expert apart, which the engine's start checks
            return None
        return "it loads fused experts only into the whole model, with its vision tower"

    def decoder(self, model: Any) -> Any:
        """Its `base_model` is the whole model."""
        return model.model


class Qwen3VLMoe(ModelSpec):
    def sglang_obstacle(self, version: str, is_trained: bool) -> str | None:
        is_square = self.hidden_size / self.config.moe_intermediate_size in (1, 2)
        return "it and transformers read square expert matrices each the other way round" if is_square else None

    def names_on_disk(self, model: Any, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Its experts are published, and read by SGLang, transposed. transformers turns them only when it loads."""
        stored = super().names_on_disk(model, tensors)
        for name, tensor in stored.items():
            axis = 1 if name.endswith("experts.gate_up_proj") else 2 if name.endswith("experts.down_proj") else None
            if axis and tensor.shape[axis] != self.hidden_size:
                stored[name] = tensor.mT.contiguous()
        return stored


class Olmo3(ModelSpec):
    @property
    def caveat(self) -> str | None:
        if self.config.rope_parameters.get("rope_type") == "yarn":  # later versions have one for each kind of layer
            return "this transformers applies its YaRN scaling to the sliding layers too. Install 5.27.1"
        return None

    def sglang_obstacle(self, version: str, is_trained: bool) -> str | None:
        return "it loses the model's rotary settings, and crashes" if version == "0.5.17" else None

    def sglang_overrides(self) -> dict[str, Any]:
        """It knows only the published form, with one rotary embedding, and would fall back on a default in silence."""
        return {"rope_parameters": self.config.rope_parameters.get("full_attention", self.config.rope_parameters)}


class Gemma3(ModelSpec):
    def names_on_disk(self, model: Any, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """transformers restores the tower's published names, which SGLang needs, only if it has loaded them."""
        stored = super().names_on_disk(model, tensors).items()
        return {re.sub(r"^vision_tower\.(?!vision_)", r"\g<0>vision_model.", name): each for name, each in stored}


class Gemma4(ModelSpec):
    def sglang_obstacle(self, version: str, is_trained: bool) -> str | None:
        return "it keeps some of the model's scales where no weight sync restores them" if is_trained else None


class PhiMoe(ModelSpec):
    replay_obstacle = "its router does not choose its experts by top-k"


class RecurrentGemma(ModelSpec):
    hf_engine_obstacle = "it keeps its state inside its layers, and returns no cache"

    def sglang_obstacle(self, version: str, is_trained: bool) -> str | None:
        return "it has no code for this family"


class GatedDelta(ModelSpec):
    """Hybrids: gated delta layers beside attention."""

    sequence_split_obstacle = "it has linear_attention layers"

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.delta = DeltaShape(
            layers=self.config.layer_types.count("linear_attention"),
            key_heads=self.config.linear_num_key_heads,
            value_heads=self.config.linear_num_value_heads,
            key_size=self.config.linear_key_head_dim,
            value_size=self.config.linear_value_head_dim,
            context=self.config.linear_conv_kernel_dim - 1,
        )

    def delta_layers(self, model: Any) -> list[nn.Module]:
        return [module for name, module in model.named_modules() if name.endswith(".linear_attn")]

    def packing_obstacle(self, model: Any) -> str | None:
        return None

    def sglang_obstacle(self, version: str, is_trained: bool) -> str | None:
        return None if self.sglang_settings() else "it needs the attention layers at equal intervals"

    def sglang_settings(self) -> dict[str, Any]:
        attends = [kind == "full_attention" for kind in self.config.layer_types]
        interval = [*attends, True].index(True) + 1
        is_regular = attends == [number % interval == 0 for number in range(1, len(attends) + 1)]
        return {"full_attention_interval": interval} if is_regular else {}


SPECS: dict[str, type[ModelSpec]] = {  # by the text model's model_type
    "deepseek_v2": DeepseekV2,
    "gemma3_text": Gemma3,
    "gpt_oss": GptOss,
    "hyperclovax": HyperClovaX,
    "llama4_text": Llama4,
    "olmo3": Olmo3,
    "phimoe": PhiMoe,
    "qwen3_vl_moe_text": Qwen3VLMoe,
    "recurrent_gemma": RecurrentGemma,
    **dict.fromkeys(("llama", "granite"), Llama),
    **dict.fromkeys(("mistral", "mixtral", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"), OptionalWindow),
    **dict.fromkeys(("gemma4_text", "gemma4_unified_text"), Gemma4),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"), GatedDelta),
}
