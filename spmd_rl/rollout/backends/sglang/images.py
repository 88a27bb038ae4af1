"""A request's images for SGLang: our processor's output, so that it neither decodes nor tokenises anything again."""

import asyncio
from typing import Any

import torch

from spmd_rl.images import image_spans
from spmd_rl.models.vision import Vision


async def prompt_arguments(prompt_ids: list[int], vision: Vision | None) -> dict[str, Any]:
    """The fields of a request that give it this prompt."""
    if not (vision and (spans := image_spans(prompt_ids))):
        return {"input_ids": prompt_ids}
    output: dict[str, Any] = await asyncio.to_thread(vision.pixel_inputs, [image for _, _, image in spans])
    positions = torch.from_numpy(vision.grid_positions(len(prompt_ids), spans))
    # SGLang would find offsets and positions by the id of an image's places, which the model may have sampled too.
    output |= {"format": "processor_output", "offsets": [(start, end - 1) for start, end, _ in spans]}
    output |= {"mrope_positions": positions, "mrope_position_delta": (positions.max() + 1 - len(prompt_ids)).view(1, 1)}
    return {"input_ids": list(map(int, prompt_ids)), "image_data": [output]}
