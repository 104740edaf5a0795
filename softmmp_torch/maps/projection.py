"""Scaling and PCA: the plain map from an encoder's features to the ones that the networks see."""

import numpy as np
import torch
from sklearn.utils.extmath import randomized_svd
from torch import Tensor
from torch.nn import functional

from softmmp_torch.fitted import FittedModule
from softmmp_torch.nn.tiling import slices

CLIP_WIDTHS = 4.0
"""Values are clipped this many column widths from the middle, so an outlier cannot rule the rest."""
MAX_EXACT_PCA = 1024
"""With more columns than this, the principal axes come from a randomised SVD."""
SCALING_BLOCK = 2**20
"""Values scaled at a time."""


class Scaling(FittedModule):
    """(x - middles) / widths, with `fills` for the gaps. It works in float64, as units may be any size.

    Columns are scaled by their range, not their deviation, which would blow up a column that is
    nearly always zero.
    """

    middles: Tensor
    widths: Tensor
    """Infinite for a constant column."""
    fills: Tensor
    """Already scaled."""

    def forward(self, x: Tensor, clip: float = CLIP_WIDTHS) -> Tensor:
        scaled = ((x - self.middles) / self.widths).clamp(-clip, clip).to(x.dtype)
        return torch.where(x.isnan(), self.fills.to(x.dtype), scaled)

    def in_blocks(self, x: Tensor) -> Tensor:
        """In float32, and without a float64 copy of all the samples."""
        scaled = x.new_empty(x.shape, dtype=torch.float32)
        for rows in slices(len(x), max(1, SCALING_BLOCK // x.shape[1])):
            scaled[rows] = self(x[rows])
        return scaled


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


def fit_scaling(x: Tensor, labels: Tensor, shared_units: bool) -> Scaling:
    """Each column's range, less far outliers, from `[samples, columns]` with NaN for gaps."""
    columns, classes = x.T.cpu().numpy().copy(), labels.cpu().numpy()
    gaps = np.isnan(columns)
    for column in np.flatnonzero(gaps.any(1)):
        known = columns[column, ~gaps[column]]
        columns[column, gaps[column]] = np.median(known) if len(known) else 0
    ordered = np.sort(columns)
    ends = _usual_ranges(ordered)
    if len(trimmed := np.flatnonzero((ends != ordered[:, [0, -1]]).any(1))):
        # A rare class far from the others is no outlier.
        members = (classes == k for k in np.flatnonzero(np.bincount(classes) > 1))
        spans = np.column_stack(
            [ends[trimmed], *(np.median(columns[trimmed][:, m], axis=1) for m in members)]
        )
        ends[trimmed] = np.column_stack([spans.min(1), spans.max(1)])

    low, high = torch.from_numpy(ends).T
    middles, widths = (low + high) / 2, high - low
    widths = torch.where(widths > 1e-14 * middles.abs(), widths, torch.inf)
    if shared_units and widths.isfinite().any():
        widths = torch.full_like(widths, float(widths.nan_to_num(posinf=0).max()))
    fills = (torch.from_numpy(ordered[:, len(x) // 2]) - middles) / widths
    return Scaling(middles=middles, widths=widths, fills=fills.float()).to(x.device)


def _usual_ranges(ordered: np.ndarray) -> np.ndarray:
    """`[columns, 2]`. Far is five times the span of the middle 98% of a column's distinct values."""
    places = np.cumsum(np.diff(ordered, prepend=ordered[:, :1]) > 0, axis=1, dtype=np.int32)
    last = places[:, -1:]
    trim = np.where(last > 2, 1 + (last + 1) // 100, 0)
    low, high = (_at(ordered, (places < place).sum(1)) for place in (trim, last - trim))
    slack = 5 * (high - low)
    first, beyond = (ordered < low - slack).sum(1), (ordered <= high + slack).sum(1)
    return np.hstack([_at(ordered, first), _at(ordered, beyond - 1)])


def _at(rows: np.ndarray, places: np.ndarray) -> np.ndarray:
    return np.take_along_axis(rows, places[:, None], axis=1).astype(float)


def fit_projection(scaled: Tensor, labels: Tensor, n_features: int) -> Projection:
    """At most `n_features` principal axes of `[samples, columns]`."""
    mean = scaled.mean(0)
    return normalised(principal_axes(scaled - mean, n_features), scaled, labels)


def normalised(axes: Tensor, x: Tensor, labels: Tensor) -> Projection:
    """The projection of `x` on `axes`, centred and scaled as the networks expect."""
    z = x @ axes
    centre = z.mean(0)
    within, total = within_class(z, labels).square().mean(), (z - centre).square().mean()
    unit = within.maximum(1e-3 * total).clamp(min=1e-12).sqrt()
    return Projection(matrix=axes / unit, shift=centre / unit)


def class_means(x: Tensor, labels: Tensor, n_classes: int) -> Tensor:
    sums = x.new_zeros(n_classes, x.shape[1]).index_add_(0, labels, x)
    return sums / labels.bincount(minlength=n_classes).clamp(min=1)[:, None]


def within_class(x: Tensor, labels: Tensor) -> Tensor:
    """Each sample less the mean of its class."""
    return x - class_means(x, labels, int(labels.max()) + 1)[labels]


def principal_axes(centred: Tensor, most: int) -> Tensor:
    """`[columns, axes]`, widest first, without the directions in which nothing varies."""
    if centred.shape[1] <= MAX_EXACT_PCA:
        variances, axes = torch.linalg.eigh((centred.T @ centred).double())
        variances, axes = variances.flip(0), axes.flip(1)
    else:
        rank = min(most, *centred.shape)
        _, lengths, rows = randomized_svd(centred.cpu().numpy(), rank, random_state=0)
        variances, axes = torch.from_numpy(lengths**2), torch.from_numpy(rows.T)
    rank = int((variances > 1e-6 * variances[0]).sum())
    return axes[:, : max(1, min(most, rank))].to(centred)
