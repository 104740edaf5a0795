"""Features that are mostly zero, as a text's n-grams are. They are held and worked on sparse."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class SparseFeatures:
    """Stands in for a tensor `[samples, columns]`, or `[1, samples, columns]`.

    An index of rows or of columns gives a dense tensor, and so do the statistics and the product.
    So what uses only those need not know which of the two it has.
    """

    matrix: sparse.csr_array
    device: torch.device
    other_columns: np.ndarray
    """The columns that are no n-grams. Only they may have missing values, or need shifting."""
    has_leading_axis: bool = False

    @classmethod
    def of(
        cls, blocks: Sequence[sparse.csr_array], device: torch.device, other_columns: np.ndarray
    ) -> Self:
        return cls(sparse.csr_array(sparse.vstack(blocks)), device, other_columns)

    @property
    def shape(self) -> tuple[int, ...]:
        return (1, *self.matrix.shape) if self.has_leading_axis else self.matrix.shape

    @property
    def T(self) -> Self:
        return replace(self, matrix=sparse.csr_array(self.matrix.T))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        if index is None or isinstance(index, int):
            return replace(self, has_leading_axis=index is None)
        parts = index if isinstance(index, tuple) else (index,)
        copies, *axes = parts if self.has_leading_axis else (0, *parts)
        part = self.matrix[tuple(map(_on_host, axes))]
        return self._dense(part.toarray())[None][copies]

    def __matmul__(self, dense: Tensor) -> Tensor:
        return sparse_product(self.matrix, dense)

    def __mul__(self, scales: Tensor) -> Self:
        """Each column times its own of the `scales`."""
        matrix = self.matrix.copy()
        matrix.data *= scales.flatten().cpu().numpy()[matrix.indices]
        return replace(self, matrix=matrix)

    def cpu(self) -> Self:
        return replace(self, device=torch.device("cpu"))

    def square(self) -> Self:
        return replace(self, matrix=self.matrix.power(2))

    def mean(self, dim: int) -> Tensor:
        return self._dense(self.matrix.mean(dim))

    def aminmax(self, dim: int) -> tuple[Tensor, Tensor]:
        lows = self.matrix.min(dim).toarray().ravel()
        highs = self.matrix.max(dim).toarray().ravel()
        return self._dense(lows), self._dense(highs)

    def others(self) -> Tensor:
        """`[samples, other columns]`."""
        return self[:, self.other_columns]

    def with_others(self, values: Tensor) -> Self:
        """These features with other values for `others`, and in the type of those. Any further
        columns of `values` are added at the end."""
        samples, width = self.matrix.shape
        added = values.shape[1] - len(self.other_columns)
        places = np.append(self.other_columns, width + np.arange(added))
        shape = samples, width + added

        is_kept = np.ones(width, bool)
        is_kept[self.other_columns] = False
        new = to_sparse(values)
        kept = np.where(is_kept[self.matrix.indices], self.matrix.data, 0).astype(new.dtype)
        n_grams = sparse.csr_array((kept, self.matrix.indices, self.matrix.indptr), shape)
        others = sparse.csr_array((new.data, places[new.indices], new.indptr), shape)
        return replace(self, matrix=n_grams + others, other_columns=places)

    def fingerprints(self) -> np.ndarray:
        """`[samples, 4]`: random projections, which are equal for equal rows."""
        known = self.matrix.astype(np.float64)
        known.data = np.nan_to_num(known.data, nan=np.pi)
        # Each value goes in by its bits, or a large one in another column would drown a text's.
        known.data = (known.data.view(np.uint64) % 1_000_003 + 1).astype(np.float64)
        return known @ np.random.default_rng(0).normal(size=(known.shape[1], 4))

    def _dense(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.astype(self.matrix.dtype, copy=False)).to(self.device)


def _on_host(index: Any) -> Any:
    return index.cpu().numpy() if isinstance(index, Tensor) else index


def to_sparse(block: Tensor) -> sparse.csr_array:
    values = block.cpu().numpy().ravel()
    places = np.flatnonzero(values != 0)
    ends = np.searchsorted(places, np.arange(len(block) + 1) * block.shape[1])
    columns = (places % block.shape[1]).astype(np.int32)
    return sparse.csr_array((values[places], columns, ends.astype(np.int32)), block.shape)


def sparse_product(matrix: sparse.csr_array, dense: Tensor) -> Tensor:
    """`matrix @ dense`, on the device of `dense`."""
    parts = matrix.indices, matrix.indptr[:-1], matrix.data
    places, starts, values = (torch.from_numpy(part).to(dense.device) for part in parts)
    return functional.embedding_bag(
        places, dense.contiguous(), starts, mode="sum", per_sample_weights=values
    )


def select(features: Any, rows: Tensor | slice) -> Any:
    """These samples of a tensor or of `SparseFeatures`, in the same form."""
    if isinstance(features, SparseFeatures):
        return replace(features, matrix=features.matrix[_on_host(rows)])
    return features[..., rows.to(features.device) if isinstance(rows, Tensor) else rows, :]


def column_variances(features: Any) -> Tensor:
    """`[columns]`, of a tensor or of `SparseFeatures`."""
    if isinstance(features, SparseFeatures):
        return (features.square().mean(0) - features.mean(0).square()).relu()
    return (features - features.mean(0)).square_().mean(0)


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
