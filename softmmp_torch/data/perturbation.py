"""Noise addition for the rows that their class cannot hide, and the secret that seeds it.

Every statistic of a class of one row is that row, and the other classes' statistics give it away
too, since they are centred. So no link of the model sees such a row as it is.
"""

import hashlib
import logging
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from softmmp_torch.checks import listed
from softmmp_torch.data.folds import stratified_order
from softmmp_torch.data.inputs import TrainingData
from softmmp_torch.data.microaggregation import (
    MIN_SUBJECTS,
    count_subjects,
    is_first,
    normal,
    pair_numbers,
)
from softmmp_torch.devices import secret_generator
from softmmp_torch.features.encoder import Role
from softmmp_torch.features.sparse import SparseFeatures, with_rows
from softmmp_torch.features.tables.number import MAX_CODES
from softmmp_torch.nn.tiling import part_size

SHARE_TOLERANCE = 1e-6
"""So that rounding gives a class of exactly ten no noise."""
MIN_TELLING_COLUMNS = 4
"""In fewer columns, one row is often the extreme of most by chance."""
ROWS_PER_PATTERN = 4
OUTLIER_SHARE = 0.01
MAX_DESCRIBED_VALUES = 2**22
USUAL_SHARE = 0.1
"""A column's commonest value is usual, as zero often is, if this share of the rows have it."""
PRIOR_WITHIN_SHARE = 0.1
"""Where no class has two rows, this share of a column's variance is taken to lie within classes."""

log = logging.getLogger(__name__)


def secret_seed(examples: TrainingData) -> int:
    """A seed that the data decides, and that no model file holds.

    A file has its `random_state`, so noise from that could be drawn again and taken off. This seed
    is a digest of which values exceed those of the row before, whatever the columns' units or
    precision.
    """
    _, samples, columns = examples.features.shape
    step = 1 + samples // part_size(columns)
    x = examples.features[0, ::step]
    rises = (x[1:] > x[:-1]).cpu().numpy()
    return int.from_bytes(hashlib.sha256(rises.tobytes()).digest()[:7])


def perturb_dominant_subjects(examples: TrainingData, secret: int) -> TrainingData:
    """The samples, with noise on each subject that is more than a tenth of its class.

    That is every subject of a class of fewer than ten, and any that is as large a part by its
    weight or by its count of rows. A subject with the share s gets (s - 1/10) times the variance
    within classes. So a lone row moves as far as a mean of ten lies from its rows, and more rows
    hide each other. A subject that is most columns' extreme counts as a lone one, since their
    ranges would spell it out. Validation still gets the rows as they are.
    """
    subjects = examples.subjects
    # So few groups are sites or sources, and cannot be hidden.
    if int(subjects.max()) + 1 < MIN_SUBJECTS:
        subjects = examples.duplicates
    shares = _shares_of_class(examples, subjects)
    shares = shares.masked_fill(_holds_most_extremes(examples, subjects), 1)
    excess = shares - 1 / MIN_SUBJECTS
    rows = (excess > SHARE_TOLERANCE).nonzero()[:, 0]
    if not len(rows) or _has_few_patterns(examples):
        return examples
    labels = examples.labels[rows]
    log.info(
        "In these classes a row or a group is over a tenth of all, or beyond all others, "
        "so noise is added to hide those: %s.",
        listed(examples.classes[labels.unique().cpu().numpy()].tolist()),
    )
    owners = pair_numbers(labels, subjects[rows])
    count = max(
        part_size(examples.features.shape[2], MAX_DESCRIBED_VALUES), 2 * len(examples.classes)
    )
    some = stratified_order(examples.labels)[:count]
    others = examples.features[0, some].double()
    deviations = _deviations_within_classes(others, examples.labels[some], subjects[some])
    deviations = deviations * excess[rows, None].sqrt()
    x = examples.features[:, rows]
    perturbed = _add_noise(x, owners, deviations, others, secret_generator(secret, "rare classes"))
    # A category's number is no quantity, and n-grams must stay sparse.
    stays = (examples.roles == Role.CODE) | ((examples.roles == Role.N_GRAM) & (x == 0))
    features = with_rows(examples.features, rows, x.where(stays, perturbed))
    return replace(examples, features=features, fresh_features=examples.as_fresh)


def _shares_of_class(examples: TrainingData, subjects: Tensor) -> Tensor:
    """`[samples]`: the share that each one's subject has of its class, in a weighted mean or in a
    plain one, whichever is more. A row's duplicates add nothing to its weight."""
    labels = examples.labels
    twins = pair_numbers(labels, examples.duplicates)
    weights = examples.weights.double() / twins.bincount()[twins]
    by_weight = _totals(weights, pair_numbers(labels, subjects)) / _totals(weights, labels)
    return by_weight.maximum(1 / count_subjects(labels, subjects)[labels])


