"""The part of the map that learns from the labels: for each class, how much a sample speaks for it.

It is the weighted mean of a few kernel ridge regressions, called views. Each view has its own gain
on every column, taken from how steeply the view before it depends on that column (after
Radhakrishnan and others' recursive feature machines, 2024). So columns that do not matter fade,
and the kernel captures how the others interact. A skewed column also enters as its rank.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor

from softmmp_torch.learning.fitted import Fitted
from softmmp_torch.learning.ridge import Solution, solve_exactly, solve_on_landmarks

VIEWS = 4
KNOTS = 12
MOST_RANKED = 128
"""Columns that enter as their rank too: the most skewed ones."""
LARGEST_EXACT = 1600
LANDMARKS = 1000
LANDMARKS_OF_ONE_VIEW = 1600
MOST_ROWS = 120_000
"""Distorted copies included."""
PENALTIES = 0.003, 0.03, 0.3, 2.0
EVEN, WIDE = 0.8, 100
"""Gains that are this like the first view's, in a table this wide, would only repeat it."""
GAMMA = 0.5
PULL = 20.0
"""Towards equal weights for the views, in squared errors."""


def kernel(view: int, distances: Tensor) -> Tensor:
    """Of squared distances, which average 2. Later views see fewer columns, and can afford to be rougher."""
    if view < 2:
        return (distances * -GAMMA).clamp_(min=-30).exp_()
    lengths = (distances + 1e-3).clamp_(1e-3, 900).sqrt_()
    return (1 + lengths) * (-lengths).exp_() if view == 2 else lengths.mul_(-0.5).exp_()


def squared_distances(x: Tensor, landmarks: Tensor) -> Tensor:
    return torch.addmm(landmarks.square().sum(1), x, landmarks.T, alpha=-2).add_(
        x.square().sum(1, keepdim=True)
    )


class Warp(Fitted):
    """Standardised columns, followed by the ranks of some, as piecewise linear functions."""

    centres: Tensor
    deviations: Tensor
    ranked: Tensor
    knots: Tensor
    """`[ranked columns, knots]`."""
    rises: Tensor
    """From each knot to the next."""

    def forward(self, scaled: Tensor) -> Tensor:
        standard = ((scaled - self.centres) / self.deviations).clamp(-6, 6)
        if not len(self.ranked):
            return standard
        spans = (self.knots[:, 1:] - self.knots[:, :-1]).clamp(min=1e-6)
        passed = ((scaled[:, self.ranked, None] - self.knots[:, :-1]) / spans).clamp(0, 1)
        return torch.cat([standard, ((passed - 0.5) * self.rises).sum(2)], dim=1)


