"""The training data, seen through validation folds.

Fold 0 holds nothing out, and becomes the model. Each further fold trains beside it, as more
problems in the same batch, without the samples that it holds out. What those folds measure (the
settings, the stopping point, the calibration) is carried over to fold 0.
"""

import copy
import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from softmmp_torch.checks import MIN_SUBJECTS
from softmmp_torch.data.microaggregation import ranks_in_class
from softmmp_torch.linalg import sum_by
from softmmp_torch.nn.tiling import part_size

ENOUGH_HELD_OUT = 2000
"""Folds are added until this many samples, or all of them, are held out once."""
ENOUGH_INDEPENDENT = 200
"""And until those are worth so many independent ones, and have so many of each rare class."""
RARE_SHARE, MIN_RARE_SAMPLES = 0.5, 10
"""A class is rare with less than this share of the average class's samples. With fewer than ten, no
guarantee could be made for it anyway."""
MAX_FOLDS = 10
"""Each fold is a whole model to train, however little it holds out."""
MAX_BALANCED_UNITS = 500
"""Only so many of the largest groups are placed in folds one by one."""
BRIER_TOP_K = 12
"""The Brier score looks at this many of a sample's best classes. The rest add next to nothing."""


@dataclass(frozen=True)
class Folds:
    labels: Tensor
    """`[samples]`, from 0 to `n_classes` - 1."""
    sample_weights: Tensor
    held_out_by: Tensor
    """`[samples]`: the fold that holds a sample out, or -1."""
    x: Tensor = field(default_factory=Tensor)
    """`[folds, augmentations, samples, features]`: the samples and their copies, through each
    map."""

    @cached_property
    def n_classes(self) -> int:
        return int(self.labels.max()) + 1

    @cached_property
    def n_folds(self) -> int:
        return len(self.rows_of)

    @cached_property
    def weights(self) -> Tensor:
        """`[folds, samples]`: the sample weights, with 0 where a fold does not train on a
        sample."""
        folds = torch.arange(self.n_folds, device=self.labels.device)
        trains = self.held_out_by != folds[:, None]
        return self.sample_weights * trains

    @cached_property
    def steady_weights(self) -> Tensor:
        """`[samples]`: the weights for choosing among models, and for the mixtures' start."""
        return flattened(self.sample_weights, self.labels, self.n_classes)

    @cached_property
    def class_weights(self) -> Tensor:
        """`[folds, classes]`: the sums of `weights`, in float64."""
        return sum_by(self.weights.double().T, self.labels, self.n_classes).T

    @cached_property
    def held_out(self) -> Tensor:
        """The indices of the samples that some fold holds out, fold after fold."""
        return torch.cat([self.labels[:0], *self.rows_of[1:]])

    @cached_property
    def rows_of(self) -> tuple[Tensor, ...]:
        """The samples that each fold holds out. For fold 0, those that no fold holds out."""
        folds = self.held_out_by.relu()
        return folds.argsort(stable=True).split(folds.bincount().tolist())

    def with_features(self, x: Tensor) -> "Folds":
        """Return these folds with `x`, and with all that is already worked out about them."""
        folds = copy.copy(self)
        object.__setattr__(folds, "x", x)
        return folds

    def out_of_fold(self, values: Tensor) -> Tensor:
        """From `[folds, samples, ...]`, each held-out sample's value in the fold that never saw
        it."""
        return values[self.held_out_by[self.held_out], self.held_out]

    def validate(self, scores: Tensor) -> dict[str, float]:
        """The error and the Brier score of the held-out samples' scores, named as in
        TensorBoard."""
        labels = self.labels[self.held_out]
        weights = self.sample_weights[self.held_out]
        brier = brier_score(scores, labels, self.steady_weights[self.held_out])
        both = torch.stack([error_rate(scores, labels, weights), brier])
        return dict(zip(("error/val", "brier/val"), both.tolist(), strict=True))


