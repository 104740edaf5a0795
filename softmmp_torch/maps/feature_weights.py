"""Learning the views of `evidence`: which columns matter, how much to smooth, and how to weigh the views."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor
from torch.nn import functional

from softmmp_torch import distributed
from softmmp_torch.maps.kernel_ridge import Views, Warp, evidence_of, fit_warp, kernel, squared_distances
from softmmp_torch.maps.projection import Scaling
from softmmp_torch.maps.ridge_solvers import Solution, solve_exactly, solve_on_landmarks
from softmmp_torch.nn.tiling import in_tiles
from softmmp_torch.training.folds import Folds
from softmmp_torch.training.inputs import TrainingData

VIEWS = 4
PENALTIES = 0.003, 0.03, 0.3, 2.0
MAX_EXACT = 1600
WIDE = 100
"""From this many columns on, one view with more landmarks will do, unless the columns differ in worth."""
LANDMARKS, WIDE_LANDMARKS = 1000, 1600
ALIKE = 0.8
"""Gains that are this like the first view's would only repeat it."""
MAX_ROWS = 120_000
"""Distorted copies included."""
PULL = 120.0
"""Towards equal weights for the views, in typical squared errors."""


@dataclass(frozen=True)
class Learned:
    parts: list[tuple[Warp, Views]]
    """For each fold."""
    evidence: Tensor
    """`[folds, versions, samples, classes]` in float16, as if the views had not trained on the sample."""


class Learner:
    """One fold's views, fitted one after the other."""

    def __init__(self, scaled: Tensor, targets: Tensor, weights: Tensor, shared_units: bool) -> None:
        """`scaled` is `[versions, samples, columns]`, and its first samples become the landmarks."""
        columns = scaled.shape[2]
        self.targets, self.weights, self.warp = (
            targets,
            weights / weights.mean(),
            fit_warp(scaled[0], shared_units),
        )
        self.x = in_tiles(self.warp, scaled.flatten(0, 1), 16 * columns).unflatten(0, scaled.shape[:2])
        self.exact = len(scaled) == 1 and len(targets) <= MAX_EXACT
        most = MAX_EXACT if self.exact else WIDE_LANDMARKS if columns > WIDE else LANDMARKS
        self.landmarks, self.variances = self.x.flatten(0, 1)[:most], self.x[0].var(0, correction=0)
        self.sources = torch.cat([torch.arange(columns, device=scaled.device), self.warp.ranked])
        self.gains = (torch.arange(len(self.sources), device=scaled.device) < columns).float()
        self.fitted: list[tuple[Tensor, Solution]] = []

    def fit_next(self, penalties: tuple[float, ...]) -> float:
        """Add a view with the penalty that errs least on left-out samples, and return that penalty."""
        gains = self.gains / (self.gains.square() @ self.variances).sqrt().clamp(min=1e-12)
        landmarks = self.landmarks * gains

        def kernel_of(x: Tensor) -> Tensor:
            return kernel(len(self.fitted), squared_distances(x, landmarks))

        if self.exact:
            solution = solve_exactly(kernel_of(landmarks), self.targets, self.weights, penalties)
        else:
            solution = solve_on_landmarks(
                kernel_of, self.x * gains, landmarks, self.targets, self.weights, penalties
            )
        self.fitted.append((gains, solution))
        return solution.penalty

    def steepen(self) -> float:
        """Take the next gains from the last view's slopes. Returns how like its gains they are, up to 1."""
        gains, solution = self.fitted[-1]
        x, landmarks, coefficients = self.x[0, :400] * gains, self.landmarks * gains, solution.coefficients
        if coefficients.shape[1] > 6:  # A few random mixtures of the classes have the same slopes on average.
            mixtures = torch.randn(coefficients.shape[1], 6, generator=torch.Generator().manual_seed(0))
            coefficients = coefficients @ mixtures.to(x)
        distances = squared_distances(x, landmarks)
        steepness = kernel(0, distances) if len(self.fitted) < 3 else (-distances.relu().sqrt()).exp()
        pulls = steepness * coefficients.T[:, None]
        changes = (pulls @ landmarks - pulls.sum(2, keepdim=True) * x).square().mean((0, 1))
        changes /= changes.max().clamp(min=1e-30)
        slopes = changes.sqrt() * gains
        # The first view has no ranks, which then start out as their columns do.
        self.gains = slopes[self.sources] if len(self.fitted) == 1 else slopes
        before = gains.square() * self.variances
        return float((before @ changes).square() / (before @ changes.square()).clamp(min=1e-30))

    def views(self, shares: list[float]) -> Views:
        """The weighted mean of the views, without those of no weight."""
        kept = [view for view, share in enumerate(shares) if share > 0]
        return Views(
            landmarks=self.landmarks.clone(),
            gains=torch.stack([self.fitted[view][0] for view in kept]),
            kinds=torch.tensor(kept, device=self.x.device),
            coefficients=torch.stack([shares[view] * self.fitted[view][1].coefficients for view in kept]),
            offset=torch.stack([shares[view] * self.fitted[view][1].offset for view in kept]).sum(0),
        )

    def each_view(self, scaled: Tensor) -> Tensor:
        """`[views, samples, classes]`."""
        alone = torch.eye(len(self.fitted)).tolist()
        return torch.stack([evidence_of(scaled, self.warp, self.views(shares)) for shares in alone])


