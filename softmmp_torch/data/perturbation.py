"""Noise addition for the classes that have too few rows to hide each other, and the secret that seeds it.

Every statistic of a class of one row is that row, and the other classes' statistics give it away too, since
they are centred. So no link of the model sees such a row as it is.
"""

import hashlib
import logging
from dataclasses import replace

import pandas as pd
import torch
from torch import Tensor

from softmmp_torch.checks import listed
from softmmp_torch.data.folds import first_part, stratified_order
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
from softmmp_torch.features.sparse import with_rows
from softmmp_torch.features.tables.number import MAX_CODES
from softmmp_torch.nn.tiling import part_size

ROWS_PER_PATTERN = 4
PRIOR_WITHIN_SHARE = 0.1
"""Where no class has two rows, this share of a column's variance is taken to lie within classes."""

log = logging.getLogger(__name__)


def secret_seed(examples: TrainingData) -> int:
    """A seed that the data decides, and that no model file holds.

    A file has its `random_state`, so noise from that could be drawn again and taken off. This seed is a
    digest of which values exceed those of the row before, whatever the columns' units or precision.
    """
    _, samples, columns = examples.features.shape
    step = 1 + samples // part_size(columns)
    x = examples.features[0, ::step]
    rises = (x[1:] > x[:-1]).cpu().numpy()
    return int.from_bytes(hashlib.sha256(rises.tobytes()).digest()[:7])


def perturb_rare_classes(examples: TrainingData, secret: int) -> TrainingData:
    """The samples, with noise on the classes of fewer than `MIN_SUBJECTS` subjects.

    A class of n subjects gets (1 - n / 10) times the variance within classes. Its mean then lies as far from
    each of its rows as a mean of ten would. Validation still gets the rows as they are, through `as_fresh`.
    """
    subjects = examples.subjects
    if int(subjects.max()) + 1 < MIN_SUBJECTS:  # So few groups are sites or sources, and cannot be hidden.
        subjects = examples.duplicates
    sizes = count_subjects(examples.labels, subjects)
    is_rare = sizes < MIN_SUBJECTS
    if not is_rare.any() or _has_few_patterns(examples):
        return examples
    log.info(
        "These classes have fewer than %d distinct rows or groups, so noise is added to hide those: %s.",
        MIN_SUBJECTS,
        listed(examples.classes[is_rare.cpu().numpy()].tolist()),
    )
    rows = is_rare[examples.labels].nonzero()[:, 0]
    labels = examples.labels[rows]
    owners = pair_numbers(labels, subjects[rows])
    x = examples.features[:, rows]
    variances, lows, highs = _describe_columns(examples, subjects)
    variances = variances * (1 - sizes[labels, None] / MIN_SUBJECTS)
    noise = secret_generator(secret, "rare classes")
    draws = normal(noise, variances, int(owners.max()) + 1, x.shape[2])[owners]

    shifted = x + draws * variances.sqrt()
    # A column of two values, such as a category's, keeps to them. It flips as often as gives that variance.
    flips = torch.special.ndtr(draws) < variances / (highs - lows).square()
    flipped = torch.where(flips & ~x.isnan(), torch.where(x == lows, highs, lows), x)
    perturbed = torch.where(lows.isnan(), shifted, flipped).to(x.dtype)
    # A category's number is no quantity, and n-grams must stay sparse.
    stays = (examples.roles == Role.CODE) | ((examples.roles == Role.N_GRAM) & (x == 0))
    features = with_rows(examples.features, rows, x.where(stays, perturbed))
    return replace(examples, features=features, left_out=examples.as_fresh)


def _has_few_patterns(examples: TrainingData) -> bool:
    """Whether the table is like one of counts: a few values in each column, in rows that many share."""
    firsts = is_first(examples.duplicates).nonzero()[:, 0]
    if ROWS_PER_PATTERN * len(firsts) > len(examples.labels):
        return False
    patterns = pd.DataFrame(examples.features[0, firsts].cpu().numpy())
    return bool(patterns.nunique().max() <= MAX_CODES)


def _describe_columns(examples: TrainingData, subjects: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each column's variance among a class's subjects; and its two values, or NaN if it has more."""
    labels = examples.labels
    rows = first_part(stratified_order(labels), examples.features.shape[2], len(examples.classes))
    x = examples.features[0, rows].double()
    table = pd.DataFrame(x.cpu().numpy())
    by_subject = table.groupby([labels[rows].cpu().numpy(), subjects[rows].cpu().numpy()]).mean()
    by_class = by_subject.groupby(level=0)
    residuals = by_subject - by_class.transform("mean")
    scatter = (residuals**2).sum() + PRIOR_WITHIN_SHARE * by_subject.var(ddof=0)
    freedom = (by_class.count() - 1).clip(lower=0).sum() + 1
    variances = x.new_tensor((scatter / freedom).fillna(0).to_numpy())

    lows = x.new_tensor(table.min().to_numpy())
    highs = x.new_tensor(table.max().to_numpy())
    has_two_values = ((x == lows) | (x == highs) | x.isnan()).all(0)
    return variances, lows.where(has_two_values, torch.nan), highs
