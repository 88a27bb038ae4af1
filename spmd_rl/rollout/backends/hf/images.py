"""The hf engine's first pass over prompts with images, through the model's own forward."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from spmd_rl.images import ImageToken, image_spans, image_tokens
from spmd_rl.models.vision import Vision


@contextmanager
def showing_images(
    model: Any, vision: Vision | None, prompts: Sequence[Sequence[int]], ids: torch.Tensor
) -> Iterator[dict[str, torch.Tensor]]:
    """Gives the forward's arguments for the images in `prompts`. `ids` holds those, padded on the left."""
    if not (vision and (images := [each for prompt in prompts for each in vision.images_in(image_tokens(prompt))])):
        yield {}
        return
    width = ids.shape[1]
    flags = [[False] * (width - len(prompt)) + [type(token) is ImageToken for token in prompt] for prompt in prompts]
    is_image = torch.tensor(flags, device=ids.device)
    # The model may have sampled the id of an image's places, and transformers would look for an image to put there.
    inputs = vision.pixel_inputs(images) | {"input_ids": ids.masked_fill((ids == vision.token_id) & ~is_image, 0)}
    if vision.family.has_grid_positions:
        grids = [vision.grid_positions(len(prompt), image_spans(prompt)) for prompt in prompts]
        padded = [np.pad(grid, ((0, 0), (width - grid.shape[1], 0))) for grid in grids]
        inputs["position_ids"] = torch.from_numpy(np.stack(padded, axis=1))
    if vision.family.attends_both_ways:
        inputs["token_type_ids"] = is_image.long()
    with model.get_input_embeddings().register_forward_pre_hook(lambda *_: (ids.masked_fill(is_image, 0),)):
        yield {name: values.to(ids.device) for name, values in inputs.items()}
