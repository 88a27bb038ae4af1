"""The packed forward of a model that sees: its vision tower's output takes the places of each image's tokens.

The tower belongs to FSDP's root, so running it needs no collective, and each rank runs it as often as its rows need.
"""

import re
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from spmd_rl.engine.packing import ImageBlocks, PackedRow
from spmd_rl.engine.ulysses import Whole
from spmd_rl.errors import UsageError
from spmd_rl.images import Image
from spmd_rl.models.spec import ModelSpec
from spmd_rl.models.vision import Vision, text_model, tower_modules


def freeze_tower(model: Any) -> Any:
    pattern = ModelSpec.of(model.config).tower_pattern
    for name, parameter in model.named_parameters():
        parameter.requires_grad &= not re.search(pattern, name)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UsageError("actor.freeze_vision_tower leaves nothing to train: model.target_modules are all in the tower")
    return model


def ready_tower(model: Any, packing_obstacle: str | None) -> None:
    """Call it after the probes, which give packed attention to the whole model."""
    if packing_obstacle:
        raise UsageError(f"{model.name_or_path} cannot train on images, which need packing: {packing_obstacle}")
    model.set_attn_implementation({"vision_config": "sdpa"})


def decode_with_images(model: Any, row: PackedRow, split: Whole, inputs: dict[str, Any]) -> Tensor:
    """The last hidden states of this rank's tokens. `inputs` are the decoder's, as if the row were text."""
    vision: Vision = model.vision
    inputs = {name: value for name, value in inputs.items() if name != "input_ids"}
    embeddings = model.get_input_embeddings()(split.own(row.token_ids).clamp(min=0)) + _zero_from_tower(model)
    if row.images:
        is_image = split.own(row.token_ids) < 0
        first, *deeper = _features_by_token(model, row, split, is_image)
        embeddings = embeddings.index_put((is_image,), first.to(embeddings.dtype))
        if deeper:  # Qwen3-VL adds these after its first layers
            inputs |= {"visual_pos_masks": is_image[None], "deepstack_visual_embeds": deeper}
        if vision.family.has_grid_positions:
            inputs["position_ids"] = split.own(_grid_positions(vision, row)).T[:, None]
        if vision.family.attends_both_ways:
            row.varlen.image_blocks = ImageBlocks(_image_blocks(row))
    return text_model(model)(inputs_embeds=embeddings[None], **inputs, use_cache=False)[0][0]


@torch.compiler.disable
def attend_within_images(
    output: Tensor, query: Tensor, key: Tensor, value: Tensor, arguments: dict[str, Any]
) -> Tensor:
    """Replaces causal attention's output for images' tokens, which in Gemma 3 see all of their image."""
    blocks: ImageBlocks = arguments["varlen_metadata"].image_blocks
    output = output.clone()
    for queries, keys in blocks.pairs:
        q, k, v = (states.transpose(0, 1)[None] for states in (query[queries], key[keys], value[keys]))
        visible = None
        if window := arguments.get("sliding_window"):
            visible = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device)
            visible = visible.triu(k.shape[2] - q.shape[2] - window + 1)
        seen = scaled_dot_product_attention(q, k, v, visible, scale=arguments.get("scaling"), enable_gqa=True)
        output[queries] = seen[0].transpose(0, 1)
    return output


def _zero_from_tower(model: Any) -> Any:
    """Gives each of the tower's weights a gradient, since all ranks must reduce the same ones, with images or not."""
    weights = [weight for module in tower_modules(model) for weight in module.parameters() if weight.requires_grad]
    return 0 * torch.stack([weight.view(-1)[0] for weight in weights]).sum() if weights else 0


def _features_by_token(model: Any, row: PackedRow, split: Whole, is_image: Tensor) -> list[Tensor]:
    """For each depth at which the model takes images: a vector for each of this rank's image tokens."""
    # Recomputed in backward, or a few images would keep more than all the text for which the token budget is made.
    features = [checkpoint(_features, model, image, row.token_ids.device, use_reentrant=False) for image in row.images]
    ids = row.varlen.tree.token_ids
    index = np.zeros(len(ids), dtype=np.int64)
    start = 0
    for number, (own, *_) in enumerate(features):
        places = np.flatnonzero(ids == -1 - number)
        index[places] = start + np.arange(len(places)) % len(own)  # it may be in the row more than once
        start += len(own)
    chosen = split.own(torch.from_numpy(index).to(is_image.device))[is_image]
    return [torch.cat(depth).index_select(0, chosen) for depth in zip(*features, strict=True)]


def _features(model: Any, image: Image, device: torch.device) -> list[Tensor]:
    pixels = {name: values.to(device) for name, values in model.vision.pixel_inputs([image]).items()}
    output = model.base_model.get_image_features(**pixels, return_dict=True)
    depths = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
    features = [(each if isinstance(each, Tensor) else torch.cat(list(each))).flatten(0, -2) for each in depths]
    if len(features[0]) != (places := model.vision.layout(image).places):
        raise ValueError(f"the tower gives {len(features[0])} vectors for an image of {places} tokens")
    return features


def _spans(row: PackedRow, sequence: int) -> list[tuple[int, int, Image]]:
    """(start, end, image) for the images in one of the row's sequences."""
    tree = row.varlen.tree
    codes = np.minimum(tree.token_ids[tree.paths[sequence]], 0)
    edges = np.flatnonzero(np.diff(codes, prepend=0, append=0)).tolist()
    return [(a, b, row.images[-1 - codes[a]]) for a, b in pairwise(edges) if codes[a]]


def _grid_positions(vision: Vision, row: PackedRow) -> Tensor:
    tree = row.varlen.tree
    parts = [
        vision.grid_positions(len(tree.paths[each]), _spans(row, each))[:, -added:] for each, added in tree.segments
    ]
    return torch.from_numpy(np.concatenate(parts, axis=1).T).to(row.positions.device)


def _image_blocks(row: PackedRow) -> list[tuple[slice, slice]]:
    """For each image in the row: its queries, and the keys up to its end. An image is never split among segments."""
    tree = row.varlen.tree
    blocks = []
    first_key = 0
    for sequence, added in tree.segments:
        path = tree.paths[sequence]
        own = [(start, end) for start, end, _ in _spans(row, sequence) if start >= len(path) - added]
        blocks += [(slice(path[start], path[end - 1] + 1), slice(first_key, first_key + end)) for start, end in own]
        first_key += len(path)
    return blocks