def fit_warp(scaled: Tensor, shared_units: bool) -> Warp:
    """A column of two values stays as it is, or a rare category would outweigh all the rest."""
    ordered = scaled[:: 1 + len(scaled) // 5000].T.sort().values
    measured = ((ordered.diff() > 0).sum(1) > 1) & (not shared_units)
    deviations = torch.where(measured, scaled.std(0, correction=0).clamp(min=1e-6), 1)
    centres = scaled.mean(0)
    skew = ((scaled - centres) / deviations).pow(3).mean(0).abs()
    ranked = torch.where(measured, skew, -1).topk(min(MOST_RANKED, int(measured.sum()))).indices.sort().values
    ordered = ordered[ranked].contiguous()
    knots = ordered[
        :, torch.linspace(0, ordered.shape[1] - 1, KNOTS + 1).round().long().to(scaled.device)
    ].contiguous()
    ranks = (torch.searchsorted(ordered, knots) + torch.searchsorted(ordered, knots, right=True)) / 2
    rises = ranks.diff() * (12**0.5 / ordered.shape[1])
    return Warp(centres=centres, deviations=deviations, ranked=ranked, knots=knots, rises=rises)


class Views(Fitted):
    landmarks: Tensor
    """`[landmarks, warped columns]`: training samples."""
    gains: Tensor
    """`[views, warped columns]`."""
    kinds: Tensor
    """`[views]`: which `kernel` each has."""
    coefficients: Tensor
    """`[views, landmarks, classes]`."""
    offset: Tensor

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__(**tensors)
        self.order: list[int] = self.kinds.tolist()

    def forward(self, warped: Tensor) -> Tensor:
        """`[samples, classes]`."""
        evidence = self.offset
        for view, kind in enumerate(self.order):
            distances = squared_distances(warped * self.gains[view], self.landmarks * self.gains[view])
            evidence = torch.addmm(evidence, kernel(kind, distances), self.coefficients[view])
        return evidence


@dataclass
class Learner:
    """One fold's views, fitted one after the other."""

    x: Tensor
    """`[versions, samples, warped columns]`. Duplicates are merged, and rare classes come first."""
    targets: Tensor
    weights: Tensor
    sources: Tensor
    """For each warped column, the column that it comes from."""
    most_landmarks: int

    def __post_init__(self) -> None:
        self.exact = len(self.x) == 1 and self.x.shape[1] <= LARGEST_EXACT
        self.landmarks = self.x[0] if self.exact else self.x.flatten(0, 1)[: self.most_landmarks]
        self.gains = (self.sources == torch.arange(len(self.sources), device=self.x.device)).float()
        self.variances = self.x[0].var(0, correction=0)
        self.fitted: list[tuple[Tensor, Solution]] = []

    def fit_next(self, penalties: tuple[float, ...]) -> float:
        """Add a view with the penalty that errs least on left-out samples, and return that penalty."""
        view = len(self.fitted)
        gains = self.gains / (self.gains.square() @ self.variances).sqrt().clamp(min=1e-12)
        landmarks = self.landmarks * gains

        def kernel_of(x: Tensor) -> Tensor:
            return kernel(view, squared_distances(x, landmarks))

        if self.exact:
            solve = partial(solve_exactly, kernel_of(landmarks), self.targets, self.weights)
        else:
            solve = partial(
                solve_on_landmarks, kernel_of, self.x * gains, landmarks, self.targets, self.weights
            )
        best, least = None, torch.inf
        for solution in solve(penalties):
            error = float((solution.left_out[0] - self.targets).square().sum(1) @ self.weights)
            if best is not None and not error < least:
                break
            best, least = solution, error
        assert best is not None
        self.fitted.append((gains, best))
        return best.penalty

    def steepen(self) -> float:
        """Take the next gains from the last view's slopes. Returns how alike the two are, up to 1."""
        gains, solution = self.fitted[-1]
        x, landmarks = self.x[0, :400] * gains, self.landmarks * gains
        coefficients = solution.coefficients
        if coefficients.shape[1] > 6:  # A few random mixtures of the classes have the same slopes on average.
            coefficients = coefficients @ torch.randn(
                coefficients.shape[1], 6, generator=torch.Generator().manual_seed(0)
            ).to(x)
        distances = squared_distances(x, landmarks)
        steepness = kernel(0, distances) if len(self.fitted) < 3 else (-distances.relu().sqrt()).exp()
        pulls = steepness * coefficients.T[:, None]
        slopes = (pulls @ landmarks - pulls.sum(2, keepdim=True) * x).square().mean((0, 1)).sqrt() * gains
        # The first view has no ranks, which then start out as their columns do.
        self.gains = torch.where(gains > 0, slopes, slopes[self.sources] * (len(self.fitted) == 1))
        change = torch.where(gains > 0, slopes / gains, 0).square()
        before = gains.square() * self.variances
        return float((before @ change).square() / (before @ change.square()).clamp(min=1e-37))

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

    def left_out(self, shares: list[float]) -> Tensor:
        return torch.stack(
            [share * fit.left_out for share, (_, fit) in zip(shares, self.fitted, strict=True)]
        ).sum(0)


def weigh_views(evidence: Tensor, targets: Tensor, weights: Tensor) -> list[float]:
    """From each view's `[samples, classes]` on held-out samples. On few of them, the weights stay near equal."""
    roots, views = (weights / weights.mean()).sqrt()[:, None], len(evidence)
    design = (evidence * roots).flatten(1).T.cpu().double().numpy()
    wanted = (targets * roots).flatten().cpu().double().numpy()
    pull = np.sqrt(PULL * np.mean((design.mean(1) - wanted) ** 2) * 6)
    shares = nnls(np.vstack([design, pull * np.eye(views)]), np.append(wanted, np.full(views, pull / views)))[
        0
    ]
    shares = np.where(shares >= 0.1 * shares.max(), shares + 1e-9, 0)
    return (shares / shares.sum()).tolist()
