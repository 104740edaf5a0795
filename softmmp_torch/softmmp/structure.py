"""The mixtures' structures on one map, as candidates that EM fits and held-out samples score."""

from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from softmmp_torch import distributed
from softmmp_torch.data.folds import Folds, brier_score
from softmmp_torch.maps.base import FoldMaps
from softmmp_torch.nn.mixture import count_statistics, diagonal_coefficients
from softmmp_torch.nn.tiling import slices
from softmmp_torch.softmmp.evaluator.densities import densities
from softmmp_torch.softmmp.scale import Scale, make_start
from softmmp_torch.softmmp.start import ClassSamples, Mixtures, most_components
from softmmp_torch.states import Tensors
from softmmp_torch.training.search import Candidate, Rule

COUNTS = 3, 8, 16
VARIANCE_FLOORS = 16.0, 4.0, 2.0, 1.0, 0.5, 0.25, 0.12, 0.06, 0.03, 0.01, 0.003
"""The highest comes first, and wins a tie: it leaves training less to overfit."""
UNVALIDATED_FLOOR = 0.25
MAX_AUTO_FULL_FEATURES = 48
"""With more features than this, full covariances cost much and were no better."""
FULL_RESTARTS = 4
MAX_AUTO_MODEL = 4_000_000
"""Multiply-adds a sample, past which more components are not tried."""


@dataclass(frozen=True)
class Request:
    """The user's wishes, by the names of the classifier's settings."""

    n_components: int | str
    covariance: str
    variance_floor: float | str
    n_restarts: int | str
    priors: str
    scale: Scale


@dataclass(frozen=True)
class Structure:
    counts: tuple[int, ...]
    """The components of each class in one EM fit."""
    restarts: int
    full: bool

    def cost(self, features: int) -> int:
        """Count the multiply-adds for a sample, less the rotations."""
        components = len(self.counts) * max(self.counts) * self.restarts
        return components * count_statistics(features, full=self.full)


