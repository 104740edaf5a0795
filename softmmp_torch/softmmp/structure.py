"""Choose the map and the mixtures' structure by how well their EM fits classify held-out
samples."""

import math
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Protocol

import torch
from torch import Tensor

from softmmp_torch import distributed
from softmmp_torch.data.folds import Folds, brier_score
from softmmp_torch.maps.base import FoldMaps
from softmmp_torch.nn.mixture import count_statistics, diagonal_coefficients
from softmmp_torch.nn.tiling import slices
from softmmp_torch.softmmp.evaluator.densities import densities
from softmmp_torch.softmmp.start import ClassSamples, Mixtures, most_components
from softmmp_torch.training.racing import MARGIN, contenders, has_many_samples, margin_for_training

DIAGONAL_COUNTS, FULL_COUNTS = (3, 8, 16), (4, 8, 16)
VARIANCE_FLOORS = 0.003, 0.01, 0.03, 0.06, 0.12, 0.25, 0.5, 1.0, 2.0, 4.0, 16.0
UNVALIDATED_FLOOR = 0.25
MAX_AUTO_FULL_FEATURES = 48
"""With more features than this, full covariances cost much and were no better."""
FULL_RESTARTS = 4
MAX_AUTO_MODEL = 4_000_000
"""Multiply-adds a sample, past which more components are not tried."""
TIE_TOLERANCE = 0.02
"""Brier scores within this share of each other count as equal."""
WORST_SCORE = 1e3
"""Worse than any Brier score."""


@dataclass(frozen=True)
class Structure:
    counts: Tensor
    """`[classes]`: the components of each EM fit."""
    restarts: int
    full: bool
    floor: float = UNVALIDATED_FLOOR
    fits: tuple[Mixtures, ...] = ()
    """The EM fits of the validation folds, if there are any."""

    def cost(self, features: int) -> int:
        """Multiply-adds a sample, less the rotations."""
        components = len(self.counts) * int(self.counts.max()) * self.restarts
        return components * count_statistics(features, full=self.full)


class StructureSettings(Protocol):
    """The user's wishes: the classifier's parameters of these names."""

    n_components: int | str
    covariance: str
    variance_floor: float | str
    n_restarts: int | str


