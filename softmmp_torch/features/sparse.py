"""Features that are mostly zero, as those of a text are. They are held sparse, and read a part at a
time."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor


@dataclass(frozen=True)
class SparseFeatures:
    """Stands in for a tensor `[samples, columns]`, or `[1, samples, columns]`.

    An index of rows or of columns gives a dense tensor. So what reads a bounded part at a time need
    not know which of the two it has. The kernel maps read all the rows at once.
    """

    matrix: sparse.csr_array
    device: torch.device
    has_leading_axis: bool = False

    @classmethod
    def of(cls, blocks: Iterable[Tensor], device: torch.device) -> "SparseFeatures":
        return cls(sparse.csr_array(sparse.vstack([to_sparse(block) for block in blocks])), device)

    @property
    def shape(self) -> tuple[int, ...]:
        return (1, *self.matrix.shape) if self.has_leading_axis else self.matrix.shape

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        if index is None or isinstance(index, int):
            return replace(self, has_leading_axis=index is None)
        parts = index if isinstance(index, tuple) else (index,)
        copies, *axes = parts if self.has_leading_axis else (0, *parts)
        places = tuple(axis.cpu().numpy() if isinstance(axis, Tensor) else axis for axis in axes)
        return torch.from_numpy(self.matrix[places].toarray())[None][copies].to(self.device)

    def fingerprints(self) -> np.ndarray:
        """`[samples, 4]`: random projections, which are equal for equal rows."""
        known = self.matrix.astype(np.float64)
        known.data = np.nan_to_num(known.data, nan=np.pi)
        # Each value goes in by its bits, or a large one in another column would drown a text's.
        known.data = (known.data.view(np.uint64) % 1_000_003 + 1).astype(np.float64)
        return known @ np.random.default_rng(0).normal(size=(known.shape[1], 4))


def to_sparse(block: Tensor) -> sparse.csr_array:
    values = block.cpu().numpy().ravel()
    places = np.flatnonzero(values != 0)
    ends = np.searchsorted(places, np.arange(len(block) + 1) * block.shape[1])
    columns = (places % block.shape[1]).astype(np.int32)
    return sparse.csr_array((values[places], columns, ends.astype(np.int32)), block.shape)


def select(features: Any, rows: Tensor) -> Any:
    """These samples of a tensor or of `SparseFeatures`, in the same form."""
    if isinstance(features, SparseFeatures):
        return replace(features, matrix=features.matrix[rows.cpu().numpy()])
    return features[..., rows.to(features.device), :]


def with_rows(features: Any, rows: Tensor, values: Tensor) -> Any:
    """A copy of the features `[augmentations, samples, columns]`, with other values for these
    samples."""
    if not isinstance(features, SparseFeatures):
        return features.index_copy(1, rows, values)
    samples = features.matrix.shape[0]
    sources = np.arange(samples)
    sources[rows.cpu().numpy()] = samples + np.arange(len(rows))
    both = sparse.csr_array(sparse.vstack([features.matrix, to_sparse(values[0])]))
    return replace(features, matrix=both[sources])
