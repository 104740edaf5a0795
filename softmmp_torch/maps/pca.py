"""Principal component analysis, plain as in the paper or whitened by the pooled covariance."""

from typing import Self

from torch import Tensor

from softmmp_torch.linalg import pooled_covariance
from softmmp_torch.maps.base import FoldMaps, Map, MapData
from softmmp_torch.maps.projection import Projection, fit_projection, normalised

WHITENING_RIDGE = 0.01
"""As a share of the mean variance. The ratio of features to samples is added to it."""


def principal_components(data: MapData, fold: int) -> Projection:
    return fit_projection(*data.training_set(fold), data.n_features)


class PlainMap(Map):
    NAME = "plain"

    projection: Projection

    @classmethod
    def fit(cls, data: MapData) -> FoldMaps:
        """A fold's data may have another rank than the whole's."""
        first, *others = (cls.fit_fold(data, fold) for fold in range(data.folds.n_folds))
        size = len(first.projection.shift)
        return FoldMaps([first, *(m.replace(projection=m.projection.resized(size)) for m in others)], data)

    @classmethod
    def fit_fold(cls, data: MapData, fold: int) -> Self:
        return cls(scaling=data.scalings[fold], projection=data.cached(principal_components, fold))

    def transform(self, scaled: Tensor) -> Tensor:
        return self.projection(scaled)


class PooledMap(PlainMap):
    """Makes the pooled covariance nearly round. A variance floor then shrinks each class's towards it."""

    NAME = "pooled"

    @classmethod
    def fit_fold(cls, data: MapData, fold: int) -> Self:
        plain, (scaled, labels) = data.cached(principal_components, fold), data.training_set(fold)
        z = plain(scaled)
        variances, axes = pooled_covariance(z, labels)
        ridge = variances.mean() * (WHITENING_RIDGE + z.shape[1] / len(z))
        ridge += 1e-6 * z.var(0, correction=0).mean() + 1e-12
        whitening = axes / (variances + ridge).sqrt()
        return cls(
            scaling=data.scalings[fold], projection=normalised(plain.matrix @ whitening, scaled, labels)
        )