def assign_folds(
    labels: Tensor,
    fraction: float,
    generator: torch.Generator,
    units: Tensor,
    blocks: Tensor | None = None,
) -> Tensor:
    """Return `held_out_by` on the CPU, with as many disjoint folds as scarce data calls for.

    Samples with the same number in `units` stay together, or in a series those of one of `blocks`.
    """
    labels = labels.cpu()
    units = units.cpu()
    most = min(MAX_FOLDS, int(1 / fraction)) if fraction else 0
    together = units if blocks is None else blocks
    parts = hold_out(labels, fraction, most, generator, together, MAX_BALANCED_UNITS)
    n_classes_held = len(labels[parts > 0].unique())
    sizes = labels.bincount()
    rare = (sizes >= MIN_RARE_SAMPLES) & (sizes < RARE_SHARE * len(labels) / len(sizes))
    for count in range(1, int(parts.max())):
        held = (parts > 0) & (parts <= count)
        samples = int(held.sum())
        of_rare = labels[held].bincount(minlength=len(sizes))[rare]
        independent = samples**2 / int(units[held].bincount().square().sum())
        is_enough = min([independent, *of_rare.tolist()]) >= ENOUGH_INDEPENDENT
        has_every_class = len(labels[held].unique()) == n_classes_held
        if samples >= ENOUGH_HELD_OUT and is_enough and has_every_class:
            return parts.where(held, -1)
    return parts


def hold_out(
    labels: Tensor,
    fraction: float,
    parts: int,
    generator: torch.Generator,
    units: Tensor | None = None,
    balanced: int | None = None,
) -> Tensor:
    """Each sample's part, from 1 to `parts`, or -1. A part has `fraction` of each class, at most ½.

    Samples with the same number in `units` stay together. The largest `balanced` of those, or else
    all, are placed one by one, which is slow.
    """
    if not parts:
        return torch.full_like(labels, -1)
    classes = labels.cpu().numpy()
    if units is not None and int(units.max()) + 1 < len(units):
        numbers = units.cpu().numpy()
        places = _place_units(classes, numbers, fraction, generator, balanced)[numbers]
        part = keep_every_class(np.where(places < parts, places + 1, -1), classes, numbers)
    else:
        places = _deal(classes, torch.randperm(len(labels), generator=generator).numpy(), fraction)
        can_spare = np.bincount(classes)[classes] > 1
        part = np.where(can_spare & (places < parts), places + 1, -1)
    return torch.from_numpy(part).to(labels.device)


def _deal(labels: np.ndarray, order: np.ndarray, fraction: float) -> np.ndarray:
    """Deal the items of `order` round robin over 1 / `fraction` places, class after class.

    A class of one is passed over. Returns each item's place.
    """
    order = order[labels[order].argsort(kind="stable")]
    order = order[np.bincount(labels)[labels[order]] > 1]
    places = np.zeros_like(labels)
    places[order] = np.arange(len(order)) % (1 / fraction)
    return places


def _place_units(
    labels: np.ndarray,
    units: np.ndarray,
    fraction: float,
    generator: torch.Generator,
    balanced: int | None,
) -> np.ndarray:
    """Each unit's place. The largest go first, each to the place that most lacks its classes. Those
    after the first `balanced` are many and small, and are dealt by their rarest class.

    `StratifiedGroupKFold` does the like, but only for equal parts, and it may put a whole class in
    one.
    """
    shares = np.full(math.ceil(1 / fraction - 1e-9), fraction)
    shares[-1] = 1 - fraction * (len(shares) - 1)
    sizes = np.bincount(units)
    totals = np.bincount(labels)
    ends = sizes.cumsum()
    starts = ends - sizes
    order = torch.randperm(len(sizes), generator=generator).numpy()
    order = order[np.argsort(-sizes[order], kind="stable")]
    largest, rest = np.split(order, [balanced or len(order)])
    rarest = labels[np.lexsort((totals[labels], units))][starts]
    places = _deal(rarest, rest, fraction)

    is_dealt = np.isin(units, rest)
    dealt = np.zeros((len(shares), len(totals)))
    np.add.at(dealt, (places[units][is_dealt], labels[is_dealt]), 1)
    filled = dealt.sum(1)
    by_unit = labels[units.argsort(kind="stable")]
    for unit in largest.tolist():
        classes = by_unit[starts[unit] : ends[unit]]
        load = (dealt[:, classes] / totals[classes]).mean(1) + filled / len(labels) + 1e-12
        places[unit] = place = (load / shares).argmin()
        np.add.at(dealt[place], classes, 1)
        filled[place] += len(classes)
    return places


