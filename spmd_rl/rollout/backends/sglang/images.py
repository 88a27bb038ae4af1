"""A request's images for SGLang: our processor's output, so that it neither decodes nor tokenises anything again."""

import asyncio
from typing import Any

import torch

from spmd_rl.images import image_spans, image_tokens
from spmd_rl.models.vision import Vision


async def prompt_arguments(prompt_ids: list[int], vision: Vision | None) -> dict[str, Any]:
    """The fields of a request that give it this prompt."""
    if not (vision and image_spans(prompt_ids)):
        return {"input_ids": prompt_ids}
    output = await asyncio.to_thread(_tiles if vision.family.sglang_model else _grids, prompt_ids, vision)
    return {"input_ids": list(map(int, prompt_ids)), "image_data": [output]}


def _grids(prompt_ids: list[int], vision: Vision) -> dict[str, Any]:
    """For SGLang's own processor of Qwen's images."""
    spans = image_spans(prompt_ids)
    positions = torch.from_numpy(vision.grid_positions(len(prompt_ids), spans))
    # SGLang would find offsets and positions by the id of an image's places, which the model may have sampled too.
    return vision.pixel_inputs(image for _, _, image in spans) | {
        "format": "processor_output",
        "offsets": [(start, end - 1) for start, end, _ in spans],
        "mrope_positions": positions,
        "mrope_position_delta": (positions.max() + 1 - len(prompt_ids)).view(1, 1),
    }


def _tiles(prompt_ids: list[int], vision: Vision) -> dict[str, Any]:
    """For patches/seeing/. Each tile of an image fills one run of places."""
    inputs = vision.pixel_inputs(vision.images_in(image_tokens(prompt_ids)))
    tiles = []
    for number, (start, end, _) in enumerate(image_spans(prompt_ids)):
        own = {name: values.narrow(vision.family.tile_axis, number, 1).clone() for name, values in inputs.items()}
        tiles.append({"feature": own.pop("pixel_values"), "offsets": [(start, end - 1)], "model_specific_data": own})
    return {"tiles": tiles}
