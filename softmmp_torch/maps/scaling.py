"""Min-max scaling that resists outliers: the first step of every map."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from softmmp_torch.data.microaggregation import smoothed_quantiles
from softmmp_torch.features.encoder import Role
from softmmp_torch.features.sparse import SparseFeatures
from softmmp_torch.features.tables.number import MAX_CODES
from softmmp_torch.maps.target_encoding import TargetEncoding
from softmmp_torch.nn.tiling import slices
from softmmp_torch.states import FittedModule

CLIP_WIDTHS = 4.0
"""Values are clipped this many column widths from the middle, so an outlier cannot rule the
rest."""
OUTLIER_SPANS = 5
"""A value is left out of its column's range if it lies this many spans beyond the middle 98% of
values."""
RESOLUTION = 1e-5
"""Scaled values that lie closer may differ only by rounding, as the sines of 5 and of 7 o'clock do.
A map must not tell them apart, since another runtime rounds otherwise."""
MAX_DESCRIBED = 1000
"""About so many values give a column's mean and deviation."""
SCALING_BLOCK = 2**18
"""Values scaled at a time."""


class Scaling(FittedModule):
    """(x - middles) / widths, with `fills` for the missing. It works in float64, as units may be
    any size.

    Columns are scaled by their range, not their deviation, which would blow up a column that is
    nearly always zero.
    """

    middles: Tensor
    widths: Tensor
    """Infinite for a constant column."""
    fills: Tensor
    """The scaled values that stand in for missing ones."""
    targets: TargetEncoding
    """The target encoding of many categories. Its outputs follow the scaled features."""

    @property
    def origin(self) -> Tensor:
        """What can be taken off the features so that float32 holds them. Categories' numbers must
        stay."""
        return self.middles.index_fill(0, self.targets.columns, 0)

    @property
    def n_outputs(self) -> int:
        return len(self.middles) + len(self.targets.columns) * self.targets.table.shape[1]

    def forward(self, x: Any) -> Any:
        if isinstance(x, SparseFeatures):
            return x.with_others(self.of_columns(x.other_columns)(x.others()))
        if not len(self.targets.columns):
            return self.rescale(x)
        return torch.cat([self.rescale(x), self.targets(x).to(x.dtype)], dim=1)

    def rescale(self, x: Tensor, clip: float = CLIP_WIDTHS) -> Tensor:
        scaled = (x - self.middles).div_(self.widths).clamp_(-clip, clip).to(x.dtype)
        return (
            torch.where(x.isnan(), self.fills.to(x.dtype), scaled) if may_be_missing(x) else scaled
        )

    def restore(self, scaled: Tensor) -> Tensor:
        """Undo `rescale`, in float64."""
        return (scaled * self.widths.masked_fill(self.widths.isinf(), 0) + self.middles).double()

    def of_columns(self, columns: np.ndarray) -> Self:
        """The scaling of these columns alone. They include all that are target encoded."""
        own = torch.from_numpy(columns).to(self.middles.device)
        targets = self.targets.replace(columns=torch.searchsorted(own, self.targets.columns))
        parts = {name: getattr(self, name)[own] for name in ("middles", "widths", "fills")}
        return self.replace(**parts, targets=targets)

    def in_blocks(self, x: Any) -> Any:
        """Scale into float32, without a float64 copy of all the samples. `SparseFeatures` stay
        sparse."""
        if isinstance(x, SparseFeatures):
            return x.with_others(self.of_columns(x.other_columns).in_blocks(x.others()))
        scaled = x.new_empty(len(x), self.n_outputs, dtype=torch.float32)
        for rows in slices(len(x), max(1, SCALING_BLOCK // max(1, x.shape[1]))):
            scaled[rows] = self(x[rows])
        return scaled


def may_be_missing(x: Tensor) -> bool:
    """Return False if no value is NaN, which a sum tells far sooner than `isnan`.

    A graph cannot ask, and a GPU should not be waited for.
    """
    return torch.compiler.is_compiling() or not x.is_cpu or bool(x.sum().isnan())


def fit_scaling(x: Any, labels: Tensor, shared_units: bool, roles: Tensor | None = None) -> Scaling:
    """Fit each column's range, less far outliers, from `[samples, columns]` with NaN for missing
    values."""
    roles = torch.zeros(x.shape[1]) if roles is None else roles.cpu()
    measured = roles != Role.N_GRAM
    columns = np.ascontiguousarray(x[:, measured.nonzero()[:, 0].to(x.device)].cpu().numpy().T)
    classes = labels.cpu().numpy()
    missing = np.isnan(columns)
    for column in np.flatnonzero(missing.any(1)):
        known = columns[column, ~missing[column]]
        columns[column, missing[column]] = _medians(np.sort(known)[None])[0] if len(known) else 0
    ordered = np.sort(columns)
    ends = _usual_ranges(ordered)
    if len(trimmed := np.flatnonzero((ends != ordered[:, [0, -1]]).any(1))):
        # A rare class far from the others is no outlier.
        members = (classes == k for k in np.flatnonzero(np.bincount(classes) > 1))
        medians = [np.median(columns[trimmed][:, own], axis=1) for own in members]
        spans = np.column_stack([ends[trimmed], *medians])
        ends[trimmed] = np.column_stack([spans.min(1), spans.max(1)])

    low, high = torch.from_numpy(_widened(ends, ordered)).T
    middles = (low + high) / 2
    widths = high - low
    widths = torch.where(widths > 1e-14 * middles.abs(), widths, torch.inf)
    roles = roles[measured]
    shared = (roles == Role.EMBEDDING) | shared_units
    hidden = (roles == Role.CODE) | (roles == Role.NOVELTY)
    widths[hidden] = torch.inf
    if (shared & widths.isfinite()).any():
        widths[shared & ~hidden] = widths[shared].nan_to_num(posinf=0).max()
    fills = (torch.from_numpy(_medians(ordered)) - middles) / widths
    parts = {"middles": (middles, 0), "widths": (widths, 1), "fills": (fills.float(), 0)}
    whole = {
        name: own.new_full(measured.shape, of_n_grams).masked_scatter(measured, own)
        for name, (own, of_n_grams) in parts.items()
    }
    return Scaling(**whole, targets=TargetEncoding.none()).to(x.device)


def _medians(ordered: np.ndarray) -> np.ndarray:
    return smoothed_quantiles(ordered, np.array([0.5]))[:, 0]


def _widened(ends: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """Move the ends `[columns, 2]` out to whole mean deviations from the mean, but for codes.

    The ends would otherwise be cells, and spell out a row that is the extreme of most columns.
    """
    has_many_values = np.count_nonzero(np.diff(ordered), axis=1) >= MAX_CODES
    values = ordered[:, :: 1 + ordered.shape[1] // MAX_DESCRIBED].clip(*np.hsplit(ends, 2))
    means = values.mean(1, keepdims=True)
    steps = np.abs(values - means).mean(1, keepdims=True)
    is_widened = has_many_values[:, None] & (steps > 0)
    counts = np.ceil(np.abs(ends - means) / np.where(is_widened, steps, 1))
    return np.where(is_widened, means + counts * steps * [-1, 1], ends)


def _usual_ranges(ordered: np.ndarray) -> np.ndarray:
    """`[columns, 2]`: the least and the greatest value that is no outlier."""
    places = np.cumsum(np.diff(ordered, prepend=ordered[:, :1]) > 0, axis=1, dtype=np.int32)
    last = places[:, -1:]
    trim = np.where(last > 2, 1 + (last + 1) // 100, 0)
    low, high = (_at(ordered, (places < place).sum(1)) for place in (trim, last - trim))
    slack = OUTLIER_SPANS * (high - low)
    first = (ordered < low - slack).sum(1)
    beyond = (ordered <= high + slack).sum(1)
    return np.hstack([_at(ordered, first), _at(ordered, beyond - 1)])


def _at(rows: np.ndarray, places: np.ndarray) -> np.ndarray:
    return np.take_along_axis(rows, places[:, None], axis=1).astype(float)
