"""Synthetic rows from oversampling by interpolation, as in SMOTE (Chawla and others, 2002).

Such a row lies on the segment between two others of its class. Held out, it would be judged by a
model that has trained on both. So it is no sample, and only adds to its class's weight.
"""

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional

from softmmp_torch.features.tables.number import MAX_CODES

MAX_COLUMNS = 16
"""A row that lies on a segment does so in any of the columns, so a few are enough."""
NEIGHBOURS = 64
"""The ends of a row's segment are sought among so many rows."""
SCREENED_ROWS, MIN_SHARE = 40, 0.25
"""A class is searched if over this share of so many of its rows lie on segments. A seventh of an
iris species does, since it is measured in whole millimetres."""
MIN_REAL_ROWS = 5
"""A class that fewer rows span is a line or a curve by its nature."""
CHANCE, MAX_ANGLE = 1e-5, 0.02
"""The chance that two neighbours pass for opposite, and the most radians by which they may miss."""
TILE_ROWS = 512


def find_interpolated(rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Mark those of `[rows, columns]` that oversampling has put between two rows of their class.

    Oversampling leaves the largest class alone. So if every large class has such rows, they come
    from the data's own shape, and none is marked.
    """
    is_interpolated = np.zeros(len(rows), bool)
    x = _standardised_measures(rows)
    if x.shape[1] < 2:
        return is_interpolated
    cosines = _greatest_cosines(x)
    members = pd.Series(labels).groupby(labels).indices.values()
    members = [own for own in members if len(own) > MIN_REAL_ROWS]
    suspects = [
        _lie_between(x[own], cosines[own], _spread_over(len(own))).float().mean() > MIN_SHARE
        for own in members
    ]
    clean_sizes = [
        len(own) for own, is_suspect in zip(members, suspects, strict=True) if not is_suspect
    ]
    for own, is_suspect in zip(members, suspects, strict=True):
        if is_suspect and len(own) <= 2 * max(clean_sizes, default=0):
            real = _corners(x, cosines, own)
            if len(real) >= MIN_REAL_ROWS:
                is_interpolated[np.setdiff1d(own, real)] = True
    return is_interpolated


def with_weight_of(is_dropped: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Give the weight of the dropped rows to the other rows of their class."""
    kept = weights * ~is_dropped
    return kept * (np.bincount(labels, weights) / np.bincount(labels, kept))[labels]


def _standardised_measures(rows: np.ndarray) -> Tensor:
    """Return some columns with many values and no missing one, each scaled to its range."""
    columns = []
    for cells in rows.T:
        if len(pd.unique(cells)) > MAX_CODES and np.isfinite(cells).all():
            cells = cells.astype(float)
            columns.append((cells - cells.min()) / np.ptp(cells))
        if len(columns) == MAX_COLUMNS:
            break
    return torch.from_numpy(np.reshape(columns, (len(columns), len(rows))).T.copy())


def _greatest_cosines(x: Tensor) -> Tensor:
    """`[rows]`: the cosine below which two of a row's neighbours are in opposite directions.

    Interpolation makes new values. Rows line up by chance in the columns where they share values,
    such as zeros or whole numbers, so only those count in which a row's value is its own.
    """
    dimensions = torch.from_numpy(sum(~pd.Index(cells).duplicated(False) for cells in x.T.numpy()))
    angles = (CHANCE ** (1 / (dimensions.double() - 1))).clamp(max=MAX_ANGLE)
    return torch.where(dimensions > 1, -angles.cos(), -torch.inf)


def _spread_over(count: int) -> Tensor:
    return torch.linspace(0, count - 1, min(count, SCREENED_ROWS)).long()


def _corners(x: Tensor, cosines: Tensor, rows: np.ndarray) -> np.ndarray:
    """Return the rows that lie on no segment. Thinning a crowd brings further ends within reach."""
    while True:
        own = x[rows]
        tiles = torch.arange(len(rows)).split(TILE_ROWS)
        is_between = torch.cat([_lie_between(own, cosines[rows], tile) for tile in tiles]).numpy()
        if not is_between.any():
            return rows
        rows = rows[~is_between]


def _lie_between(x: Tensor, greatest_cosines: Tensor, asked: Tensor) -> Tensor:
    """Tell which of the `asked` rows have two neighbours in opposite directions."""
    nearest = torch.cdist(x[asked], x).topk(min(NEIGHBOURS, len(x)), largest=False).indices
    directions = functional.normalize(x[nearest] - x[asked, None], dim=2)
    cosines = directions @ directions.mT
    return cosines.amin((1, 2)) < greatest_cosines[asked]
