"""Choose the mixtures' structure by how well their EM fits classify held-out samples."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from softmmp_torch import ranks
from softmmp_torch.learning.calibration import brier_score
from softmmp_torch.learning.folds import Folds
from softmmp_torch.nn.mixture import count_statistics, diagonal_coefficients, log_density
from softmmp_torch.softmmp.start import ClassSamples, Mixtures

COUNTS = 1, 2, 4, 8, 16
FLOORS = 0.003, 0.01, 0.03, 0.06, 0.12, 0.25, 0.5, 1.0, 2.0, 4.0
UNVALIDATED_FLOOR = 0.25
SAMPLES_PER_COMPONENT = 8
LARGEST_AUTO_FULL = 40
"""With more features than this, full covariances cost much and were no better."""
FULL_RESTARTS = 4
LARGEST_AUTO_MODEL = 4_000_000
"""Multiply-adds a sample, past which more components are not tried."""
TOLERANCE = 0.01
"""A cheaper structure wins if its Brier score is within this share of the best."""
FLOOR_TOLERANCE = 0.02
"""Likewise for a higher floor: it serves EM alone about as well, and leaves training less to overfit."""


@dataclass(frozen=True)
class Structure:
    counts: Tensor
    """`[classes]`: the components of each EM fit."""
    restarts: int
    full: bool
    floor: float = UNVALIDATED_FLOOR

    def cost(self, features: int) -> int:
        """Multiply-adds a sample, less the rotations."""
        components = len(self.counts) * int(self.counts.max()) * self.restarts
        return components * count_statistics(features, full=self.full)


@dataclass(frozen=True)
class Request:
    """The user's wishes, as the classifier's parameters of the same names."""

    n_components: int | str
    covariance: str
    variance_floor: float | str
    n_restarts: int | str


def choose_structure(
    request: Request, folds: Folds, samples: ClassSamples, log_priors: Tensor, generator: torch.Generator
) -> Structure:
    """Settle whatever `request` leaves to "auto"."""
    fixed_floor = not isinstance(request.variance_floor, str)
    floors = (float(request.variance_floor),) if fixed_floor else FLOORS
    shapes = _shapes(request, folds, samples, generator)
    if folds.n_folds == 1 or len(shapes) == len(floors) == 1:
        return replace(shapes[0], floor=floors[0] if fixed_floor else UNVALIDATED_FLOOR)

    trials = []
    for shape in shapes:
        fits = samples.fit(range(1, folds.n_folds), shape.counts, shape.restarts, shape.full, generator)
        scores = _held_out_brier(fits, floors, folds, log_priors)
        bar = min(scores) * (1 + FLOOR_TOLERANCE) + 1e-6
        floor = max(floor for floor, score in zip(floors, scores, strict=True) if score <= bar)
        trials.append((min(scores), replace(shape, floor=floor)))
    good_enough = min(score for score, _ in trials) * (1 + TOLERANCE) + 1e-6
    finalists = [structure for score, structure in trials if score <= good_enough]
    return min(finalists, key=lambda structure: structure.cost(folds.x.shape[-1]))


def _shapes(
    request: Request, folds: Folds, samples: ClassSamples, generator: torch.Generator
) -> list[Structure]:
    """The candidates, floors aside. The first is the one to take when nothing is held out."""
    features, sizes = folds.x.shape[-1], folds.labels.bincount()
    validated = request.n_components == "auto"
    kinds = [request.covariance == "full"]
    if request.covariance == "auto" and features <= LARGEST_AUTO_FULL:
        kinds.append(True)

    def affordable(full: bool) -> Tensor:
        """Training overfits many diagonal components, however well their EM fits validate."""
        return (sizes // max(SAMPLES_PER_COMPONENT, 0 if full else features)).clamp(min=1)

    if isinstance(request.n_components, str):
        first = samples.autoclass_counts(
            int((affordable(kinds[-1]) if validated else sizes).max()), generator
        )
    else:
        first = sizes.clamp(max=request.n_components)

    def shape(counts: Tensor, full: bool) -> Structure:
        restarts = request.n_restarts
        if isinstance(restarts, str):
            restarts = FULL_RESTARTS if full else 1
        return Structure(counts, restarts, full) if counts.max() > 1 else Structure(counts, 1, False)

    shapes: dict[tuple[int, ...], Structure] = {}
    for full in kinds:
        most = affordable(full)
        ladder = [first.minimum(most), *(most.clamp(max=count) for count in COUNTS)]
        for candidate in (shape(counts, full) for counts in (ladder if validated else [first])):
            if not shapes or candidate.cost(features) <= LARGEST_AUTO_MODEL:
                shapes[candidate.full, *candidate.counts.tolist()] = candidate
    return list(shapes.values())


def _held_out_brier(
    fits: Mixtures, floors: tuple[float, ...], folds: Folds, log_priors: Tensor
) -> list[float]:
    """One score for each floor. The floors are the candidates of one batched evaluation."""
    variances = fits.variances[:, None] + fits.means.new_tensor(floors)[:, None, None]
    coefficients = diagonal_coefficients(fits.logits[:, None], fits.means[:, None], variances)
    scores, rows = [], []
    for fold in range(1, folds.n_folds):
        classes = slice((fold - 1) * folds.n_classes, fold * folds.n_classes)
        rows.append((folds.held_out_by == fold).nonzero()[:, 0])
        densities = partial(log_density, fits.frames[classes], coefficients[classes])
        scores.append(ranks.map_samples(densities, folds.x[fold, 0, rows[-1]]))
    labels, weights = folds.labels[torch.cat(rows)], folds.sample_weights[torch.cat(rows)]
    by_floor = torch.cat(scores, dim=2).permute(1, 2, 0)
    return [brier_score(densities + log_priors, labels, weights) for densities in by_floor]
