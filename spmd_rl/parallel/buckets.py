"""Named tensors in bundles of bounded size, each of which travels as one buffer of bytes."""

import re
from collections.abc import Iterable, Iterator

import torch

Bucket = list[tuple[str, torch.Tensor]]
Entry = tuple[str, str, list[int], int, int]  # name, dtype, shape, and where its bytes start and end
_ALIGNMENT = 16
# SGLang fuses these two of a latent attention, and drops one that comes without the other.
_FUSED_PAIR = re.compile(r"(.*\.)(q_a_proj|kv_a_proj_with_mqa)\.")


def in_buckets(tensors: Iterable[tuple[str, torch.Tensor]], megabytes: int) -> Iterator[Bucket]:
    """A larger tensor travels alone. A bucket is emptied when the next is asked for, so that two never exist."""
    bucket: Bucket = []
    used = 0
    inseparable: tuple[str, ...] = ()  # the prefix of the last latent attention's tensors
    for name, tensor in tensors:
        if bucket and used + tensor.nbytes > megabytes << 20 and not name.startswith(inseparable):
            yield bucket
            bucket.clear()
            used = 0
        bucket.append((name, tensor))
        used += tensor.nbytes
        if found := _FUSED_PAIR.match(name):
            inseparable = (found[1],)
    if bucket:
        yield bucket
        bucket.clear()


def flatten(bucket: Bucket, device: torch.device) -> tuple[list[Entry], torch.Tensor]:
    entries = []
    start = 0
    for name, tensor in bucket:
        dtype = str(tensor.dtype).removeprefix("torch.")
        entries.append((name, dtype, list(tensor.shape), start, start + tensor.nbytes))
        start += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
    buffer = empty_buffer(entries, device)
    for (_, view), (_, tensor) in zip(unflatten(entries, buffer), bucket, strict=True):
        view.copy_(tensor)
    return entries, buffer


def empty_buffer(entries: list[Entry], device: torch.device) -> torch.Tensor:
    return torch.empty(entries[-1][-1], dtype=torch.uint8, device=device)


def unflatten(entries: list[Entry], buffer: torch.Tensor) -> Bucket:
    """Views of the buffer."""
    return [(name, buffer[at:end].view(getattr(torch, dtype)).view(shape)) for name, dtype, shape, at, end in entries]
