"""Passes on the tiles that `prompt_arguments` made, and the request's own ids."""

from typing import Any, ClassVar

from sglang.srt.multimodal.processors.base_processor import (  # the one module that has them all in both versions
    BaseMultimodalProcessor,
    Modality,
    MultimodalDataItem,
    MultimodalProcessorOutput,
)

from spmd_rl.rollout.backends.sglang.patches.seeing.models import SeeingGemma3, SeeingIdefics3


class TileProcessor(BaseMultimodalProcessor):
    models: ClassVar[list[Any]] = [SeeingGemma3, SeeingIdefics3]
    supports_transformers_backend = True  # which SGLang assumes for them if an earlier job filled its registry

    async def process_mm_data_async(self, image_data: list[dict[str, Any]], input_text: list[int], **_: Any) -> Any:
        items = [MultimodalDataItem(modality=Modality.IMAGE, **tile) for tile in image_data[0]["tiles"]]
        token_id = self.hf_config.image_token_id
        return MultimodalProcessorOutput(mm_items=items, input_ids=input_text, im_token_id=token_id)
