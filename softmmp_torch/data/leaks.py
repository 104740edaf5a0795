"""Data leakage: duplicates, near-duplicates, and columns that give the label away."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.sparse import coo_array, csgraph
from torch import Tensor

from softmmp_torch.data.folds import Folds
from softmmp_torch.features.tables.frames import number_groups
from softmmp_torch.nn.tiling import part_size

N_NEIGHBOURS = 10
MAX_NEAR_DUPLICATES = 0.3
"""A larger share of near-duplicates is warned of."""


def find_duplicates(rows: np.ndarray) -> np.ndarray:
    """A number for each of `[samples, columns]`, from 0 up, that equal rows share.

    A few columns of few values repeat by chance, and will in fresh data too. Holding such rows out
    together would hide whole patterns from a fold, so they do not count.
    """
    if rows.dtype.kind == "f":
        rows = np.where(np.isnan(rows), np.inf, rows + 0.0)  # One spelling for NaN, and one for zero.
    numbers = pd.factorize(np.array([row.tobytes() for row in rows], dtype=object))[0]
    if 4 * numbers.max() < len(rows):
        by_chance = np.prod([_collisions(pd.factorize(column)[0]) for column in rows.T])
        if 10 * by_chance > _collisions(numbers):
            return np.arange(len(rows))
    return numbers


def _collisions(numbers: np.ndarray) -> float:
    return float(np.square(np.bincount(numbers) / len(numbers)).sum())


def join_units(duplicates: np.ndarray, groups: Any) -> np.ndarray:
    """A number for each sample, shared by those that must stay on one side of every split."""
    if (numbers := number_groups(groups, len(duplicates))) is None:
        return duplicates
    size = 2 * len(numbers)
    ends = np.stack([numbers, duplicates + len(numbers)]).astype(np.int32)  # As scipy 1.11 needs them.
    links = coo_array((np.ones(len(numbers)), ends), shape=(size, size))
    units = pd.factorize(csgraph.connected_components(links, directed=False)[1][numbers])[0]
    if not units.any():
        raise ValueError(
            "All the samples are in one group, or tied together by duplicates: none can be held out."
        )
    return units


def share_of_near_duplicates(folds: Folds) -> float:
    """Of the first fold's held-out samples: those with a training sample far nearer than chance allows."""
    if folds.n_folds == 1:
        return 0.0
    x, trained = folds.x[1, 0].double(), folds.held_out_by != 1
    asked = (~trained).nonzero()[:, 0]
    firsts = np.unique(x[asked].cpu().numpy(), axis=0, return_index=True)[1]  # A common row counts once.
    asked = asked[torch.from_numpy(np.sort(firsts)[:200]).to(asked.device)]
    if trained.sum() < 4 * N_NEIGHBOURS or len(asked) < N_NEIGHBOURS:
        return 0.0
    distances, places = torch.cdist(x[asked], x[trained]).topk(2 * N_NEIGHBOURS, largest=False)
    nearest, near, far = distances[:, [0, N_NEIGHBOURS - 1, -1]].clamp(min=1e-9).T
    # In d dimensions, the count of samples within a distance grows with its d-th power.
    dimensions = np.log(2) / (far / near).log().mean().clamp(min=1e-3)
    by_chance = N_NEIGHBOURS * (nearest / near) ** dimensions
    same_class = folds.labels[trained][places[:, 0]] == folds.labels[asked]
    return float(((by_chance < 0.01) & (nearest < near / 4) & same_class).float().mean())


def leaking_columns(features: Any, labels: Tensor, sources: list[str]) -> list[str]:
    """The columns that alone predict 99.5% of the labels, and 95% of those outside the largest class."""
    step = 1 + len(labels) // min(20_000, part_size(len(sources)))
    x, y = features[::step].cpu().numpy(), labels[::step].cpu().numpy()
    allowed, found = min(len(y) // 200, (len(y) - np.bincount(y).max()) // 20), []
    shuffled = np.random.default_rng(0).permutation(len(y))  # Ties must not keep a sorted file's order.
    if len(y) < 20 or len(set(sources)) == 1:
        return []
    for name, places in pd.Series(sources).groupby(sources, sort=False).indices.items():
        values = x[:, places].argmax(1) if len(places) > 2 else np.nan_to_num(x[:, places[0]])
        cells = np.unique(values, return_inverse=True)[1]
        if cells.max() < len(y) / 5:  # Few values: each stands for its commonest label.
            counts = coo_array((np.ones(len(y)), (cells, y))).tocsr()
            mistakes = len(y) - counts.max(axis=1).sum()
        else:  # Many: in their order, the labels come in one run each.
            mistakes = (np.count_nonzero(np.diff(y[np.lexsort((shuffled, cells))])) - y.max()) / 2
        if mistakes <= allowed:
            found.append(name)
    return found
