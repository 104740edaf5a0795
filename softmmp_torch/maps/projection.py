"""The affine projection that ends a map, and principal component analysis."""

from torch import Tensor
from torch.nn import functional

from softmmp_torch.fitted import FittedModule
from softmmp_torch.linalg import principal_axes, within_class

MIN_WITHIN_CLASS_SHARE = 1e-3
"""Of the total variance. Classes that are points would otherwise be blown up without bound."""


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
        """Cut, or padded with zeros."""
        change = 0, size - len(self.shift)
        return Projection(
            matrix=functional.pad(self.matrix, change), shift=functional.pad(self.shift, change)
        )


def fit_projection(scaled: Tensor, labels: Tensor, n_features: int) -> Projection:
    """At most `n_features` principal axes of `[samples, columns]`."""
    return normalised(principal_axes(scaled - scaled.mean(0), n_features), scaled, labels)


def normalised(axes: Tensor, x: Tensor, labels: Tensor) -> Projection:
    """The projection of `x` on `axes`, centred and scaled as the networks expect."""
    z = x @ axes
    centre = z.mean(0)
    within, total = within_class(z, labels).square().mean(), (z - centre).square().mean()
    unit = within.maximum(MIN_WITHIN_CLASS_SHARE * total).clamp(min=1e-12).sqrt()
    return Projection(matrix=axes / unit, shift=centre / unit)
