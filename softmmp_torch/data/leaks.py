"""Data leakage: groups, near-duplicates, and columns that give the label away."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.sparse import coo_array, csgraph
from torch import Tensor

from softmmp_torch.data.duplicates import number_rows
from softmmp_torch.features.tables.frames import number_groups

MIN_ROWS, MIN_OTHERS = 20, 5
"""A column cannot be seen to give the label away in fewer rows, or fewer outside the largest
class."""
MIN_TIED_SHARE = 0.5
N_NEIGHBOURS, MAX_ASKED = 10, 200
MAX_NEAR_DUPLICATES = 0.3
"""A larger share of near-duplicates is warned of."""


def join_units(duplicates: np.ndarray, groups: Any) -> np.ndarray:
    """A number for each sample, shared by those that must stay on one side of every split."""
    if (numbers := number_groups(groups, len(duplicates))) is None:
        return duplicates
    size = 2 * len(numbers)
    # As scipy 1.11 needs them.
    ends = np.stack([numbers, duplicates + len(numbers)]).astype(np.int32)
    links = coo_array((np.ones(len(numbers)), ends), shape=(size, size))
    units = pd.factorize(csgraph.connected_components(links, directed=False)[1][numbers])[0]
    if not units.any():
        raise ValueError(
            "All the samples are in one group, or tied together by duplicates: "
            "none can be held out."
        )
    return units


def share_of_near_duplicates(
    asked: Tensor, asked_labels: Tensor, trained: Tensor, trained_labels: Tensor
) -> float:
    """Return the share of held-out rows with a training row far nearer than chance allows."""
    # A common row counts once.
    firsts = asked_labels.new_tensor(
        np.unique(number_rows(asked.cpu().numpy()), return_index=True)[1]
    )
    if len(trained) < 4 * N_NEIGHBOURS or len(firsts) < N_NEIGHBOURS:
        return 0.0
    between = torch.cdist(asked[firsts], trained)
    distances, places = between.topk(2 * N_NEIGHBOURS, largest=False)
    nearest, near, far = distances[:, [0, N_NEIGHBOURS - 1, -1]].clamp(min=1e-9).T
    # In d dimensions, the count of samples within a distance grows with its d-th power.
    dimensions = np.log(2) / (far / near).log().mean().clamp(min=1e-3)
    by_chance = N_NEIGHBOURS * (nearest / near) ** dimensions
    same_class = trained_labels[places[:, 0]] == asked_labels[firsts]
    return float(((by_chance < 0.01) & (nearest < near / 4) & same_class).float().mean())


def leaking_columns(values: pd.DataFrame, labels: np.ndarray) -> list[str]:
    """The columns that alone give the label away, from one number for each cell, with NaN for a
    missing value."""
    if len(labels) < MIN_ROWS or values.shape[1] < 2:
        return []
    # Ties must not keep a sorted file's order.
    shuffled = np.random.default_rng(0).permutation(len(labels))
    x = values.to_numpy()[shuffled]
    y = labels[shuffled]
    return values.columns[_predict_the_labels(x, y) | _are_filled_for_one_class(x, y)].tolist()


def _predict_the_labels(x: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Which columns predict 99.5% of the labels, and 95% of those outside the largest class.

    In a measure's order the labels then come in one run each. Among codes, equal ones have one
    label.
    """
    others = len(labels) - np.bincount(labels).max()
    allowed = min(len(labels) // 200, others // 20)
    order = np.argsort(x, axis=0, kind="stable")
    ordered = np.nan_to_num(np.take_along_axis(x, order, axis=0), nan=np.inf)
    ties = ordered[1:] == ordered[:-1]
    changes = np.diff(labels[order], axis=0) != 0
    in_runs = (changes.sum(0) - len(np.unique(labels)) + 1) / 2 <= allowed
    # The smaller classes need ties too, or a measure of whole numbers would pass for codes.
    is_other = labels[order][1:] != np.bincount(labels).argmax()
    are_codes = (ties.mean(0) >= MIN_TIED_SHARE) & (
        (ties & is_other).sum(0) >= MIN_TIED_SHARE * others
    )
    by_codes = are_codes & ((changes & ties).sum(0) / 2 <= allowed)
    return (in_runs | by_codes) & (ordered[0] != ordered[-1]) & (others >= MIN_OTHERS)


def _are_filled_for_one_class(x: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Which columns have a value in most rows of one class, and in hardly any other, beyond all
    chance."""
    filled = pd.DataFrame(~np.isnan(x)).groupby(labels).sum().to_numpy()
    sizes = np.unique(labels, return_counts=True)[1][filled.argmax(0)]
    own = filled.max(0)
    is_alone = filled.sum(0) - own <= own // 100
    return is_alone & (2 * own >= sizes) & ((sizes / len(labels)) ** own < 1e-6)
