"""Piecewise linear encoding of numbers (Gorishniy and others, 2022): a ramp for each bin of a
column."""

import heapq
import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from softmmp_torch.data.microaggregation import smoothed_quantiles
from softmmp_torch.maps.scaling import RESOLUTION
from softmmp_torch.states import FittedModule

QUANTILE_BINS, MAX_SPLITS = 4, 31
MIN_LEAF = 10
SPLIT_GAIN = 2.0
"""A split must gain this many nats for each class, and the log of the count of places that it could
have."""
MAX_BINNING_SAMPLES, MAX_PLACES = 50_000, 512
MAX_COUNTS = 2**15
"""The most places to split at, times the classes."""
MAX_RAMPS = 2048


class Ramps(FittedModule):
    """Ramps that each go from -1 to 1 over a bin. Every tensor may have a leading axis of folds."""

    NUMBERS_EACH = 3

    columns: Tensor
    middles: Tensor
    slopes: Tensor

    def forward(self, x: Tensor) -> Tensor:
        picked = x.gather(-1, self.columns[..., None, :].expand(*x.shape[:-1], -1))
        return ((picked - self.middles[..., None, :]) * self.slopes[..., None, :]).clamp_(-1, 1)

    def appended(self, x: Tensor) -> Tensor:
        """`x`, followed by its ramps."""
        return torch.cat([x, self(x)], dim=-1) if self.columns.shape[-1] else x


def fit_ramps(scaled: Any, labels: Tensor, own_units: Tensor) -> Ramps:
    """Bins end at a column's quartiles, and at the splits that a tree on that column alone would
    make."""
    y = labels[:MAX_BINNING_SAMPLES].cpu().numpy()
    columns = np.flatnonzero(own_units.cpu().numpy()).tolist()
    x = scaled[:MAX_BINNING_SAMPLES, own_units.nonzero()[:, 0]].T.cpu().numpy()
    most = min(MAX_SPLITS, MAX_RAMPS // max(1, len(columns)) - QUANTILE_BINS)
    bins = []
    for column, cells in zip(columns, x, strict=True) if most >= 0 else ():
        values, places = np.unique(cells, return_inverse=True)
        if len(values) > 2:
            ordered = np.sort(cells)[None]
            quantiles = smoothed_quantiles(ordered, np.linspace(0, 1, QUANTILE_BINS + 1))[0]
            steps = _steps_at(_splits(values, places, y, most), ordered[0])
            edges = np.unique([*quantiles, *steps])
            wide = [
                (low, high) for low, high in itertools.pairwise(edges) if high - low > RESOLUTION
            ]
            bins += [(column, (low + high) / 2, 2 / (high - low)) for low, high in wide]
    columns, middles, slopes = torch.tensor(bins, dtype=torch.float64).view(-1, 3).T
    return Ramps(columns=columns.long(), middles=middles.float(), slopes=slopes.float()).to(
        scaled.device
    )


def _steps_at(splits: list[float], ordered: np.ndarray) -> list[float]:
    """Return the two edges of a steep bin at each split. Neither is a cell of the sorted column."""
    edges = []
    for place in np.searchsorted(ordered, splits):
        below = ordered[max(0, place - MIN_LEAF) : place]
        above = ordered[place : place + MIN_LEAF]
        middle = (below[-1] + above[0]) / 2
        half_width = (above.mean() - below.mean()) / MIN_LEAF
        edges += [middle - half_width, middle + half_width]
    return edges


def _splits(values: np.ndarray, places: np.ndarray, labels: np.ndarray, most: int) -> list[float]:
    """Find where a tree on one column would split. Returns the least value above each split."""
    cuts = np.arange(1, len(values))
    most_places = min(MAX_PLACES, MAX_COUNTS // (labels.max() + 1))
    if len(cuts) > most_places:
        cuts = np.unique(np.sort(places)[:: -(-len(places) // most_places)])[1:]
    counts = np.zeros((len(cuts) + 2, labels.max() + 1))
    np.add.at(counts, (np.searchsorted(cuts, places, side="right") + 1, labels), 1)
    below = counts.cumsum(0)
    needed = SPLIT_GAIN * counts.shape[1] + np.log(len(cuts) + 1)

    def best(first: int, last: int) -> tuple[float, int, int, int]:
        left = below[first + 1 : last] - below[first]
        whole = below[last] - below[first]
        gains = _likelihood(left) + _likelihood(whole - left) - _likelihood(whole)
        gains = np.append(gains * (np.minimum(left.sum(1), (whole - left).sum(1)) >= MIN_LEAF), 0)
        return -gains.max(), first, first + 1 + int(gains.argmax()), last

    leaves = [best(0, len(cuts) + 1)]
    edges = list[float]()
    while len(edges) < most and -leaves[0][0] > needed:
        _, first, middle, last = heapq.heappop(leaves)
        edges.append(values[cuts[middle - 1]])
        for part in (first, middle), (middle, last):
            heapq.heappush(leaves, best(*part))
    return edges


def _likelihood(counts: np.ndarray) -> np.ndarray:
    return (counts * np.log(counts.clip(1e-9) / counts.sum(-1, keepdims=True).clip(1e-9))).sum(-1)
