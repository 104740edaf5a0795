"""Maps that learn from the labels by kernel ridge regression. Its output for a class is the
*evidence*.

scaled -+-----------------------------------+-> projection -> z
        +-> warp -> ensemble -> evidence ---+
"""

from dataclasses import replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from softmmp_torch.linalg import principal_axes
from softmmp_torch.maps.base import FoldMaps, MapData
from softmmp_torch.maps.feature_weights import fit_ensemble, kernel_is_affordable
from softmmp_torch.maps.kernel_ridge import KernelRidgeEnsemble, Warp, evidence_of
from softmmp_torch.maps.pca import PlainMap, is_well_sampled, normalised, principal_components


class EvidenceMap(PlainMap):
    """A map to the evidence for each class, which a kernel ridge ensemble gives."""

    NAME = "evidence"

    warp: Warp
    ensemble: KernelRidgeEnsemble

    @classmethod
    def fit(cls, data: MapData) -> FoldMaps:
        evidence = [data.cached(fit_ensemble, fold).evidence for fold in range(data.folds.n_folds)]
        return replace(super().fit(data), cross_fitted=torch.stack(evidence))

    @classmethod
    def fit_fold(cls, data: MapData, fold: int) -> Self:
        fitted = data.cached(fit_ensemble, fold)
        scaled, labels = data.training_set(fold)
        evidence = fitted.evidence[0, data.some_rows(fold)].float()
        both = torch.cat([scaled, evidence], dim=1)
        projection = normalised(cls._axes(data, fold, both, labels), both, labels)
        return cls(
            scaling=data.scalings[fold],
            projection=projection,
            warp=fitted.warp,
            ensemble=fitted.ensemble,
        )

    @classmethod
    def _axes(cls, data: MapData, fold: int, both: Tensor, labels: Tensor) -> Tensor:
        axes = _evidence_axes(both[:, -data.folds.n_classes :], labels, data.n_features)
        return functional.pad(axes, (0, 0, both.shape[1] - len(axes), 0))

    def transform(self, scaled: Tensor) -> Tensor:
        return self.projection(
            torch.cat([scaled, evidence_of(scaled, self.warp, self.ensemble)], dim=1)
        )

    def training_features(self, data: MapData, fold: int, cross_fitted: Tensor | None) -> Tensor:
        assert cross_fitted is not None
        blocks = []
        for rows in data.blocks():
            scaled = data.scaled(fold, rows, len(data.features), self.scaling)
            blocks.append(
                self.projection(torch.cat([scaled, cross_fitted[:, rows].float()], dim=2))
            )
        return torch.cat(blocks, dim=1)

    def multiply_adds(self) -> int:
        matrices = self.projection.matrix, self.ensemble.landmarks, self.ensemble.coefficients
        return sum(matrix.numel() for matrix in matrices)


class MixedMap(EvidenceMap):
    """A map to the evidence for each class, beside the principal components."""

    NAME = "mixed"

    @classmethod
    def suits(cls, data: MapData) -> bool:
        return kernel_is_affordable(data) and not is_well_sampled(data)

    @classmethod
    def _axes(cls, data: MapData, fold: int, both: Tensor, labels: Tensor) -> Tensor:
        of_evidence = _evidence_axes(both[:, -data.folds.n_classes :], labels, data.folds.n_classes)
        axes = torch.block_diag(data.cached(principal_components, fold).matrix, of_evidence)
        if axes.shape[1] > data.n_features:
            axes = axes @ principal_axes(both @ axes, data.n_features)
        return axes


def _evidence_axes(evidence: Tensor, labels: Tensor, most: int) -> Tensor:
    """The classes' evidence sums to zero, so it has one axis less than there are classes."""
    axes = principal_axes(evidence, min(most, evidence.shape[1] - 1))
    return normalised(axes, evidence, labels).matrix
