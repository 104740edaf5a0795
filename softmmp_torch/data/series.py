"""Serial dependence: rows that come in order, as sensor readings, transactions and video frames do.

A random split would test such a row on its own neighbours. So a series is cut into contiguous
blocks, which every split treats as groups: blocked cross-validation.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import rankdata

from softmmp_torch.features.encoder import Role, as_numpy
from softmmp_torch.features.tables.number import MAX_CODES
from softmmp_torch.nn.tiling import part_size

MIN_ROWS, MAX_ROWS, MAX_COLUMNS = 100, 20_000, 256
"""Fewer distinct rows cannot show that neighbours are alike. A stretch of the most shows it well
enough."""
ALIKE, VERY_ALIKE = 0.5, 0.25
"""Neighbours' squared difference as a share of distant rows': in all the columns, or in any two
measures."""
DISTANT_SHARE = 0.1
"""Distant rows are this share of their class apart."""
SORTED_LAG = 8
"""In a file that is sorted by a measure, other columns follow it slowly. So distant is only this
far."""
SOURCES, MIN_ROWS_OF_SOURCES = 32, 300
"""Where sources take turns, a row's neighbour is the nearest of so many next ones. It takes more
rows to show that this is beyond chance."""
MIN_TIES = 16
"""A column can be seen to break the ties of earlier sort keys only where so many rows tie."""
BLOCKS = 30
"""Fewer blocks would be far too harsh on a file that is only sorted, and more would flatter noise
that drifts."""
BLOCKS_OF_A_BURST = 5
BATCHES = 25


def find_series(
    x: Any, labels: np.ndarray, in_date_order: bool, roles: Sequence[Role] | None = None
) -> str | None:
    """Say what shows the rows `[samples, columns]` to be a series, or return None if nothing does.

    The parts of a date do not count: in its order they are alike, however independent the rows.
    """
    columns = (
        np.flatnonzero(np.not_equal(roles, Role.AUXILIARY)) if roles else np.arange(x.shape[1])
    )
    columns = columns[:: 1 + len(columns) // MAX_COLUMNS]
    rows = min(MAX_ROWS, part_size(max(1, x.shape[1])))
    if len(columns) > 0 and _neighbours_are_alike(as_numpy(x[:rows, columns]), labels):
        return "Neighbouring rows are far more alike than chance"
    return "The rows are in the order of their dates" if in_date_order else None


def cut_into_blocks(labels: np.ndarray, duplicates: np.ndarray) -> np.ndarray:
    """Number each row's block of neighbours from 0 up. A copy goes with the first of its kind.

    A class that lies mostly in one block gets blocks of its own, or it could not be held out.
    """
    blocks = np.arange(len(labels)) * BLOCKS // len(labels)
    rows = pd.Series(blocks)
    sizes = np.bincount(labels)[labels]
    in_fullest = rows.groupby([labels, blocks]).transform("size").groupby(labels).transform("max")
    places = rows.groupby(labels).cumcount() * BLOCKS_OF_A_BURST // sizes
    own = BLOCKS + BLOCKS_OF_A_BURST * labels + places
    blocks = np.where(2 * in_fullest > sizes, own, blocks)
    _, firsts, kinds = np.unique(duplicates, return_index=True, return_inverse=True)
    return pd.factorize(blocks[firsts][kinds])[0]


def design_effect(values: np.ndarray) -> int:
    """How many consecutive rows of `[rows, columns]` are worth one independent row, in the median
    column.

    This is the method of batch means: it compares the variance of the batches' means with the
    rows'.
    """
    length = len(values) // BATCHES
    varied = values[: length * BATCHES, (values != values[:1]).any(0)]
    if length < 2 or not varied.size:
        return 1
    means = varied.reshape(BATCHES, length, -1).mean(1)
    ratios = length * means.var(0) / varied.var(0).clip(1e-300)
    return max(1, int(np.median(ratios)))


def _neighbours_are_alike(x: np.ndarray, labels: np.ndarray) -> bool:
    """Compare each row with the next ones of its class, and with as many distant ones, in all but
    the sort keys."""
    rows = np.flatnonzero(~pd.DataFrame(x).duplicated())
    if len(rows) < MIN_ROWS:
        return False
    rows = rows[np.argsort(labels[rows], kind="stable")]
    labels = labels[rows]
    ranks = rankdata(np.nan_to_num(x[rows], nan=np.inf), axis=0)
    is_measure = np.count_nonzero(np.diff(np.sort(ranks, axis=0), axis=0), axis=0) >= MAX_CODES
    is_key = _sort_keys(ranks, labels)

    is_sorted = (is_key & is_measure).any()
    lags = (DISTANT_SHARE * np.bincount(labels)[labels]).astype(int).clip(min=SORTED_LAG)
    if is_sorted:
        lags = np.full_like(lags, SORTED_LAG)
    following = np.searchsorted(labels, labels, side="right") - np.arange(len(rows)) - 1

    def are_alike(columns: np.ndarray, window: int, fewest: int) -> bool:
        distant = lags.clip(min=window + 1)
        firsts = np.flatnonzero(distant + window - 1 <= following)
        if len(firsts) < fewest:
            return False
        firsts = firsts[:: 1 + len(firsts) * window // MAX_ROWS]
        near = _to_nearest(ranks[:, columns], firsts, firsts + 1, window)
        far = _to_nearest(ranks[:, columns], firsts, firsts + distant[firsts], window)
        very_alike = np.count_nonzero((near < VERY_ALIKE * far) & is_measure[columns])
        return bool(near.sum() < ALIKE * far.sum() or very_alike >= 2)

    if are_alike(~is_key, 1, MIN_ROWS // 2):
        return True
    # Several sources may take turns. But so wide a window spans the trends of a sorted file.
    has_trend = is_sorted & _have_trends(ranks, labels)
    return are_alike(~is_key & ~has_trend, SOURCES, MIN_ROWS_OF_SOURCES)


def _have_trends(x: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Which columns have most of their variance within classes between stretches of the rows."""
    table = pd.DataFrame(x)
    stretches = np.arange(len(x)) // SOURCES
    of_classes = table - table.groupby(labels).transform("mean")
    of_stretches = table - table.groupby([labels, stretches]).transform("mean")
    return (of_stretches.var() < ALIKE * of_classes.var()).to_numpy()


