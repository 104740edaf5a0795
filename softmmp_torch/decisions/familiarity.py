"""Familiarity: an out-of-distribution score, from the features before the map has dropped any.

`Geometry` takes several distances from the training data. `Familiarity` standardises them on the
held-out samples, joins them, and turns the result into a standard normal outlier score.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from softmmp_torch.data.microaggregation import Clusters, count_subjects, microaggregate
from softmmp_torch.features.encoder import Role
from softmmp_torch.features.sparse import column_variances, select
from softmmp_torch.linalg import pooled_covariance, principal_axes
from softmmp_torch.maps.scaling import RESOLUTION, Scaling, may_be_missing
from softmmp_torch.maps.target_encoding import TargetEncoding
from softmmp_torch.states import FittedModule

# The columns of the measures that a `Geometry` gives.
DISTANCES = slice(4)
EXCESS = 4
NOVELTIES = slice(5, None)

MAX_AXES = 64
"""Along further axes, known and unknown classes differ little, and would drown what the first ones
tell."""
CLASS_AXES = 16
"""Along this many axes each class has a spread of its own."""
MAX_PROTOTYPES = 1024
CLUSTER_SIZE = 15
"""The subjects in a typical cluster, unless that would make too many."""
MAX_SAMPLES = 20_000
MAX_SCALED_VALUE = 1e6
"""Values are clipped at this many column widths, only so that their squares stay finite."""
SCORE_KNOTS = 32
VARIANCE_RIDGE = 3.0
"""Added to the variances within a class, as a share of their mean. The thinnest axes are mostly
noise."""
CLASS_COVARIANCE_SHARE = 0.97
"""The share of a class's covariance that is its own. The rest is pooled."""
MAX_CLASS_SAMPLES = 2000
IMPUTATIONS = 12
TIED_DISTANCE = 1e-3
DISTANCE_FLOORS = 1e-2, 1e-4, 4.0
"""As shares of the total variance: for the nearest prototype, the span, and (over the rank) the
centre."""
MAX_NEARNESS = 3.0
"""To be more deviations nearer than usual makes a sample no more familiar."""
RANGE_ONSET, RANGE_SCORE = 0.25, 4.0
"""A value counts from this many column widths out of range; and its score at one width."""
RANGE_STEP = 0.125
"""A range is rounded outwards to this share of a column's width, so that its ends are no cells."""
NOVELTY_SHARE = 0.5
"""The weight of a text's unknown n-grams beside the distances, which take an unknown text for a
short one."""
GIBBERISH, GIBBERISH_SCORE = 0.9, 6.0
"""A text with a greater share of unknown n-grams gets this outlier score, which no threshold
accepts."""
ORDINARY_SHARE = 0.95
"""Beside other columns, this share of the held-out texts is never gibberish: they may be names."""
MIN_DEVIATION = 0.03
FAMILIARITY_FRACTION = 0.2
"""Held out for familiarity alone, in a fit without validation."""


class Imputation(NamedTuple):
    rows: Tensor
    """The places of the samples with missing values."""
    draws: Tensor
    """`[rows, draws, columns]`: those samples, filled from ever further prototypes."""


def _are_ignored(roles: Tensor) -> Tensor:
    return (roles == Role.AUXILIARY) | (roles == Role.CODE) | (roles == Role.NOVELTY)


