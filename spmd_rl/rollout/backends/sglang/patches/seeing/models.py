"""transformers' own vision tower in front of SGLang's text model."""

import copy
import re
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import torch
from sglang.srt.managers.mm_utils import MultiModalityDataPaddingPatternMultimodalTokens, general_mm_embed_routine
from sglang.srt.models.gemma3_causal import Gemma3ForCausalLM
from sglang.srt.models.llama import LlamaForCausalLM
from torch import nn
from transformers import AutoModel

from spmd_rl.rollout.backends.sglang.patches.seeing.attention import WholeImages


class _Seeing(nn.Module):
    text_class: ClassVar[Any]
    text_names: ClassVar[str]  # matches what a stored name has, and the text model's own lacks

    def __init__(self, config: Any, quant_config: Any = None) -> None:
        super().__init__()
        self.config = config
        self.language_model = self.text_class(config.text_config, quant_config)
        self.vision = _without_text_model(config)

    def pad_input_ids(self, input_ids: list[int], images: Any) -> list[int]:
        """Gives an image's places an id made from its pixels, so that the prefix cache tells images apart."""
        return MultiModalityDataPaddingPatternMultimodalTokens().pad_input_tokens(input_ids, images)

    def get_image_feature(self, tiles: list[Any]) -> torch.Tensor:
        return torch.cat([self._features(tile) for tile in tiles])

    @torch.no_grad()
    def forward(self, input_ids: torch.Tensor, positions: torch.Tensor, forward_batch: Any) -> Any:
        return general_mm_embed_routine(input_ids, forward_batch, self.language_model, self, positions=positions)

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        self.language_model.load_weights(self._load_tower(weights))

    def _load_tower(self, weights: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields the other tensors, under the text model's own names."""
        in_tower = {_short(name): parameter for name, parameter in self.vision.named_parameters()}
        for name, tensor in weights:
            if (parameter := in_tower.get(_short(name))) is not None:
                parameter.data.copy_(tensor)
            else:
                yield re.sub(self.text_names, "", name), tensor

    def _features(self, tile: Any) -> torch.Tensor:
        inputs = {name: values.to(self.vision.device) for name, values in tile.model_specific_data.items()}
        pixels = tile.feature.to(self.vision.device, self.vision.dtype)
        return self.vision.get_image_features(pixel_values=pixels, **inputs).pooler_output.flatten(end_dim=-2)


class SeeingIdefics3(_Seeing):
    text_class = LlamaForCausalLM
    text_names = r"text_model\."


class SeeingGemma3(_Seeing):
    text_class = Gemma3ForCausalLM
    text_names = r"language_model\."

    def __init__(self, config: Any, quant_config: Any = None) -> None:
        super().__init__(config, quant_config)
        self._whole_images = WholeImages(self.language_model)

    def get_attention_sliding_window_size(self) -> int:
        return self.language_model.get_attention_sliding_window_size()

    def forward(self, input_ids: torch.Tensor, positions: torch.Tensor, forward_batch: Any) -> Any:
        self._whole_images.find(forward_batch)
        return super().forward(input_ids, positions, forward_batch)


def _without_text_model(config: Any) -> Any:
    config = copy.deepcopy(config)
    config.text_config.update({"num_hidden_layers": 0, "vocab_size": 1, "pad_token_id": None})
    whole = AutoModel.from_config(config, dtype=torch.get_default_dtype())
    delattr(whole, "text_model" if hasattr(whole, "text_model") else "language_model")
    return whole


def _short(name: str) -> str:
    """Without the parts that transformers adds or drops between a checkpoint and its modules."""
    return re.sub(r"\b(vision_)?model\.", "", name)


EntryClass = [SeeingGemma3, SeeingIdefics3]
