"""Microaggregation: clusters of at least ten subjects, which stand in a model for its training
rows.

A subject is whom the data is about: one of the user's groups, or else a row with its duplicates.
A model may keep a cluster's mean, or points that are drawn around it, as in condensation.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from softmmp_torch.checks import MIN_SUBJECTS
from softmmp_torch.linalg import class_means, matmul, sum_by

K_MEANS_STEPS = 3
TILE_ROWS = 1024
INDEPENDENT_SHARE = 0.1
"""The share of a drawn point's variance that is independent in each column. Without it, the points
would span exactly what their cluster's rows span, and in a wide table that gives the rows away."""


@dataclass(frozen=True)
class Clusters:
    """A partition of some rows."""

    members: Tensor
    """`[rows]`: each row's cluster, from 0 up."""
    shares: Tensor
    """`[rows]`: each row's share of its cluster."""
    is_small: Tensor
    """`[clusters]`: whether it has so few subjects that its spread would give them away."""

    @classmethod
    def of(cls, members: Tensor, subjects: Tensor, noise: np.random.Generator) -> "Clusters":
        """Give each subject about an equal share of its cluster, however many rows it has.

        The shares vary at random. Otherwise two means that differ by one row would give that row.
        A small cluster is a whole class, of which the model should hold no second mean.
        """
        pairs = pair_numbers(members, subjects)
        weights = torch.from_numpy(noise.uniform(0.5, 1.5, len(members))).float().to(members.device)
        is_small = count_subjects(members, subjects) < MIN_SUBJECTS
        weights = weights.masked_fill(is_small[members], 1) / pairs.bincount()[pairs]
        totals = sum_by(weights, members, len(is_small))
        return cls(members, weights / totals[members], is_small)

    def means(self, x: Tensor) -> Tensor:
        """`[clusters, columns]`, from the rows `[rows, columns]`."""
        return class_means(x, self.members, int(self.members.max()) + 1, self.shares)

    def draw(self, x: Tensor, clusters: Tensor, noise: np.random.Generator) -> Tensor:
        """Draw a point from the Gaussian of each of `clusters`. A small one has the pooled spread.

        Whoever knows `noise` can solve for the rows.
        """
        means = self.means(x)
        residuals = x - means[self.members]
        own_shares = (clusters[:, None] == self.members) * self.shares
        shares = own_shares.masked_fill_(self.is_small[clusters, None], 1 / len(x))
        deviations = matmul(shares, residuals.square()).sqrt()
        mixing = normal(noise, x, *shares.shape).mul_(shares.sqrt_())
        correlated = matmul(mixing, residuals)
        independent = normal(noise, x, *correlated.shape) * deviations
        offsets = (1 - INDEPENDENT_SHARE) ** 0.5 * correlated + INDEPENDENT_SHARE**0.5 * independent
        return means[clusters] + offsets


def microaggregate(x: Tensor, labels: Tensor, subjects: Tensor, size: int) -> Tensor:
    """Each row's cluster, by k-means within its class. The rows must come in a random order.

    A class starts with a cluster for every `size` of its subjects. A cluster that ends with fewer
    than `MIN_SUBJECTS` gives its rows to the others, so only a whole class can be that small.
    """
    wanted = (count_subjects(labels, subjects) // size).clamp(min=1)
    seeds = (ranks_in_class(labels) < wanted[labels]).nonzero()[:, 0]
    centres = x[seeds]
    classes = labels[seeds]
    # Rows in the order of their classes need only be compared with the centres of a few classes.
    by_class = labels.argsort(stable=True).split(TILE_ROWS)
    tiles = [
        (rows, torch.isin(classes, labels[rows].unique()).nonzero()[:, 0]) for rows in by_class
    ]

    def nearest(centres: Tensor, usable: Tensor) -> Tensor:
        squares = centres.square().sum(1).masked_fill(~usable, torch.inf)
        found = torch.empty_like(labels)
        for rows, own in tiles:
            nearness = matmul(x[rows], 2 * centres[own].T).sub_(squares[own])
            nearness.masked_fill_(labels[rows, None] != classes[own], -torch.inf)
            found[rows] = own[nearness.max(1).indices]
        return found

    members = nearest(centres, torch.ones_like(seeds, dtype=torch.bool))
    for _ in range(K_MEANS_STEPS):
        centres = class_means(x, members, len(seeds))
        members = nearest(centres, members.bincount(minlength=len(seeds)) > 0)

    sizes = count_subjects(members, subjects, len(seeds))
    by_size = sizes.argsort(descending=True, stable=True)
    kept = sizes >= MIN_SUBJECTS
    kept[by_size[ranks_in_class(classes[by_size]) == 0]] = True
    members = members.where(kept[members], nearest(centres, kept))
    return members.unique(return_inverse=True)[1]


def smoothed_quantiles(ordered: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Return `[columns, shares]` quantiles of sorted `[columns, rows]`, each a mean of ten values.

    Plain quantiles are cells. Where the columns rise together, they would add up to whole rows.
    """
    rows = ordered.shape[1]
    width = min(MIN_SUBJECTS, rows)
    firsts = (shares * rows - width / 2).round().astype(int).clip(0, rows - width)
    windows = ordered[:, firsts[:, None] + np.arange(width)]
    # Clipping keeps a value that the whole window shares from being rounded.
    means = windows.mean(2, dtype=float).astype(ordered.dtype)
    return means.clip(windows[..., 0], windows[..., -1])


def count_subjects(labels: Tensor, subjects: Tensor, n_classes: int = 0) -> Tensor:
    """`[classes]`: how many subjects each class has rows of."""
    return labels[is_first(pair_numbers(labels, subjects))].bincount(minlength=n_classes)


def pair_numbers(first: Tensor, second: Tensor) -> Tensor:
    """A number from 0 up for each row, shared by the rows that are equal in both."""
    return (first * (int(second.max()) + 1) + second).unique(return_inverse=True)[1]


def ranks_in_class(labels: Tensor) -> Tensor:
    """For each row, how many earlier rows have its label."""
    order = labels.argsort(stable=True)
    sizes = labels.bincount()
    starts = sizes.cumsum(0) - sizes
    ranks = torch.arange(len(labels), device=labels.device) - starts[labels[order]]
    return torch.empty_like(ranks).index_copy_(0, order, ranks)


def is_first(numbers: Tensor) -> Tensor:
    """Whether each row is the first that has its number."""
    return ranks_in_class(numbers) == 0


def normal(noise: np.random.Generator, like: Tensor, *shape: int) -> Tensor:
    """Standard normal numbers, with the type and the device of `like`."""
    return torch.from_numpy(noise.standard_normal(shape, dtype=np.float32)).to(like)