class Geometry(FittedModule):
    """Where some training samples lie. It has a scaling of its own, fitted on those samples
    alone."""

    scaling: Scaling
    lows: Tensor
    highs: Tensor
    never_missing: Tensor
    """1 for the columns that were never missing in training. A missing value there is
    unfamiliar."""
    roles: Tensor
    """Each feature's `Role`."""
    centre: Tensor
    axes: Tensor
    """`[columns, axes]`, orthonormal. They span the training samples, as far as so many axes
    can."""
    spreads: Tensor
    """The deviation within a class along each axis. Coordinates divided by it are white."""
    means: Tensor
    """`[classes, axes]`, white."""
    class_axes: Tensor
    """`[classes, own axes, axes]`, white. Their lengths say how much of a move along them is
    ordinary."""
    class_scales: Tensor
    residual_weight: Tensor
    """The weight of what lies outside the axes in the distance from a class, as in probabilistic
    PCA."""
    prototypes: Tensor
    """`[prototypes, axes]`: the means of clusters of the training samples, and draws around
    them."""
    floors: Tensor
    """For each measure but the last, the distance that counts as none."""

    if TYPE_CHECKING:  # These follow from the rest, so no file holds them.
        ignored: Tensor
        """The features that can make no input unfamiliar."""
        imputed: Tensor
        """The features whose missing values are drawn from the nearest prototypes."""
        unmarked: Tensor
        """The imputed features with no mark for missing values: the network gets the draws too."""
        novelties: Tensor
        """The places of the features that are texts' shares of unknown n-grams."""
        constants: Tensor
        """The places of the features that never varied, and are not ignored."""

    def __init__(self, **parts: Any) -> None:
        super().__init__(**parts)
        ignored = _are_ignored(self.roles)
        derived = {
            "ignored": ignored,
            "imputed": (self.roles == Role.VALUE) | (self.roles == Role.MARKED),
            "unmarked": self.roles == Role.VALUE,
            "novelties": (self.roles == Role.NOVELTY).nonzero()[:, 0],
            "constants": (self.scaling.widths.isinf() & ~ignored).nonzero()[:, 0],
        }
        for name, tensor in derived.items():
            self.register_buffer(name, tensor, persistent=False)
        self.imputes = bool(self.imputed.any())
        self.ignores = bool(self.ignored.any())
        self.has_n_grams = bool((self.roles == Role.N_GRAM).any())

    @property
    def only_text(self) -> bool:
        """Whether the features are one text's n-grams, and no more."""
        return len(self.novelties) == 1 and bool((self.roles[:-1] == Role.N_GRAM).all())

    def borrow_scaling(self, scaling: Scaling) -> None:
        """Use an equal scaling that another module owns, so that a state dict has it once."""
        del self.scaling
        vars(self)["scaling"] = scaling

    def imputation(self, x: Tensor) -> Imputation | None:
        """The draws for the samples that have missing values, or None if there are none to fill."""
        if not (self.imputes and may_be_missing(x)):
            return None
        rows = (x.isnan() & self.imputed).any(1).nonzero()[:, 0]
        # A graph cannot work on no samples, so it takes one more.
        if torch.compiler.is_compiling():
            rows = torch.cat([rows, rows.new_zeros(1)])
        return Imputation(rows, self.impute(x[rows]))

    def impute(self, x: Tensor) -> Tensor:
        """`[samples, draws, columns]`: hot-deck imputation, from the nearest prototypes."""
        scaling = self.scaling
        donors = self.prototypes @ self.axes.T + self.centre
        known = (~x.isnan() & ~self.ignored).to(x.dtype)
        distances = known @ donors.square().T - 2 * (known * scaling.rescale(x)) @ donors.T
        # Whole numbers leave many donors equally near. The first of them wins, however a runtime
        # rounds.
        steps = ((distances - distances.amin(1, keepdim=True)) / TIED_DISTANCE).round()
        order = steps + torch.arange(len(donors), device=x.device) / len(donors)
        nearest = donors[order.topk(min(IMPUTATIONS, len(donors)), largest=False).indices]
        values = scaling.restore(nearest.clamp(self.lows, self.highs)).to(x.dtype)
        return torch.where((x.isnan() & self.imputed)[:, None], values, x[:, None])

    def _prepared(self, x: Tensor, imputation: Imputation | None) -> Tensor:
        """`x` with the nearest draws in its missing values, and the usual values for what is
        ignored."""
        if imputation := imputation or self.imputation(x):
            x = x.index_put((imputation.rows,), imputation.draws[:, 0])
        return torch.where(self.ignored, self.scaling.middles.to(x.dtype), x) if self.ignores else x

    def forward(self, x: Tensor, classes: Tensor, imputation: Imputation | None = None) -> Tensor:
        """`[samples, 5 + texts]`, given the predicted classes; and `fill_gaps`, if it is at hand.

        The logs of the squared distances from that class, from the nearest prototype, from the span
        of the axes and from the centre; then how far the furthest column is out of its range; and
        each text's share of unknown n-grams.
        """
        novelties = [x[:, self.novelties]] if len(self.novelties) else []
        x = self._prepared(x, imputation)
        scaled = self.scaling.rescale(x, MAX_SCALED_VALUE)
        centred = scaled - self.centre
        turned = centred @ self.axes
        length = turned.square().sum(1)
        of_classes = self.means, self.class_axes, self.class_scales
        means, axes, scales = (each.index_select(0, classes) for each in of_classes)
        white = turned / self.spreads - means
        explained = (axes @ white[:, :, None]).square().sum((1, 2))
        whole = centred.square().sum(1)
        from_class = white.square().sum(1) - explained + self.residual_weight * (whole - length)
        from_class = from_class * scales
        to_each = torch.addmm(self.prototypes.square().sum(1), turned, self.prototypes.T, alpha=-2)
        from_prototype = length + to_each.amin(1)
        distances = torch.stack(
            [from_class, from_prototype, whole - length - 1e-4 * whole, whole], dim=1
        )
        excess = self._excess(x, scaled).amax(1, keepdim=True)
        return torch.cat([(distances.clamp(min=0) + self.floors).log(), excess, *novelties], dim=1)

    def blame(self, x: Tensor, classes: Tensor) -> Tensor:
        """`[samples, columns]`: each column's share of a sample's distance from its class."""
        x = self._prepared(x, None)
        scaled = self.scaling.rescale(x, MAX_SCALED_VALUE)
        offset = scaled - self.centre - (self.means[classes] * self.spreads) @ self.axes.T
        least = self.spreads.min().square()
        correction = 1 / least - self.spreads**-2
        gradient = offset / least - (offset @ self.axes * correction) @ self.axes.T
        curvature = (1 / least - self.axes.square() @ correction).clamp(min=1e-6)
        # Of columns that are tied together, the one that is further from its class is at fault.
        usual = (self.axes.square() @ self.spreads.square()).clamp(min=least)
        share = gradient.square() / curvature + offset.square() / usual
        excess = self._excess(x, scaled)  # A value far out of its range outweighs all the shares.
        return share / share.sum(1, keepdim=True).clamp(min=1e-12) + 2 * excess * (excess > 0.5)

    def _excess(self, x: Tensor, scaled: Tensor) -> Tensor:
        """How far each value is out of range, in column widths. A changed constant counts as one or
        more."""
        beyond = (scaled - scaled.clamp(self.lows, self.highs)).abs_()
        if len(constants := self.constants):
            usual = self.scaling.middles[constants]
            change = (x[:, constants] - usual).abs()
            of_changed = (1 + change.clamp(max=MAX_SCALED_VALUE)).sqrt().to(beyond.dtype)
            beyond[:, constants] = of_changed.where(change > 1e-6 * usual.abs(), 0)
        if may_be_missing(x):
            beyond = torch.where(x.isnan(), self.never_missing, beyond)
        return beyond.masked_fill_(self.ignored, 0) if self.ignores else beyond


