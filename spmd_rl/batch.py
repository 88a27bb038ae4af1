"""DataProto: rows of tensors and Python objects that are indexed, split and joined together."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict


class DataProto:
    """`batch` holds tensors and `non_tensor_batch` object arrays, with one row count. `meta_info` is any dict."""

    def __init__(
        self,
        batch: TensorDict | None = None,
        non_tensor_batch: Mapping[str, Any] | None = None,
        meta_info: Mapping[str, Any] | None = None,
    ) -> None:
        self.non_tensor_batch = {name: _objects(rows) for name, rows in (non_tensor_batch or {}).items()}
        self.meta_info = dict(meta_info or {})
        lengths = {name: len(rows) for name, rows in self.non_tensor_batch.items()}
        if batch is not None:
            if batch.batch_dims != 1:
                raise ValueError(f"batch needs one batch dimension, not {tuple(batch.batch_size)}")
            lengths["batch"] = batch.batch_size[0]
        rows = _common_length(lengths)
        self.batch = TensorDict({}, batch_size=[rows]) if batch is None else batch

    @classmethod
    def from_dict(
        cls,
        tensors: Mapping[str, torch.Tensor] | None = None,
        non_tensors: Mapping[str, Any] | None = None,
        meta_info: Mapping[str, Any] | None = None,
    ) -> "DataProto":
        if not tensors:
            return cls(None, non_tensors, meta_info)
        rows = _common_length({name: len(tensor) for name, tensor in tensors.items()})
        return cls(TensorDict(dict(tensors), batch_size=[rows]), non_tensors, meta_info)

    @classmethod
    def from_single_dict(cls, data: Mapping[str, Any], meta_info: Mapping[str, Any] | None = None) -> "DataProto":
        tensors = {name: value for name, value in data.items() if isinstance(value, torch.Tensor)}
        others = {name: value for name, value in data.items() if name not in tensors}
        return cls.from_dict(tensors, others, meta_info)

    @classmethod
    def concat(cls, parts: Sequence["DataProto"]) -> "DataProto":
        """Joins rows in order. Where `meta_info` entries differ, the earliest part's holds."""
        if not parts:
            raise ValueError("concat needs at least one DataProto")
        meta_info = {key: value for part in reversed(parts) for key, value in part.meta_info.items()}
        parts = [part for part in parts if len(part)] or parts[:1]
        for part in parts:
            if odd := part._columns() ^ parts[0]._columns():
                raise ValueError(f"only some parts have the columns {sorted(odd)}")
        names = parts[0].non_tensor_batch
        arrays = {name: np.concatenate([part.non_tensor_batch[name] for part in parts]) for name in names}
        batches: list[Any] = [part.batch for part in parts]
        return cls(torch.cat(batches), arrays, meta_info)

    def __len__(self) -> int:
        return self.batch.batch_size[0]

    def __iter__(self) -> Iterator["DataProto"]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, index: Any) -> "DataProto":
        """Takes a slice, row numbers, a boolean mask, or one row number (which gives one row)."""
        if isinstance(index, str):
            raise TypeError(f"index rows here; for a column use .batch[{index!r}] or .non_tensor_batch")
        if isinstance(index, torch.Tensor):
            index = index.cpu().numpy()
        rows = np.atleast_1d(np.arange(len(self))[list(index) if isinstance(index, tuple) else index])
        arrays = {name: values[rows] for name, values in self.non_tensor_batch.items()}
        picked = torch.from_numpy(rows.copy())
        batch = self.batch.apply(lambda tensor: tensor[picked], batch_size=[len(rows)], filter_empty=False)
        return DataProto(batch, arrays, self.meta_info)

    def split(self, size: int) -> list["DataProto"]:
        """Parts of `size` rows; the last may be short."""
        if size < 1:
            raise ValueError(f"size must be at least 1, not {size}")
        return [self[start : start + size] for start in range(0, len(self), size)]

    def chunk(self, n: int) -> list["DataProto"]:
        """Exactly `n` parts whose sizes differ by at most one, the larger first."""
        if n < 1:
            raise ValueError(f"n must be at least 1, not {n}")
        return [self[rows] for rows in np.array_split(np.arange(len(self)), n)]

    def __repr__(self) -> str:
        return f"DataProto({len(self)} rows, columns {sorted(self._columns())})"

    def _columns(self) -> set[str]:
        return {*self.batch.keys(), *self.non_tensor_batch}


def _objects(rows: Any) -> np.ndarray:
    if isinstance(rows, np.ndarray):
        return rows.astype(object, copy=False)
    if isinstance(rows, str | bytes | Mapping) or not isinstance(rows, Sequence):
        raise TypeError(f"a column must be a tensor, an array or a list, not {type(rows).__name__}")
    # np.array would turn rows of equal length into a second dimension.
    return np.fromiter(rows, dtype=object, count=len(rows))


def _common_length(lengths: Mapping[str, int]) -> int:
    if len(set(lengths.values())) > 1:
        raise ValueError(f"columns differ in length: {dict(lengths)}")
    return next(iter(lengths.values()), 0)
