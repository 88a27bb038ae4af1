"""How a model sees: the families that can, and what their processors make of an image."""

import threading
from collections.abc import Iterable
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import nn

# transformers 5.12 gives this class at its top level only if torchvision is installed.
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from spmd_rl.errors import UsageError
from spmd_rl.images import Image, ImageToken

OPTIONS_KEY = "data.mm_processor_kwargs"
_PIXEL_INPUTS = ("pixel_values", "pixel_attention_mask", "image_grid_thw")


class Family(NamedTuple):
    has_grid_positions: bool = False  # M-RoPE: a position is a time, a row and a column
    attends_both_ways: bool = False  # within an image
    tile_axis: int = 0  # along which several images' pixel values are joined
    sglang_model: str | None = None  # ours, in sglang/patches/seeing/, where SGLang's own does not serve


_QWEN_TYPES = ("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
FAMILIES = {  # by the whole model's model_type
    **dict.fromkeys(_QWEN_TYPES, Family(has_grid_positions=True)),
    "gemma3": Family(attends_both_ways=True, sglang_model="SeeingGemma3"),
    "idefics3": Family(tile_axis=1, sglang_model="SeeingIdefics3"),
}


class Layout(NamedTuple):
    """What an image becomes in a prompt, which depends on its size alone."""

    text: str  # replaces the chat template's placeholder
    places: int  # the tokens in it that the tower fills
    grid: tuple[int, int] | None  # their rows and columns


class Vision:
    def __init__(self, folder: Path, config: Any, options: dict[str, Any]) -> None:
        self.family = FAMILIES[config.model_type]
        self.token_id: int = config.image_token_id
        self._folder = folder
        self._config = config
        self._options = options
        self._layouts: dict[tuple[int, int], Layout] = {}
        self._process = lru_cache(maxsize=16)(self._run_processor)  # a group's samples come together
        self._lock = threading.Lock()

    @cached_property
    def processor(self) -> Any:
        """The model's own, on Pillow, and without its part for video, so that it needs no torchvision."""
        if self.family.has_grid_positions and "size" in self._options:  # a stored max_pixels would win over it
            raise UsageError(f"{OPTIONS_KEY}.size: give this model min_pixels and max_pixels")
        attributes = {"get_attributes": classmethod(lambda _: ["image_processor", "tokenizer"])}
        try:
            whole = transformers.PROCESSOR_MAPPING[type(self._config)]
            processor = type(whole.__name__, (whole,), attributes).from_pretrained(self._folder)  # type: ignore[attr-defined]
            processor.image_processor = AutoImageProcessor.from_pretrained(self._folder, backend="pil", **self._options)
        except Exception as error:
            raise UsageError(f"cannot load the processor for images in {self._folder}: {error}") from error
        known = {*processor.image_processor.valid_kwargs.__annotations__, "min_pixels", "max_pixels", "image_seq_len"}
        known -= set() if self.family.has_grid_positions else {"min_pixels", "max_pixels"}
        known -= set() if hasattr(processor, "image_seq_len") else {"image_seq_len"}
        if odd := sorted(set(self._options) - known):
            raise UsageError(f"{OPTIONS_KEY}.{odd[0]}: the model's processor takes only {', '.join(sorted(known))}")
        return processor

    def layout(self, image: Image) -> Layout:
        if image.size not in self._layouts:
            output = self._processed(image)
            ids = output["input_ids"][0].tolist()
            grid = None
            if self.family.has_grid_positions:
                grid = (output["image_grid_thw"][0, 1:] // self._config.vision_config.spatial_merge_size).tolist()
            text = self.processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            self._layouts[image.size] = Layout(text, ids.count(self.token_id), grid)
        return self._layouts[image.size]

    def expand(self, text: str, images: list[Image]) -> str:
        """A chat template's render, with each image's placeholder widened to its size."""
        first, *pieces = text.split(placeholder := self._placeholder)
        if len(pieces) != len(images):
            raise ValueError(f"it writes {placeholder} {len(pieces)} times for {len(images)} images")
        return first + "".join(self.layout(image).text + piece for image, piece in zip(images, pieces, strict=True))

    def attach(self, token_ids: list[int], images: list[Image]) -> list[int]:
        """The ids of an expanded render, with each image in its places."""
        tokens = [
            each for image in images for each in [ImageToken.of(self.token_id, image)] * self.layout(image).places
        ]
        if (found := token_ids.count(self.token_id)) != len(tokens):
            raise ValueError(f"the text has {found} tokens for images, which fill {len(tokens)}")
        return [tokens.pop() if token == self.token_id else token for token in reversed(token_ids)][::-1]

    def images_in(self, tokens: list[ImageToken]) -> list[Image]:
        """The images that these tokens stand for, one after another."""
        images = []
        place = 0
        while place < len(tokens):
            images.append(tokens[place].image)
            place += self.layout(images[-1]).places
        return images

    def pixel_inputs(self, images: Iterable[Image]) -> dict[str, torch.Tensor]:
        """The arguments that give the model these images."""
        outputs = list(map(self._processed, images))
        names = [name for name in _PIXEL_INPUTS if name in outputs[0]]
        return {name: torch.cat([output[name] for output in outputs], self.family.tile_axis) for name in names}

    def grid_positions(self, length: int, spans: list[tuple[int, int, Image]]) -> np.ndarray:
        """M-RoPE's (3, length). An image's tokens share a time, and the text goes on after its longer side."""
        positions = np.tile(np.arange(length), (3, 1))
        for start, end, image in spans:
            grid = self.layout(image).grid
            assert grid
            positions[:, start:end] = positions[0, start] + np.indices((1, *grid)).reshape(3, -1)
            positions[:, end:] -= end - start - max(grid)
        return positions

    @property
    def _placeholder(self) -> str:
        """What the chat template writes for an image. In transformers 5.12, Gemma 3's `image_token` is another."""
        return getattr(self.processor, "boi_token", None) or self.processor.image_token

    def _processed(self, image: Image) -> Any:
        with self._lock:  # the trainer, the engine and episodes have threads of their own
            return self._process(image)

    def _run_processor(self, image: Image) -> Any:
        # It has the limits on pixels from when it was loaded. Its defaults for a call would override the other options.
        options = {name: value for name, value in self._options.items() if not name.endswith("_pixels")}
        inputs = {"text": [self._placeholder], "images": [[image.pixels()]]}
        return self.processor(**inputs, **options, add_special_tokens=False, return_tensors="pt")


def text_model(model: Any) -> Any:
    whole = model.base_model
    return whole.text_model if hasattr(whole, "text_model") else whole.language_model


def tower_modules(model: Any) -> list[nn.Module]:
    """The vision tower, and what projects its output for the text model."""
    return [module for module in model.base_model.children() if module is not text_model(model)]