def _holds_most_extremes(examples: TrainingData, subjects: Tensor) -> Tensor:
    """`[samples]`: whether a sample's subject alone has the greatest or the least value of most of
    the columns that have such a lone extreme."""
    x = examples.features[0]
    x = x.others() if isinstance(x, SparseFeatures) else x
    blocks = x.split(part_size(len(x)), dim=1)
    greatest = torch.cat([_holders_of_greatest(block, subjects) for block in blocks])
    least = torch.cat([_holders_of_greatest(-block, subjects) for block in blocks])
    by_column = torch.stack([greatest, least])
    columns = (by_column >= 0).any(0).sum()
    held = by_column[by_column >= 0].bincount(minlength=len(subjects))[subjects]
    return (2 * held > columns) & (held >= MIN_TELLING_COLUMNS)


def _holders_of_greatest(x: Tensor, subjects: Tensor) -> Tensor:
    """`[columns]`: the subject that has each one's greatest value, or -1 if several have it."""
    greatest, rows = x.nan_to_num(-torch.inf).max(0)
    is_shared = ((x == greatest) & (subjects[:, None] != subjects[rows])).any(0)
    return subjects[rows].masked_fill(is_shared | greatest.isinf(), -1)


def _totals(values: Tensor, numbers: Tensor) -> Tensor:
    """For each sample, the sum of the values of all that have its number."""
    return values.new_zeros(len(values)).index_add_(0, numbers, values)[numbers]


def _add_noise(
    x: Tensor, owners: Tensor, deviations: Tensor, others: Tensor, noise: np.random.Generator
) -> Tensor:
    """`x` with noise of these deviations, which is the same for all the rows of one owner.

    Gaussian noise would ruin a category's 0 and 1, and a column's usual value. Such a cell is
    swapped for that of one of the `others` instead, as often as gives the same variance.
    """
    shape = int(owners.max()) + 1, x.shape[2]
    draws = normal(noise, others, *shape)[owners]
    donors = torch.from_numpy(noise.integers(len(others), size=shape)).to(x.device)
    swapped_in = others.gather(0, donors)[owners]
    means = others.nanmean(0)
    # In their own units, squares could overflow.
    spreads = (others - means).abs().nan_to_num().amax(0)
    squared_jumps = ((x - means) / spreads).square() + (
        (others - means) / spreads
    ).square().nanmean(0)
    chances = (deviations / spreads).square() / squared_jumps
    swaps = (torch.special.ndtr(draws) < chances) & ~swapped_in.isnan()

    commonest = others.cpu().mode(0).values.to(x.device)
    is_common = (others == commonest).sum(0) >= max(MIN_SUBJECTS, USUAL_SHARE * len(others))
    is_usual = (x == commonest) & is_common
    has_two_values = (others.sort(0).values.diff(dim=0) > 0).sum(0) == 1
    is_discrete = is_usual | (has_two_values & ~x.isnan())
    return torch.where(is_discrete, swapped_in.where(swaps, x), x + draws * deviations).to(x.dtype)


def _has_few_patterns(examples: TrainingData) -> bool:
    """Whether the table is like one of counts: a few values in each column, in rows that many
    share."""
    firsts = is_first(examples.duplicates).nonzero()[:, 0]
    if ROWS_PER_PATTERN * len(firsts) > len(examples.labels):
        return False
    patterns = pd.DataFrame(examples.features[0, firsts].cpu().numpy())
    return bool(patterns.nunique().max() <= MAX_CODES)


def _deviations_within_classes(x: Tensor, labels: Tensor, subjects: Tensor) -> Tensor:
    """Each column's standard deviation among the subjects of one class, with its outliers drawn
    in."""
    ends = x.nanquantile(
        x.new_tensor([OUTLIER_SHARE, 1 - OUTLIER_SHARE]), dim=0, interpolation="nearest"
    )
    sizes = ends.abs().amax(0)
    table = pd.DataFrame((x.clamp(*ends) / sizes).cpu().numpy())
    by_subject = table.groupby([labels.cpu().numpy(), subjects.cpu().numpy()]).mean()
    by_class = by_subject.groupby(level=0)
    residuals = by_subject - by_class.transform("mean")
    scatter = (residuals**2).sum() + PRIOR_WITHIN_SHARE * by_subject.var(ddof=0)
    freedom = (by_class.count() - 1).clip(lower=0).sum() + 1
    return (x.new_tensor((scatter / freedom).to_numpy()).sqrt() * sizes).nan_to_num()