class Structures:
    """The candidates on one map. Each builds that map with the start of its training."""

    def __init__(
        self, request: Request, maps: FoldMaps, rule: Rule, generator: torch.Generator
    ) -> None:
        self.request = request
        self.maps = maps
        self.rule = rule
        self.generator = generator
        self.folds = folds = maps.folds
        self.most = most_components(maps.data)
        shares = folds.class_weights[0].float() / folds.sample_weights.sum()
        self.log_priors = (shares * folds.n_classes).log() * (request.priors == "empirical")
        # Full covariances and AutoClass's priors are worked out in each class's own frame.
        needs_frames = request.covariance == "full" or request.n_components == "autoclass"
        # With an axis for each of many classes, rotations would be most of the model.
        is_aligned = maps.maps[0].GIVES_PROBABILITIES and folds.x.shape[-1] > MAX_AUTO_FULL_FEATURES
        rotate = needs_frames or not is_aligned
        self.samples = ClassSamples(maps, generator, rotate)
        self._validated = cache(self._validate)

    def ladders(self) -> list[list[Candidate[tuple[FoldMaps, Tensors]]]]:
        """Return a ladder of diagonal mixtures and one of full ones, if the request allows."""
        request = self.request
        features = self.folds.x.shape[-1]
        gives_probabilities = self.maps.maps[0].GIVES_PROBABILITIES
        can_validate = self.folds.n_folds > 1
        kinds = [request.covariance == "full"]
        if request.covariance == "auto" and can_validate and not gives_probabilities:
            kinds += [True] * (features <= MAX_AUTO_FULL_FEATURES)
        grows = request.n_components == "auto" and can_validate

        first = self._first_counts()
        candidate = cache(self._candidate)
        ladders = []
        for full in kinds:
            counts = [self._affordable(full).clamp(max=count) for count in COUNTS] if grows else []
            larger = [self._structure(each, full) for each in counts]
            larger = [each for each in larger if each.cost(features) <= MAX_AUTO_MODEL]
            rungs = dict.fromkeys([self._structure(first, full), *larger])
            ladders.append(list(map(candidate, rungs)))
        return ladders

    def _first_counts(self) -> Tensor:
        """Return one component a class, the count asked for, or without validation AutoClass's."""
        count = self.request.n_components
        if not isinstance(count, str):
            return self.most.clamp(max=count)
        if count == "auto" and (self.folds.n_folds > 1 or self.maps.maps[0].GIVES_PROBABILITIES):
            return torch.ones_like(self.most)
        is_full = self.request.covariance == "full"
        most = self.most if count == "autoclass" else self._affordable(is_full)
        return self.samples.autoclass_counts(int(most.max()), self.generator).minimum(most)

    def _affordable(self, full: bool) -> Tensor:
        """Limit diagonal components by the features, as training would overfit many of them."""
        if full:
            return self.most
        return self.most.minimum(self.folds.labels.bincount() // self.folds.x.shape[-1]).clamp(
            min=1
        )

    def _structure(self, counts: Tensor, full: bool) -> Structure:
        numbers = tuple(counts.tolist())
        if max(numbers) == 1:  # One Gaussian in its own axes is full already.
            return Structure(numbers, 1, full=False)
        restarts = self.request.n_restarts
        if isinstance(restarts, str):
            restarts = FULL_RESTARTS if full else 1
        return Structure(numbers, restarts, full)

    def _candidate(self, structure: Structure) -> Candidate[tuple[FoldMaps, Tensors]]:
        covariance = "full" if structure.full else "diagonal"
        name = f"{self.maps.maps[0].NAME}, {max(structure.counts)} {covariance}"
        return Candidate(
            name, lambda: self._validated(structure)[0], partial(self._start, structure)
        )

    def _fit(self, structure: Structure, folds: range) -> Mixtures:
        counts = self.most.new_tensor(structure.counts)
        return self.samples.fit(folds, counts, structure.restarts, structure.full, self.generator)

    def _validate(self, structure: Structure) -> tuple[float, float, Mixtures]:
        """Fit the validation folds by EM. Returns their score, the floor for it, and the fits."""
        wanted = self.request.variance_floor
        floors = VARIANCE_FLOORS if isinstance(wanted, str) else (float(wanted),)
        fits = self._fit(structure, range(1, self.folds.n_folds))
        scores = _held_out_brier(fits, floors, self.folds, self.log_priors)
        best = min(scores)
        pairs = zip(floors, scores, strict=True)
        floor = next(floor for floor, score in pairs if not self.rule.beats(best, score))
        return best, floor, fits

    def _start(self, structure: Structure) -> tuple[FoldMaps, Tensors]:
        wanted = self.request.variance_floor
        floor = UNVALIDATED_FLOOR if isinstance(wanted, str) else float(wanted)
        of_folds = []
        if self.folds.n_folds > 1:
            _, floor, validated = self._validated(structure)
            of_folds = [validated]
        fits = Mixtures.joined([self._fit(structure, range(1)), *of_folds])
        biases = _tempered(self.log_priors, floor).repeat(self.folds.n_folds)
        counts = self.most.new_tensor(structure.counts)
        return self.maps, make_start(fits, floor, counts, biases, self.folds, self.request.scale)


def _tempered(log_priors: Tensor, floor: float) -> Tensor:
    """Weaken the priors as much as a floor flattens the densities."""
    return log_priors / (1 + floor)


def _held_out_brier(
    fits: Mixtures, floors: tuple[float, ...], folds: Folds, log_priors: Tensor
) -> list[float]:
    """Return one score for each floor. The floors are the candidates of one batched evaluation."""
    variances = fits.variances[:, None] + fits.means.new_tensor(floors)[:, None, None]
    coefficients = diagonal_coefficients(fits.logits[:, None], fits.means[:, None], variances)
    by_fold = []
    for fold, classes in enumerate(slices(len(coefficients), folds.n_classes), start=1):
        of_samples = partial(densities, fits.frames[classes], coefficients[classes])
        by_fold.append(distributed.map_samples(of_samples, folds.x[fold, 0, folds.rows_of[fold]]))
    labels = folds.labels[folds.held_out]
    weights = folds.steady_weights[folds.held_out]
    by_floor = zip(torch.cat(by_fold, dim=2).permute(1, 2, 0), floors, strict=True)
    tempered = [scores + _tempered(log_priors, floor) for scores, floor in by_floor]
    return torch.stack([brier_score(scores, labels, weights) for scores in tempered]).tolist()
