"""SGLang as other trainers use it: its own kernels and scheduler, token ids in and out, and one request per sample."""

import asyncio
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import sglang
import torch
from sglang.srt.utils import MultiprocessingSerializer
from sglang.srt.weight_sync.tensor_bucket import FlattenedTensorBucket

_TENSORS_PER_BUCKET = 64
# Its CUDA graphs reach the largest batch, as ours do. By default they end at 256.
_ON_GPU = {"enable_memory_saver": True, "mem_fraction_static": 0.55, "cuda_graph_max_bs_decode": 1024}


class StockEngine:
    def __init__(self, model: Path, backends: dict[str, Any]) -> None:
        self._is_gpu = torch.cuda.is_available()
        device = _ON_GPU if self._is_gpu else {"device": "cpu"}
        self._engine = sglang.Engine(model_path=str(model), skip_tokenizer_init=True, **device | backends)
        self.in_one_call([[100] * 128] * 64, [8] * 64)

    def in_one_call(self, prompts: list[list[int]], lengths: list[int]) -> list[dict[str, Any]]:
        return self._engine.generate(input_ids=prompts, sampling_params=list(map(_sampling, lengths)))

    def one_request_each(self, prompts: list[list[int]], lengths: list[int]) -> list[dict[str, Any]]:
        async def together() -> list[dict[str, Any]]:
            return await asyncio.gather(
                *(
                    self._engine.async_generate(input_ids=ids, sampling_params=_sampling(length), return_logprob=True)
                    for ids, length in zip(prompts, lengths, strict=True)
                )
            )

        return self._engine.loop.run_until_complete(together())

    def sleep(self) -> None:
        self._engine.loop.run_until_complete(self._engine.tokenizer_manager.flush_cache(timeout_s=60))
        self._engine.release_memory_occupation(["kv_cache", "weights"])

    def wake(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        torch.cuda.empty_cache()
        self._engine.resume_memory_occupation(["weights"])
        weights = list(weights)
        for start in range(0, len(weights), _TENSORS_PER_BUCKET):
            self._send([(name, t.detach().bfloat16()) for name, t in weights[start : start + _TENSORS_PER_BUCKET]])
        torch.cuda.empty_cache()
        self._engine.resume_memory_occupation(["kv_cache"])

    def shutdown(self) -> None:
        self._engine.shutdown()

    def _send(self, tensors: list[tuple[str, torch.Tensor]]) -> None:
        bucket = FlattenedTensorBucket(named_tensors=tensors)
        message = {"flattened_tensor": bucket.get_flattened_tensor(), "metadata": bucket.get_metadata()}
        if self._is_gpu:
            torch.cuda.synchronize()
        serialized = [MultiprocessingSerializer.serialize(message)]
        success, reason = self._engine.update_weights_from_tensor(serialized, "flattened_bucket", flush_cache=False)
        assert success, reason


def _sampling(length: int) -> dict[str, Any]:
    return {"max_new_tokens": length, "temperature": 1.0, "ignore_eos": True}
