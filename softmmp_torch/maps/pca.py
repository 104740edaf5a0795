"""Principal component analysis, plain as in the paper or whitened by the pooled covariance."""

from functools import partial
from typing import Self

from torch import Tensor
from torch.nn import functional

from softmmp_torch.linalg import pooled_covariance, principal_axes, within_class
from softmmp_torch.maps.base import FoldMaps, Map, MapData
from softmmp_torch.maps.feature_weights import kernel_is_affordable
from softmmp_torch.states import FittedModule

MIN_SAMPLES, MIN_SAMPLES_PER_CLASS = 2000, 100
WHITENING_RIDGE = 0.01
"""The ridge as a share of the mean variance. The ratio of features to samples is added to it."""
MIN_WITHIN_CLASS_SHARE = 1e-3
"""The least share of the variance within classes. Classes that are points would otherwise blow
up."""


class Projection(FittedModule):
    """z = scaled·matrix - shift.

    The variance within a class averages 1 per feature of z, which makes the networks' settings
    independent of the data's units.
    """

    matrix: Tensor
    shift: Tensor

    def forward(self, scaled: Tensor) -> Tensor:
        return scaled @ self.matrix - self.shift

    def resized(self, size: int) -> "Projection":
        """This projection cut to a count of features, or padded to it with zeros."""
        pad = partial(functional.pad, pad=(0, size - len(self.shift)))
        return Projection(matrix=pad(self.matrix), shift=pad(self.shift))


def fit_projection(scaled: Tensor, labels: Tensor, n_features: int) -> Projection:
    """At most `n_features` principal axes of `[samples, columns]`."""
    return normalised(principal_axes(scaled, n_features), scaled, labels)


def normalised(axes: Tensor, x: Tensor, labels: Tensor) -> Projection:
    """The projection of `x` on `axes`, centred and scaled as the networks expect."""
    z = x @ axes
    centre = z.mean(0)
    within = within_class(z, labels).square().mean()
    total = (z - centre).square().mean()
    unit = within.maximum(MIN_WITHIN_CLASS_SHARE * total).clamp(min=1e-12).sqrt()
    return Projection(matrix=axes / unit, shift=centre / unit)


def principal_components(data: MapData, fold: int) -> Projection:
    return fit_projection(*data.training_set(fold), data.n_features)


def is_well_sampled(data: MapData) -> bool:
    """Tell whether the head can do with the principal components alone, and needs no evidence."""
    least = max(MIN_SAMPLES, MIN_SAMPLES_PER_CLASS * data.folds.n_classes)
    return data.head_grows and len(data.folds.labels) >= least


class PlainMap(Map):
    NAME = "plain"

    projection: Projection

    @classmethod
    def suits(cls, data: MapData) -> bool:
        """Try the principal components alone where evidence is not needed, or costs too much."""
        is_alone = is_well_sampled(data) or not kernel_is_affordable(data)
        return cls is PlainMap and is_alone and isinstance(data.features, Tensor)

    @classmethod
    def fit(cls, data: MapData) -> FoldMaps:
        """Fit each fold's map, and resize all alike: a fold's data may have a lower rank."""
        first, *others = (cls.fit_fold(data, fold) for fold in range(data.folds.n_folds))
        size = len(first.projection.shift)
        return FoldMaps(
            [first, *(m.replace(projection=m.projection.resized(size)) for m in others)], data
        )

    @classmethod
    def fit_fold(cls, data: MapData, fold: int) -> Self:
        return cls(scaling=data.scalings[fold], projection=data.cached(principal_components, fold))

    def transform(self, scaled: Tensor) -> Tensor:
        return self.projection(scaled)


class PooledMap(PlainMap):
    """Makes the pooled covariance nearly round. A variance floor then shrinks each class's towards
    it."""

    NAME = "pooled"

    @classmethod
    def fit_fold(cls, data: MapData, fold: int) -> Self:
        plain = data.cached(principal_components, fold)
        scaled, labels = data.training_set(fold)
        z = plain(scaled)
        variances, axes = pooled_covariance(z, labels)
        ridge = variances.mean() * (WHITENING_RIDGE + z.shape[1] / len(z))
        ridge += 1e-6 * z.var(0, correction=0).mean() + 1e-12
        whitened = plain.matrix @ (axes / (variances + ridge).sqrt())
        return cls(scaling=data.scalings[fold], projection=normalised(whitened, scaled, labels))