def _to_nearest(x: np.ndarray, rows: np.ndarray, starts: np.ndarray, window: int) -> np.ndarray:
    """`[columns]`: the summed squared differences between each of `rows` and the nearest of the
    `window` rows from its own of `starts` on."""
    squares = np.square(x[starts[:, None] + np.arange(window)] - x[rows, None])
    nearest = squares.sum(2).argmin(1)
    return squares[np.arange(len(rows)), nearest].sum(0)


def _sort_keys(x: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Which columns the rows of each class are sorted by: the first key, and those that break its
    ties.

    Among rows that tie, a key turns at most once: it rises or falls, or is the 0, 1, 0 of a
    category.
    """
    steps = np.sign(np.diff(x, axis=0))
    tied = np.diff(labels) == 0
    is_key = np.zeros(x.shape[1], dtype=bool)
    while np.bincount(stretches := np.cumsum(~tied)).max() >= MIN_TIES:
        found = [
            c for c in np.flatnonzero(~is_key) if _turns_at_most_once(steps[:, c] * tied, stretches)
        ]
        if not found:
            break
        is_key[found] = True
        tied &= (steps[:, found] == 0).all(1)
    return is_key


def _turns_at_most_once(steps: np.ndarray, stretches: np.ndarray) -> bool:
    moves = np.flatnonzero(steps)
    turns = (np.diff(steps[moves]) != 0) & (np.diff(stretches[moves]) == 0)
    return bool(np.diff(stretches[moves[1:][turns]]).all())