class StructureSearch:
    """The structures tried on one map: ever more components, for as long as that helps."""

    def __init__(
        self,
        request: StructureSettings,
        candidate: FoldMaps,
        log_priors: Tensor,
        generator: torch.Generator,
    ) -> None:
        self.request = request
        self.candidate = candidate
        self.log_priors = log_priors
        self.generator = generator
        folds = candidate.folds
        self.folds = folds
        self.features = folds.x.shape[-1]
        self.sizes = folds.labels.bincount()
        self.most = most_components(candidate.data)
        # In many features, rotations would be most of the model, and an aligned map can do without.
        # But full covariances and AutoClass's priors are worked out in each class's own frame.
        is_plain = (
            request.covariance != "full"
            and request.n_components != "autoclass"
            and folds.n_folds > 1
        )
        is_aligned = candidate.maps[0].ALIGNS_AXES and self.features > MAX_AUTO_FULL_FEATURES
        self.samples = ClassSamples(candidate, generator, rotate=not (is_plain and is_aligned))
        self.trials: dict[tuple[int, ...], tuple[float, Structure]] = {}

    def try_simplest(self) -> None:
        """Fit the first structure by EM: one component, the count asked for, or AutoClass's."""
        count = self.request.n_components
        full = self.request.covariance == "full"
        if count == "autoclass" or (count == "auto" and self.folds.n_folds == 1):
            most = self.most if count == "autoclass" else self._affordable(full)
            self.first = self.samples.autoclass_counts(int(most.max()), self.generator).minimum(
                most
            )
        else:
            self.first = self.most.clamp(max=1 if isinstance(count, str) else count)
        self._try(self.first, full)

    @property
    def score(self) -> float:
        return min(score for score, _ in self.trials.values())

    def add_components(self) -> None:
        """Try more components, until that stops helping."""
        if self.folds.n_folds == 1:
            return
        is_separated = self.candidate.maps[0].SEPARATES_CLASSES
        covariance = self.request.covariance
        if covariance != "full":
            self._grow((2,) if is_separated else DIAGONAL_COUNTS, full=False)
        full_may_pay = self.features <= MAX_AUTO_FULL_FEATURES and not is_separated
        if covariance == "full" or (covariance == "auto" and full_may_pay):
            self._grow(FULL_COUNTS, full=True)

    def _grow(self, counts: tuple[int, ...], full: bool) -> None:
        last = self._try(self.first, full)
        if self.request.n_components != "auto":
            return
        for count in counts:
            score = self._try(self._affordable(full).clamp(max=count), full)
            if score > last * (1 - TIE_TOLERANCE):
                return
            last = score

    def best(self) -> Structure:
        """The cheapest structure of those that validate about equally; with plenty of data, the
        largest."""
        good_enough = self.score * (1 + TIE_TOLERANCE) + 1e-6
        equals = [structure for score, structure in self.trials.values() if score <= good_enough]
        # Training gains by more diagonal components, but cannot turn the axes of full ones.
        trainable = has_many_samples(self.folds) and not any(each.full for each in equals)
        costs = [each.cost(self.features) for each in equals]
        wanted = max(costs) if trainable else min(costs)
        return equals[costs.index(wanted)]

    def _affordable(self, full: bool) -> Tensor:
        """Training overfits many diagonal components, however well their EM fits validate."""
        return self.most if full else self.most.minimum(self.sizes // self.features).clamp(min=1)

    def _try(self, counts: Tensor, full: bool) -> float:
        restarts = self.request.n_restarts
        if isinstance(restarts, str):
            restarts = FULL_RESTARTS if full else 1
        shape = (
            Structure(counts, restarts, full) if counts.max() > 1 else Structure(counts, 1, False)
        )
        if self.trials and shape.cost(self.features) > MAX_AUTO_MODEL:
            return WORST_SCORE
        if (key := (shape.full, *counts.tolist())) not in self.trials:
            self.trials[key] = self._validate(shape)
        return self.trials[key][0]

    def _validate(self, shape: Structure) -> tuple[float, Structure]:
        wanted = self.request.variance_floor
        folds = self.folds
        floors = VARIANCE_FLOORS if isinstance(wanted, str) else (float(wanted),)
        if folds.n_folds == 1:
            floor = UNVALIDATED_FLOOR if isinstance(wanted, str) else float(wanted)
            return WORST_SCORE, replace(shape, floor=floor)
        validating = range(1, folds.n_folds)
        fits = self.samples.fit(
            validating, shape.counts, shape.restarts, shape.full, self.generator
        )
        scores = _held_out_brier(fits, floors, folds, self.log_priors)
        # Of equal floors the highest, which leaves training less to overfit.
        bar = min(scores) * (1 + TIE_TOLERANCE) + 1e-6
        floor = max(floor for floor, score in zip(floors, scores, strict=True) if score <= bar)
        return max(min(scores), 0) + 1e-4, replace(shape, floor=floor, fits=(fits,))


def find_finalists(
    request: StructureSettings,
    candidates: list[FoldMaps],
    log_priors: Tensor,
    generator: torch.Generator,
) -> list[StructureSearch]:
    """The best map with its structure; and others, if training may well reverse their order.

    Every map is tried with the simplest mixtures. The best go on to more components, and so does
    the plain one, which may need them most.
    """
    searches = []
    for candidate in candidates:
        searches.append(StructureSearch(request, candidate, log_priors, generator))
        searches[-1].try_simplest()

    def margin_for_components(rival: StructureSearch, leader: StructureSearch) -> float:
        # In many features, the mixed map holds all that the plain one does, and is no more costly.
        if rival is searches[0] and rival.features <= MAX_AUTO_FULL_FEATURES:
            return math.inf
        return MARGIN if has_many_samples(rival.folds) else 1

    score = attrgetter("score")
    semifinalists = contenders(searches, score, margin_for_components)
    for search in semifinalists:
        search.add_components()
    return contenders(
        semifinalists, score, lambda a, b: margin_for_training(a.candidate, b.candidate)
    )


def tempered(log_priors: Tensor, floor: float) -> Tensor:
    """A floor widens every class, which flattens the densities. The priors must not gain by
    that."""
    return log_priors / (1 + floor)


def _held_out_brier(
    fits: Mixtures, floors: tuple[float, ...], folds: Folds, log_priors: Tensor
) -> list[float]:
    """One score for each floor. The floors are the candidates of one batched evaluation."""
    variances = fits.variances[:, None] + fits.means.new_tensor(floors)[:, None, None]
    coefficients = diagonal_coefficients(fits.logits[:, None], fits.means[:, None], variances)
    by_fold = []
    for fold, classes in enumerate(slices(len(coefficients), folds.n_classes), start=1):
        of_samples = partial(densities, fits.frames[classes], coefficients[classes])
        by_fold.append(
            distributed.map_samples(of_samples, folds.x[fold, 0, folds.held_out_by == fold])
        )
    labels = folds.labels[folds.held_out]
    weights = folds.sample_weights[folds.held_out]
    by_floor = zip(torch.cat(by_fold, dim=2).permute(1, 2, 0), floors, strict=True)
    return [
        brier_score(scores + tempered(log_priors, floor), labels, weights)
        for scores, floor in by_floor
    ]
