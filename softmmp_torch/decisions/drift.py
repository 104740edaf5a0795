"""Drift detection: Kolmogorov-Smirnov tests of a batch's familiarity and of each of its features.

A test needs only the counts below a few fixed quantiles, so any number of rows can stream past.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from softmmp_torch.checks import MIN_SUBJECTS
from softmmp_torch.data.folds import effective_size, resample
from softmmp_torch.data.inputs import TrainingData
from softmmp_torch.data.microaggregation import is_first, smoothed_quantiles
from softmmp_torch.data.series import design_effect
from softmmp_torch.decisions.familiarity import FAMILIARITY_FRACTION
from softmmp_torch.decisions.held_out import HeldOut
from softmmp_torch.nn.tiling import part_size
from softmmp_torch.states import FittedModule

QUANTILES = 19
MAX_REFERENCE_SAMPLES, MAX_REFERENCE_VALUES = 20_000, 2**23
FALSE_ALARMS = 0.005
"""The level of the familiarity's test, and of the features' tests together."""
NEGLIGIBLE_SHIFT = 0.07
"""A distance that no count of rows makes an alarm. The final model differs about so much from its
folds'."""


@dataclass(frozen=True)
class Drift:
    alarm: bool
    """Whether the batch is unlike the data that the model's guarantees rest on."""
    columns: list[str]
    """After an alarm, a table's columns that moved, the most shifted first."""
    shifts: pd.Series
    """By column: the largest difference between the two cumulative distributions."""
    familiarity_shift: float
    samples: int


class DriftReference(FittedModule):
    edges: Tensor
    """`[features, quantiles]`, each a mean of ten subjects' values. The last is infinite, so that
    only missing values lie above it."""
    shares: Tensor
    """The share of the reference samples at or below each edge."""
    size: Tensor
    """How many independent samples the reference is worth."""
    group_size: Tensor
    """How many rows of a batch count as one, as they come in groups."""


def fit_drift_reference(data: TrainingData, masked: Callable[[Tensor], Tensor]) -> DriftReference:
    """Fit the reference on the samples, by their weights. `masked` zeroes the features to
    ignore."""
    x = data.as_fresh
    groups = data.groups
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    count = min(MAX_REFERENCE_SAMPLES, part_size(x.shape[1], MAX_REFERENCE_VALUES), len(x))
    weights = data.weights.cpu()
    rows = order[resample(_top_coded(weights, groups)[order], count)]
    x = masked(x[rows.to(x.device)]).cpu()
    is_distinct = is_first(data.subjects.cpu()[rows])
    n_copies = len(data.duplicates.cpu()[rows].unique())
    distinct = min(n_copies, effective_size(rows.bincount()), effective_size(weights))
    ordered = np.sort(x[is_distinct].T.contiguous().numpy())  # Missing values come last.
    levels = np.arange(1, QUANTILES + 2) / (QUANTILES + 1)
    edges = torch.from_numpy(smoothed_quantiles(ordered, levels))
    edges = edges.double().contiguous().nan_to_num(1e300)
    # A value that many rows share must stay below its edge in any precision.
    edges += 1e-6 * edges.abs()
    edges[:, -1] = torch.inf
    members = torch.ones(len(x)) if groups is None else groups.cpu().bincount().float()
    group_size = members.square().sum() / members.sum()
    if data.series:
        ranks = pd.DataFrame(x[rows.argsort()].numpy()).rank(na_option="top")
        group_size = torch.tensor(float(design_effect(ranks.to_numpy())))
    size = torch.minimum(members.sum() / group_size, torch.tensor(distinct))
    return DriftReference(
        edges=edges, shares=_counts(x, edges) / len(x), size=size, group_size=group_size
    )


def _top_coded(weights: Tensor, groups: Tensor | None) -> Tensor:
    """The weights, lowered so that no row or group outweighs the tenth heaviest.

    One that stood out would fill a bin of every feature, and could be read off the shares.
    """
    owners = torch.arange(len(weights)) if groups is None else groups.cpu()
    totals = owners.bincount(weights)
    if totals.count_nonzero() < MIN_SUBJECTS:
        return weights
    ceiling = totals.topk(MIN_SUBJECTS).values[-1]
    return weights * (ceiling / totals[owners]).clamp(max=1)


def _counts(x: Tensor, edges: Tensor) -> Tensor:
    """`[features, edges]`: the samples at or below each edge. A missing value is below none."""
    columns = x.T.cpu().double().contiguous()
    bins = torch.searchsorted(edges, columns).masked_fill_(columns.isnan(), edges.shape[1])
    counts = torch.zeros(len(edges), edges.shape[1] + 1, dtype=torch.long)
    return counts.scatter_add_(1, bins, torch.ones_like(bins)).cumsum(1)[:, :-1]


class DriftMonitor:
    """`update` it with each block of a batch, and then ask for the `result`."""

    def __init__(
        self, reference: DriftReference | None, held_out: HeldOut | None, sources: Any
    ) -> None:
        """`sources` names each feature's column, in a table."""
        self.reference = reference
        self.sources = sources
        self.levels = self.expected = torch.arange(1, QUANTILES + 1).double()[None] / (
            QUANTILES + 1
        )
        self.held_out = FAMILIARITY_FRACTION * float(reference.size) if reference else 1.0
        if held_out:
            self.held_out = float(held_out.effective_sizes(np.arange(len(held_out.wrong)))[-1])
            # Familiarity is uniform, but for the rows that tie.
            step = self.levels[0, 0]
            typical = held_out.familiarity[resample(held_out.weights), None]
            nearby = _counts(typical, self.levels + step) / len(typical)
            self.expected = self.levels.maximum(nearby - step)
        self.samples = 0
        self.below_levels = torch.zeros_like(self.levels)
        self.below_edges = torch.zeros_like(
            self.levels[:0] if reference is None else reference.edges
        )

    def update(self, features: Tensor, familiarity: Tensor) -> None:
        self.samples += len(features)
        self.below_levels += _counts(familiarity[:, None], self.levels)
        if self.reference is not None:
            self.below_edges += _counts(features, self.reference.edges)

    def result(self) -> Drift:
        samples = max(1, self.samples)
        reference = self.reference
        size = samples / (1 if reference is None else float(reference.group_size))
        # One-sided, as a batch that is more ordinary than usual breaks no guarantee.
        shift = max(0.0, float((self.below_levels / samples - self.expected).max()))
        alarm = shift > _critical_distance(size, self.held_out, FALSE_ALARMS)
        shifts = pd.Series(dtype=float)
        moved = []
        if reference is not None and self.samples:
            distances = (self.below_edges / samples - reference.shares).abs().amax(1)
            sizes = size, float(reference.size)
            alarm |= float(distances.max()) > _critical_distance(
                *sizes, FALSE_ALARMS / 2 / len(distances)
            )
            if self.sources:
                by_column = pd.Series(distances, self.sources).groupby(level=0).max()
                shifts = by_column.sort_values(ascending=False)
                moved = shifts.index[shifts > _critical_distance(*sizes, FALSE_ALARMS)].tolist()
        return Drift(alarm, moved if alarm else [], shifts, shift, self.samples)


def _critical_distance(size: float, other_size: float, level: float) -> float:
    """Smirnov's, for a one-sided test, widened by the negligible shift."""
    return math.hypot(
        math.sqrt(-math.log(level) / 2 * (1 / size + 1 / other_size)), NEGLIGIBLE_SHIFT
    )
