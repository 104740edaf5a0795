"""The student's map: linear in the scaled columns, and in a few ramps of them."""

from typing import Self

from torch import Tensor
from torch.nn import functional

from softmmp_torch.features.sparse import column_variances
from softmmp_torch.linalg import within_class
from softmmp_torch.maps.base import Map, MapData
from softmmp_torch.maps.binning import Ramps
from softmmp_torch.maps.network_training import fit_fold_ramps
from softmmp_torch.maps.pca import Projection
from softmmp_torch.maps.scaling import Scaling

MIN_STRETCH = 1e-12
"""In the place of 0, for a ramp whose column another scaling takes for constant."""


class LinearMap(Map):
    """Distillation fits it, so the setting `map` cannot choose it."""

    NAME = "linear"

    ramps: Ramps
    """They let a threshold, or the crowded end of a skewed column, count for what it should."""
    projection: Projection

    def transform(self, scaled: Tensor) -> Tensor:
        return self.projection(self.ramps.appended(scaled))

    def on_scaling(self, other: Scaling) -> Self:
        """The same map behind another scaling. The ramps and the projection take up the change."""
        own = self.scaling
        stretch = (other.widths / own.widths).nan_to_num(0, posinf=0)
        shift = (other.middles - own.middles) / own.widths
        further = len(self.projection.matrix) - len(stretch)
        stretch = functional.pad(stretch.float(), (0, further), value=1.0)
        shift = functional.pad(shift.float(), (0, further))

        of_ramps = stretch[self.ramps.columns].clamp(min=MIN_STRETCH)
        ramps = self.ramps.replace(
            middles=(self.ramps.middles - shift[self.ramps.columns]) / of_ramps,
            slopes=self.ramps.slopes * of_ramps,
        )
        matrix = self.projection.matrix
        projection = Projection(
            matrix=stretch[:, None] * matrix, shift=self.projection.shift - shift @ matrix
        )
        scaling = other.replace(targets=own.targets)
        return self.replace(scaling=scaling, ramps=ramps, projection=projection)


def choose_ramps(data: MapData, most: int) -> list[Ramps]:
    """Each fold's ramps that tell the most of the labels. All folds get equally many."""
    ranked = [data.cached(_ranked_ramps, fold) for fold in range(data.folds.n_folds)]
    count = min(most, len(ranked[0].columns))

    def resized(tensor: Tensor) -> Tensor:  # A ramp with a slope of 0 is always 0.
        return functional.pad(tensor, (0, count - len(tensor)))

    return [Ramps(**{name: resized(t) for name, t in own.state_dict().items()}) for own in ranked]


def _ranked_ramps(data: MapData, fold: int) -> Ramps:
    """A fold's ramps, by the share of their variance that lies between the classes."""
    scaled, labels = data.training_set(fold)
    ramps = data.cached(fit_fold_ramps)[fold]
    values = ramps(scaled)
    between = 1 - within_class(values, labels).square().mean(0) / column_variances(values)
    order = between.nan_to_num().argsort(descending=True, stable=True)
    return Ramps(**{name: tensor[order] for name, tensor in ramps.state_dict().items()})
