"""Model FLOPs utilisation, counted as 6 x parameters x tokens really computed (4 x if frozen), and attention."""

import time
from collections import Counter

import torch

from spmd_rl.engine.micro_batch import MicroBatch
from spmd_rl.engine.packing import PackedRow
from spmd_rl.engine.sharded_model import ShardedModel
from spmd_rl.models.experts import split_parameters
from spmd_rl.models.spec import ModelSpec

# Dense bfloat16 TFLOP/s from the vendor's data sheets. The first match counts.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "H800": 989, "A100": 312, "B200": 2250}


def usage_metrics(model: ShardedModel, micro_batches: list[MicroBatch], epochs: int, start: float) -> dict[str, float]:
    """What an update that began at `start` computed, over all ranks."""
    ranks = model.trainers.dp_group
    rows = [micro.packed for micro in micro_batches if len(micro.weights)]
    tokens = sum(ranks.gather(sum(len(row.token_ids) for row in rows)))
    metrics: dict[str, float] = {"perf/computed_tokens": tokens, "perf/micro_batches": len(micro_batches)}
    metrics |= model.routing.metrics(model.trainers.everyone) if model.routing else {}
    if model.device.type == "cuda":
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        flops = epochs * sum(ranks.gather(training_flops(model, rows)))
        if peak := next((peak for card, peak in _PEAKS.items() if card in torch.cuda.get_device_name()), None):
            metrics["perf/mfu/actor"] = flops / (seconds * peak * 1e12 * model.trainers.everyone.size)
    return metrics


def training_flops(sharded: ShardedModel, rows: list[PackedRow]) -> float:
    decoder = sharded.spec.decoder(sharded.model)
    tables = {f"{name}.weight" for name, module in decoder.named_modules() if isinstance(module, torch.nn.Embedding)}
    multiplied = ((name, parameter) for name, parameter in decoder.named_parameters() if name not in tables)
    parts = split_parameters(decoder)
    body = sum(_per_token(each) * parts.get(name, 1) * sharded.spec.active_share(name) for name, each in multiplied)
    head = _per_token(sharded.model.get_output_embeddings().weight)
    products = sum(body * len(row.token_ids) + head * len(row.targets) for row in rows)
    return products + sum(_attention_flops(sharded.spec, row.positions) for row in rows)


def _attention_flops(spec: ModelSpec, positions: torch.Tensor) -> float:
    """Two products forward and four backward, for each query and each key that it sees."""
    windows = Counter(spec.attention_windows)
    seen = positions + 1
    pairs = sum(layers * int(seen.clamp(max=window or len(seen)).sum()) for window, layers in windows.items())
    return 12.0 * spec.heads * spec.head_size * pairs


def _per_token(parameter: torch.Tensor) -> float:
    return parameter.numel() * (6.0 if parameter.requires_grad else 4.0)
