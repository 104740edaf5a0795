"""Noise addition for a subject that is all of its class, and the secret that seeds the noise.

Every statistic of a class of one row is that row, and the other classes' statistics give it away
too, since they are centred. So no link of the model sees such a row as it is.
"""

import hashlib
import logging
import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from softmmp_torch.checks import listed
from softmmp_torch.data.folds import first_part, flattened, stratified_order
from softmmp_torch.data.inputs import TrainingData
from softmmp_torch.data.microaggregation import is_first, normal, pair_numbers
from softmmp_torch.devices import secret_generator
from softmmp_torch.features.encoder import Role
from softmmp_torch.features.sparse import with_rows
from softmmp_torch.linalg import class_means, sum_by, within_class
from softmmp_torch.nn.tiling import part_size

SHARE_TOLERANCE = 1e-6
"""So that rounding gives a class of two no noise."""
MIN_VARIETY = 0.5
"""A group's mean is no row if its rows lie this share of the usual distance from it."""

log = logging.getLogger(__name__)


def secret_seed(examples: TrainingData) -> int:
    """Derive a seed from the data that no model file holds.

    A file has its `random_state`, so noise from that could be drawn again and taken off. This seed
    is a digest of which values exceed those of the row before, whatever the columns' units or
    precision. Running totals always do, so it also has which of those steps grow by much.
    """
    _, samples, columns = examples.features.shape
    step = 1 + samples // part_size(columns)
    x = examples.features[0, ::step]
    steps = x.diff(dim=0)
    # No two steps between round numbers tie at an irrational ratio.
    signs = torch.cat([steps > 0, steps[1:] > math.e * steps[:-1]]).cpu().numpy()
    return int.from_bytes(hashlib.sha256(signs.tobytes()).digest()[:7])


def hide_lone_subjects(examples: TrainingData, secret: int) -> TrainingData:
    """Add noise to the rows of each subject whose class's mean would be its own.

    That is a subject with more than half of its class's weight. The noise grows with its share,
    from none in a class of two. A group whose rows vary as a class's do needs none, as their mean
    is no row. Validation still gets the rows as they are.
    """
    excess = 2 * _shares_of_class(examples) - 1
    rows = (excess > SHARE_TOLERANCE).nonzero()[:, 0]
    if not len(rows):
        return examples
    labels = examples.labels
    some = first_part(stratified_order(labels), examples.features.shape[2], len(examples.classes))
    others = examples.features[0, some].double()
    variety = _variety(examples.features[0, rows].double(), labels[rows], others, labels[some])
    rows = rows[variety < MIN_VARIETY]
    if not len(rows):
        return examples
    classes, owners = examples.labels[rows].unique(return_inverse=True)
    log.info(
        "One row or group is most of each of these classes, so noise is added to hide it: %s.",
        listed(examples.classes[classes.cpu().numpy()].tolist()),
    )
    x = examples.features[:, rows]
    # A category's number is no quantity, and n-grams must stay sparse.
    moves = (examples.roles != Role.CODE) & ((examples.roles != Role.N_GRAM) | (x != 0))
    firsts = is_first(owners).nonzero()[:, 0]
    firsts = firsts[owners[firsts].argsort()]
    lone = x[0, firsts].double()
    generator = secret_generator(secret, "rare classes")
    noise = _draw_noise(lone, classes, others, examples.labels[some], generator)
    perturbed = _keep_two_values(x + noise[owners] * excess[rows, None].sqrt(), others)
    features = with_rows(examples.features, rows, perturbed.to(x.dtype).where(moves, x))
    return replace(examples, features=features, fresh_features=examples.as_fresh)


def _shares_of_class(examples: TrainingData) -> Tensor:
    """`[samples]`: the share that each one's subject has of its class's mean in the model."""
    weights = flattened(examples.weights.double(), examples.labels, len(examples.classes))
    of_subject = _totals(weights, pair_numbers(examples.labels, examples.subjects))
    return of_subject / _totals(weights, examples.labels)


def _variety(x: Tensor, labels: Tensor, others: Tensor, other_labels: Tensor) -> Tensor:
    """`[rows]`: how much the rows `x` of each one's class vary, as a share of the others' classes.

    It is a mean over the columns.
    """
    centre = others.nanmean(0)
    usual = within_class((others - centre).nan_to_num(), other_labels).abs().mean(0)
    ratios = within_class((x - centre).nan_to_num(), labels).abs() / usual
    of_rows = ratios.where(usual > 0, torch.nan).nanmean(1, keepdim=True).nan_to_num()
    return class_means(of_rows, labels, int(labels.max()) + 1)[labels, 0]


def _totals(values: Tensor, numbers: Tensor) -> Tensor:
    """For each sample, sum the values of all that have its number."""
    return sum_by(values, numbers, len(values))[numbers]


def _draw_noise(
    lone: Tensor, classes: Tensor, others: Tensor, labels: Tensor, generator: np.random.Generator
) -> Tensor:
    """Draw the noise for one row of each of `classes`, given some `others` and their `labels`.

    It has the covariance of the other classes' rows, so no projection can take it off. Its squared
    length is half the row's mean squared distance from the nearest other class. For an ordinary
    row, that is as far as any row lies from its class's mean.
    """
    centre = others.nanmean(0)
    # In their own units, squares could overflow.
    spreads = (others - centre).abs().nanmean(0)
    # By its mean deviation, a column that is seldom inked would take most of the noise.
    spreads = spreads * ((others - centre) / spreads).square().nanmean(0).sqrt()
    z = ((others - centre) / spreads).nan_to_num()
    own = ((lone - centre) / spreads).nan_to_num()

    n_classes = int(labels.max()) + 1
    means = class_means(z, labels, n_classes)
    scatters = class_means((z - means[labels]).square(), labels, n_classes).sum(1)
    distances = torch.cdist(own, means).square() + scatters
    distances[:, classes] /= 2  # Where both classes get noise, each takes half.
    nearest = distances.scatter(1, classes[:, None], torch.inf).amin(1, keepdim=True)

    mixing = normal(generator, z, len(lone), len(z)) * (labels != classes[:, None])
    directions = torch.nn.functional.normalize(mixing @ z, dim=1)
    return (directions * (nearest / 2).sqrt() * spreads).nan_to_num()


def _keep_two_values(perturbed: Tensor, others: Tensor) -> Tensor:
    """Round a column of two values, such as a category's 0 and 1, to the nearer of them."""
    lows = others.nan_to_num(torch.inf).amin(0)
    highs = others.nan_to_num(-torch.inf).amax(0)
    has_two_values = ((others == lows) | (others == highs) | others.isnan()).all(0)
    rounded = torch.where(perturbed - lows > highs - perturbed, highs, lows)
    return rounded.where(has_two_values & ~perturbed.isnan(), perturbed)
