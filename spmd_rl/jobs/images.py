"""Decides, once the rows are checked, whether a job shows its models images, and refuses what then cannot work."""

from spmd_rl.config.schema import Config
from spmd_rl.console import warn
from spmd_rl.errors import UsageError
from spmd_rl.models.source import ModelSource
from spmd_rl.models.vision import OPTIONS_KEY
from spmd_rl.parallel.ranks import Ranks


def settle_images(config: Config, sources: list[ModelSource], engine: str | None, ranks: Ranks) -> None:
    """`sources` begins with the policy. Each rank has checked only its share of the rows."""
    policy, *others = sources
    policy.sees = any(ranks.gather(bool(policy.sees)))
    if config.actor.freeze_vision_tower and not hasattr(policy.config, "vision_config"):
        warn(f"actor.freeze_vision_tower does nothing: {policy.name} has no vision tower")
    if not policy.sees:
        if config.data.mm_processor_kwargs:
            warn(f"{OPTIONS_KEY} does nothing: no row has an image, and model.use_vision_tower is off")
        if config.data.image_key != "images":
            raise UsageError(f"data.image_key: no row has an image in a column {config.data.image_key!r}")
        return
    processor = policy.vision.processor
    in_chunks = config.rollout.engine_kwargs.get("chunked_prefill_size", -1) != -1
    if engine == "sglang" and in_chunks and policy.vision.family.attends_both_ways:
        raise UsageError(
            f"rollout.engine_kwargs.chunked_prefill_size: {policy.name} must read each image whole, so leave it out. "
            "rollout.max_num_batched_tokens limits a batch of prompts"
        )
    for other in others:
        other.sees = other.config.model_type == policy.config.model_type
        if not other.sees or other.vision.processor.image_processor.to_dict() != processor.image_processor.to_dict():
            raise UsageError(f"{other.key}: with images, {other.name} needs the model type and processor of model.path")