@dataclass(frozen=True)
class GeometrySize:
    """The largest count of each part that a `Geometry` may have."""

    axes: int
    prototypes: int
    class_axes: int = CLASS_AXES

    def parameters(self, columns: int, classes: int) -> int:
        """The most numbers that such a geometry and its `Familiarity` hold, but for the scaling."""
        axes = min(self.axes, columns)
        along_axes = (
            columns + 1 + classes * (1 + max(1, min(self.class_axes, axes - 1))) + self.prototypes
        )
        return axes * along_axes + 5 * columns + classes + 2 * SCORE_KNOTS + 32

    def within(self, budget: int, columns: int, classes: int) -> "GeometrySize":
        """The largest size that fits into `budget`, or else the least."""
        sizes = [
            GeometrySize(min(step, self.axes), 4 * step, min(step // 4, CLASS_AXES))
            for step in range(MAX_AXES * 2, 0, -1)
        ]
        fitting = (size for size in sizes if size.parameters(columns, classes) <= budget)
        return next(fitting, LEAST_GEOMETRY)


LEAST_GEOMETRY = GeometrySize(axes=1, prototypes=4, class_axes=0)


def fit_geometry(
    x: Any,
    labels: Tensor,
    subjects: Tensor,
    scaling: Scaling,
    roles: Tensor | None,
    size: GeometrySize,
    noise: np.random.Generator,
) -> Geometry:
    """Fit a `Geometry` to training samples `[samples, columns]` in a stratified order.

    Only a table has `roles`.
    """
    kinds = torch.full_like(scaling.fills, Role.EMBEDDING) if roles is None else roles
    ignored = _are_ignored(kinds)
    scaling = scaling.replace(targets=TargetEncoding.none()).to(x.device)
    widths = scaling.widths.masked_fill(ignored, torch.inf)
    scaled = scaling.replace(widths=widths, fills=scaling.fills.masked_fill(ignored, 0)).in_blocks(
        x
    )
    least, greatest = scaled.aminmax(dim=0)
    lows = (least / RANGE_STEP + RESOLUTION).floor() * RANGE_STEP
    highs = (greatest / RANGE_STEP - RESOLUTION).ceil() * RANGE_STEP
    scaled = select(scaled, slice(MAX_SAMPLES))
    labels = labels[:MAX_SAMPLES]
    subjects = subjects[:MAX_SAMPLES]

    centre = scaled.mean(0)
    axes = principal_axes(scaled, size.axes)
    turned = scaled @ axes - centre @ axes
    classes = Clusters.of(labels, subjects, noise)
    means = classes.means(turned)
    residuals = turned - means[labels]
    variances, turn = pooled_covariance(turned, labels)
    total = column_variances(scaled).sum().clamp(min=1e-12)
    spreads = (
        variances + VARIANCE_RIDGE * variances.mean().maximum(1e-3 * total / len(variances))
    ).sqrt()
    class_axes, class_scales = _class_shapes(
        residuals @ turn / spreads, labels, classes.is_small, size.class_axes
    )
    rank = total.square() / (turned.square().mean(0).square().sum() + 1e-24)
    floors = [share * total for share in DISTANCE_FLOORS]
    return Geometry(
        scaling=scaling,
        lows=lows,
        highs=highs,
        never_missing=(~x.mean(0).isnan()).float(),
        roles=kinds.byte(),
        centre=centre,
        axes=axes @ turn,
        spreads=spreads,
        means=means @ turn / spreads,
        class_axes=class_axes,
        class_scales=class_scales,
        residual_weight=spreads.min() ** -2,
        prototypes=_prototypes(turned, labels, subjects, size.prototypes, noise) @ turn,
        floors=torch.stack(
            [torch.ones_like(total), *floors[:2], (floors[2] / rank).clamp(max=1e6)]
        ),
    )


def _prototypes(
    x: Tensor, labels: Tensor, subjects: Tensor, most: int, noise: np.random.Generator
) -> Tensor:
    """Up to `most` points: the means of the rows' clusters, and then draws around those.

    The means serve best for distances. But few clusters lie too far apart to fill a missing value
    from.
    """
    if int(labels.max()) >= most // 2:  # The classes are too many to have clusters of their own.
        labels = torch.zeros_like(labels)
    spare = most - int(labels.max())
    size = max(CLUSTER_SIZE, int(count_subjects(labels, subjects).sum()) // spare + 1)
    members = microaggregate(x, labels, subjects, size)
    clusters = Clusters.of(members, subjects, noise)
    means = clusters.means(x)
    return torch.cat([means, clusters.draw(x, members[: most - len(means)], noise)])


def _class_shapes(
    white: Tensor, labels: Tensor, is_small: Tensor, most: int
) -> tuple[Tensor, Tensor]:
    """Return each class's `_shape`. A small class gets that of all the classes together."""
    by_class = white[labels.argsort(stable=True)].split(labels.bincount().tolist())
    pooled = _shape(white, most)
    pairs = zip(by_class, is_small.tolist(), strict=True)
    shapes = [pooled if small else _shape(rows, most) for rows, small in pairs]
    axes, scales = zip(*shapes, strict=True)
    return torch.stack(axes), torch.stack(scales)


def _shape(white: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Describe the rows' covariance, shrunk to the pooled one, by a few axes and a level rest."""
    size = white.shape[1]
    own = min(most, size - 1)
    rows = white[:MAX_CLASS_SAMPLES].double() / min(len(white), MAX_CLASS_SAMPLES) ** 0.5
    if len(rows) < size:  # The smaller of the two products has the same eigenvalues.
        variances, vectors = torch.linalg.eigh(rows @ rows.T)
        vectors = functional.normalize(rows.T @ vectors, dim=0)
    else:
        variances, vectors = torch.linalg.eigh(rows.T @ rows)
    variances = CLASS_COVARIANCE_SHARE * variances.flip(0).relu()
    widest = vectors.flip(1)[:, :own].T
    pooled = 1 - CLASS_COVARIANCE_SHARE
    rest = pooled + variances[own:].sum() / (size - own)
    explained = 1 - rest / (pooled + variances[:own])
    axes = white.new_zeros(max(1, own), size)
    axes[: len(widest)] = widest * explained.relu().sqrt()[:, None]
    return axes, (1 / rest).to(white)


class Familiarity(FittedModule):
    """From `Geometry`'s measures to an outlier score that is a standard normal score on ordinary
    inputs."""

    medians: Tensor
    deviations: Tensor
    knots: Tensor
    """Quantiles of the held-out samples' largest measure."""
    scores: Tensor
    """The normal score at each knot. Past the last one, it goes on rising."""
    novelty_scales: Tensor
    """`[3, texts]`: each text's mean unknown share, its deviation, and the most that is no
    gibberish."""

    def forward(self, measures: Tensor) -> Tensor:
        largest = self.largest(measures)
        passed = ((largest[:, None] - self.knots[:-1]) / (self.knots[1:] - self.knots[:-1])).clamp(
            0, 1
        )
        between_knots = self.scores[0] + passed @ (self.scores[1:] - self.scores[:-1])
        score = between_knots + (largest - self.knots[-1]).relu()
        if self.novelty_scales.numel():
            score = score.where(
                ~self.is_gibberish(measures).any(1), score.clamp(min=GIBBERISH_SCORE)
            )
        return score

    def is_gibberish(self, measures: Tensor) -> Tensor:
        """`[samples, texts]`: the texts that are all but unknown. They tell nothing of any
        class."""
        return measures[:, NOVELTIES].nan_to_num(1.0) > self.novelty_scales[2]

    def novelty_scores(self, measures: Tensor) -> Tensor:
        """`[samples, texts]`: the unknown shares, standardised. An empty text has the usual one."""
        means, deviations, _ = self.novelty_scales
        return ((measures[:, NOVELTIES] - means) / deviations).nan_to_num(0.0)

    def largest(self, measures: Tensor) -> Tensor:
        standard = (measures[:, DISTANCES] - self.medians) / self.deviations
        # An ordinary sample near the centre is also near its class. Noise is not.
        centrality = (-standard[:, 3]).relu()
        distance = standard[:, :3].clamp(min=-MAX_NEARNESS).mean(1)
        return self._with_other_signs(distance + centrality / 2, measures)

    def _with_other_signs(self, distance: Tensor, measures: Tensor) -> Tensor:
        """Join a standardised distance with the unknown n-grams and the values out of range."""
        if self.novelty_scales.numel():
            distance = distance.lerp(self.novelty_scores(measures).amax(1), NOVELTY_SHARE)
        excess = measures[:, EXCESS]
        out_of_range = RANGE_SCORE + 2 * excess.clamp(min=RANGE_ONSET).log()
        return distance.maximum(torch.where(excess > RANGE_ONSET, out_of_range, distance))


def _novelty_scales(novelties: Tensor, only_text: bool) -> Tensor:
    """`Familiarity.novelty_scales`, from the held-out texts' unknown shares `[samples, texts]`."""
    means = novelties.nanmean(0).nan_to_num()
    deviations = (
        (novelties - means).square().nanmean(0).sqrt().nan_to_num().clamp(min=MIN_DEVIATION)
    )
    most = torch.full_like(means, GIBBERISH)
    if len(most) and not only_text:
        most = (
            novelties.nan_to_num(1.0)
            .quantile(ORDINARY_SHARE, dim=0, interpolation="higher")
            .maximum(most)
        )
    return torch.stack([means, deviations, most])


def fit_familiarity(measures: Tensor, only_text: bool) -> Familiarity:
    """Fit the outlier score's scale, from the measures of samples that their geometry never saw.

    `only_text` says that one text is all that the model has to go by.
    """
    low, medians, high = measures[:, DISTANCES].quantile(
        measures.new_tensor([0.16, 0.5, 0.84]), dim=0
    )
    deviations = (
        ((high - low) / 2)
        .maximum(measures[:, DISTANCES].std(0, correction=0) / 2)
        .clamp(min=MIN_DEVIATION)
    )
    novelty_scales = _novelty_scales(measures[:, NOVELTIES], only_text)
    scale = Familiarity(
        medians=medians,
        deviations=deviations,
        knots=medians,
        scores=medians,
        novelty_scales=novelty_scales,
    )
    largest = scale.largest(measures).sort().values
    count = len(measures)

    end = torch.special.ndtri(torch.tensor(count / (count + 1.0)))
    shares = torch.special.ndtr(torch.linspace(-float(end), float(end), SCORE_KNOTS)).to(measures)
    knots = largest[(shares * (count + 1) - 1).round().long().clamp(0, count - 1)].unique()
    knots = knots[functional.pad(knots.diff(), (1, 0), value=1) > 1e-3]
    knots = torch.cat([knots[:1] - 1, knots])
    below = (
        torch.searchsorted(largest, knots - 5e-4) + torch.searchsorted(largest, knots + 5e-4) + 1
    ) / 2
    return scale.replace(knots=knots, scores=torch.special.ndtri(below / (count + 1)).to(measures))