def learn(
    examples: TrainingData, folds: Folds, rows: list[Tensor], scalings: list[Scaling], shared_units: bool
) -> Learned:
    """`rows` are each fold's training samples, in the order in which they become landmarks."""
    features, targets = examples.features, functional.one_hot(folds.labels).float()
    targets -= targets.mean(0)
    # Left out alone, a sample would still be known by its duplicates. So the first stands for them all.
    twins = (examples.duplicates * folds.n_classes + folds.labels).unique(return_inverse=True)[1]
    numbers = torch.arange(len(twins), device=twins.device)
    first = torch.full_like(twins, len(twins)).scatter_reduce_(0, twins, numbers, "amin")[twins]
    weights = torch.zeros_like(folds.sample_weights).index_add_(0, first, folds.sample_weights)
    rows = [own[first[own] == own][:MAX_ROWS] for own in rows]

    learners, versions = [], min(len(features), MAX_ROWS // len(rows[0]))
    for own, scaling in zip(rows, scalings, strict=True):
        scaled = scaling.in_blocks(features[:versions, own].flatten(0, 1)).unflatten(0, (versions, -1))
        learners.append(Learner(scaled, targets[own], weights[own], shared_units))
    _fit_views(learners, 1 if shared_units else VIEWS, wide=features.shape[2] > WIDE)

    by_fold = []
    for learner, own, scaling in zip(learners, rows, scalings, strict=True):
        by_view = learner.each_view(scaling.in_blocks(features.flatten(0, 1))).unflatten(
            1, features.shape[:2]
        )
        corrections = torch.zeros_like(by_view[:, 0])
        corrections[:, own] = torch.stack([solution.correction for _, solution in learner.fitted])
        # A class of one or two samples could not be known by the rest of them.
        numerous = folds.labels[own].bincount()[folds.labels, None] > 2
        by_fold.append(
            by_view.add_((corrections[:, first] * numerous)[:, None]).nan_to_num_().clamp_(-4, 4).half()
        )
    evidence = torch.stack(by_fold)
    shares = _weigh_views(folds.out_of_fold(evidence[:, :, 0].transpose(1, 2)).float(), targets, folds)
    combined = sum(share * evidence[:, view].float() for view, share in enumerate(shares))
    return Learned(
        [(each.warp, each.views(shares)) for each in learners],
        distributed.broadcast(torch.as_tensor(combined).half()),
    )


def _fit_views(learners: list[Learner], most: int, wide: bool) -> None:
    """The first fold chooses the penalties, and whether further views are worth their cost."""
    leader, *others = learners
    penalties: tuple[float, ...] = PENALTIES
    for view in range(most):
        if view and distributed.broadcast(leader.steepen()) > ALIKE and view == 1 and wide:
            return
        chosen = distributed.broadcast(leader.fit_next(penalties))
        for learner in others:
            if view:
                learner.steepen()
            learner.fit_next((chosen,))
        penalties = tuple(penalty for penalty in PENALTIES if penalty >= chosen / 11)


def _weigh_views(held_out: Tensor, targets: Tensor, folds: Folds) -> list[float]:
    """From `[held-out samples, views, classes]`. On few samples the weights stay near equal."""
    samples, views, _ = held_out.shape
    if not samples or views == 1:
        return [1 / views] * views
    weights = folds.sample_weights[folds.held_out]
    roots = (weights / weights.mean()).sqrt()[:, None]
    design = (held_out.mT * roots[..., None]).flatten(0, 1).cpu().double().numpy()
    wanted = (targets[folds.held_out] * roots).flatten().cpu().double().numpy()
    pull = np.sqrt(PULL * np.mean((design.mean(1) - wanted) ** 2)) + 1e-6
    shares = nnls(np.vstack([design, pull * np.eye(views)]), np.append(wanted, np.full(views, pull / views)))[
        0
    ]
    shares = np.where(shares >= 0.1 * shares.max(), shares + 1e-9, 0)
    return distributed.broadcast((shares / shares.sum()).tolist())