def keep_every_class(parts: np.ndarray, labels: np.ndarray, units: np.ndarray) -> np.ndarray:
    """The parts, numbered from 1 again, without any class that one of them would hold out whole."""
    parts = parts.copy()
    by_class = pd.Series(parts).groupby(labels)
    for label in by_class.min().index[by_class.min() == by_class.max()]:
        parts[np.isin(units, units[labels == label])] = -1
    return np.where(parts > 0, np.searchsorted(np.unique(parts[parts > 0]), parts) + 1, -1)


def flattened(weights: Tensor, labels: Tensor, n_classes: int) -> Tensor:
    """Take the weights' square roots within each class, and keep each class's total.

    Uneven weights leave few effective samples, and flattening them trades a little bias for much
    variance (Shimodaira, 2000).
    """
    roots = weights.double().sqrt()
    factors = sum_by(weights.double(), labels, n_classes) / sum_by(roots, labels, n_classes)
    return (roots * factors[labels]).to(weights)


def resample(weights: Tensor, count: int | None = None) -> Tensor:
    """Indices in which each sample occurs in proportion to its weight. Equal weights give each
    once."""
    count = count or len(weights)
    ends = weights.cpu().double().cumsum(0)
    marks = (torch.arange(count).double() + 0.5) * (ends[-1] / count)
    return torch.searchsorted(ends, marks).to(weights.device)


def effective_size(weights: Tensor) -> int:
    """How many samples of equal weight these are worth (Kish, 1965)."""
    return round(float(weights.double().sum() ** 2 / weights.double().square().sum()))


def stratified_order(labels: Tensor) -> Tensor:
    """An order in which any first part has the classes in proportion, and ten of even the
    rarest."""
    by_class = labels.argsort(stable=True)
    turn = ranks_in_class(labels)[by_class]
    later = (turn - MIN_SUBJECTS + 1).relu() / labels.bincount()[labels[by_class]]
    progress = later + 1e-8 * turn.clamp(max=MIN_SUBJECTS)
    return by_class[progress.argsort(stable=True)]


def error_rate(scores: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    return (weights * (scores.argmax(1) != labels)).sum() / weights.sum()


def first_part(rows: Tensor, columns: int, classes: int) -> Tensor:
    """Of rows in a `stratified_order`: a part of bounded size, with some of every class."""
    return rows[: max(part_size(columns), MIN_SUBJECTS * classes)]


def brier_score(scores: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """The Brier score of `[samples, classes]` at their best temperature.

    Models are chosen by this. It follows the error rate closely, but is far less noisy, and unlike
    the log-loss it is not ruled by a few outliers.
    """
    best, classes = scores.topk(min(BRIER_TOP_K, scores.shape[1]))
    deficits = (best[:, :1] - best).T.contiguous()
    deficits = deficits / deficits[1].median().clamp(min=1e-12)
    truth = (classes == labels[:, None]).T
    sharpness = 2 ** torch.arange(-2, 7, 0.25, device=scores.device)[:, None, None]
    p = (-sharpness * deficits).clamp_(min=-30).softmax(1)
    losses = 1 + (p * (p - 2 * truth)).sum(1)
    return (losses @ weights).min() / weights.sum()
