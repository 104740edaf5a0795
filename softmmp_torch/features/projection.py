"""Scaling and PCA: the linear map from a user's features to the ones that the models see."""

from dataclasses import dataclass

import numpy as np
import torch
from sklearn.utils.extmath import randomized_svd
from torch import Tensor

from softmmp_torch.nn.tiling import slices

REACH = 4.0
"""Values are clipped this many column widths from the middle, so an outlier cannot rule the rest."""
LARGEST_EXACT = 1024
"""With more columns than this, the principal axes come from a randomised SVD."""
BLOCK = 2**18
"""Values scaled at a time."""


@dataclass(frozen=True)
class Projection:
    """z = clip((x - middles) / widths)·matrix - shift.

    Columns are scaled by their range, not their deviation, which would blow up a column that is
    nearly always zero. The result is scaled so that the variance within a class averages 1 per
    feature, which makes the models' settings independent of the data's units.
    """

    middles: Tensor
    widths: Tensor
    matrix: Tensor
    shift: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        scaled = _scale(x, self.middles.to(x.device), self.widths.to(x.device))
        return scaled @ self.matrix.to(x) - self.shift.to(x)


def fit_projection(x: Tensor, labels: Tensor, n_features: int, shared_units: bool) -> Projection:
    """Fit on `[samples, columns]`, keeping at most `n_features` principal axes."""
    middles, widths = _measure_columns(x.cpu().numpy(), labels.cpu().numpy())
    if shared_units and widths.isfinite().any():
        widths = torch.where(widths.isfinite(), widths.nan_to_num(posinf=0).max(), widths)
    scaled = _scale(x, middles.to(x.device), widths.to(x.device)).float()
    mean = scaled.mean(0)
    axes = _principal_axes(scaled.sub_(mean), n_features)

    z = scaled @ axes
    counts = labels.bincount()[:, None]
    class_means = z.new_zeros(len(counts), z.shape[1]).index_add_(0, labels, z) / counts
    within, total = (z - class_means[labels]).square().mean(), z.square().mean()
    matrix = axes / within.maximum(1e-3 * total).clamp(min=1e-12).sqrt()
    return Projection(middles, widths, matrix.cpu().contiguous(), (mean @ matrix).cpu())


def _measure_columns(x: np.ndarray, labels: np.ndarray) -> tuple[Tensor, Tensor]:
    """Each column's middle and width: its range, less far outliers. A constant is infinitely wide."""
    ends = np.array([_usual_range(column) for column in x.T]).T
    # A rare class far from the others is no outlier.
    medians = [np.median(x[labels == k], axis=0) for k in np.flatnonzero(np.bincount(labels) > 1)]
    low, high = torch.from_numpy(np.vstack([ends, *medians])).double().aminmax(dim=0)
    middles, widths = (low + high) / 2, high - low
    return middles, torch.where(widths > 1e-14 * middles.abs(), widths, torch.inf)


def _usual_range(column: np.ndarray) -> tuple[float, float]:
    values = np.unique(column).astype(float)
    trim = 1 + len(values) // 100
    if len(values) > 3:
        low, high = values[trim], values[-1 - trim]
        slack = 5 * (high - low)
        values = values[(low - slack <= values) & (values <= high + slack)]
    return values[0], values[-1]


def _scale(x: Tensor, middles: Tensor, widths: Tensor) -> Tensor:
    scaled = torch.empty_like(x)
    for rows in slices(len(x), max(1, BLOCK // x.shape[1])):
        scaled[rows] = (x[rows] - middles).div_(widths).clamp_(-REACH, REACH)
    return scaled


def _principal_axes(centred: Tensor, most: int) -> Tensor:
    """`[columns, axes]`, widest first, without the directions in which nothing varies."""
    if centred.shape[1] <= LARGEST_EXACT:
        variances, axes = torch.linalg.eigh((centred.T @ centred).double())
        variances, axes = variances.flip(0), axes.flip(1)
    else:
        rank = min(most, *centred.shape)
        _, lengths, rows = randomized_svd(centred.cpu().numpy(), rank, random_state=0)
        variances, axes = torch.from_numpy(lengths**2), torch.from_numpy(rows.T)
    rank = int((variances > 1e-6 * variances[0]).sum())
    return axes[:, : max(1, min(most, rank))].to(centred)
