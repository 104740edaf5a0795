"""An ensemble of kernel ridge regressions of the class indicators, each with its own feature weights.

A member's weights come from the gradient of the member before it, as in Radhakrishnan and others'
recursive feature machines (2024). So columns that do not matter fade, and the kernel captures how
the others interact. A skewed column also enters as its rank.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from softmmp_torch.linalg import inverse_root, matmul
from softmmp_torch.maps.scaling import RESOLUTION
from softmmp_torch.nn.tiling import in_tiles, slices
from softmmp_torch.states import FittedModule

QUANTILE_KNOTS = 12
QUANTILE_SAMPLES = 5000
CLIP_DEVIATIONS = 6
MAX_RANKED = 128
"""Columns that enter as their rank too: the most skewed ones."""
KERNEL_BLOCK = 2**22
"""Kernel values in one float32 product. Their sums are in float64."""
MAX_LEVERAGE = 0.95
PENALTY_SAMPLES = 1500
"""About this many samples choose among the penalties."""


def kernel(member: int, x: Tensor, landmarks: Tensor) -> Tensor:
    """The members have two Gaussian kernels, then Matérn's 3/2, then Laplace's.

    Later members see fewer columns, and may be rougher. The squared distances should average 2.
    """
    distances = squared_distances(x, landmarks)
    if member < 2:
        return (distances * -0.5).clamp_(min=-30).exp_()
    lengths = (distances + 1e-3).clamp_(1e-3, 900.0).sqrt_()
    return (1 + lengths) * (-lengths).exp_() if member == 2 else lengths.mul_(-0.5).exp_()


def squared_distances(x: Tensor, landmarks: Tensor) -> Tensor:
    return matmul(x, -2 * landmarks.T).add_(landmarks.square().sum(1)).add_(x.square().sum(1, keepdim=True))


class Warp(FittedModule):
    """Standardised columns, followed by the ranks of some, as piecewise linear functions."""

    centres: Tensor
    deviations: Tensor
    ranked: Tensor
    knots: Tensor
    """`[ranked columns, knots]`."""
    rises: Tensor
    """From each knot to the next."""

    def forward(self, scaled: Tensor) -> Tensor:
        standard = ((scaled - self.centres) / self.deviations).clamp(-CLIP_DEVIATIONS, CLIP_DEVIATIONS)
        if not len(self.ranked):
            return standard
        spans = (self.knots[:, 1:] - self.knots[:, :-1]).clamp(min=1e-6)
        passed = ((scaled[:, self.ranked, None] - self.knots[:, :-1]) / spans).clamp(0, 1)
        return torch.cat([standard, ((passed - 0.5) * self.rises).sum(2)], dim=1)


def fit_warp(scaled: Tensor, own_units: Tensor) -> Warp:
    """A column of two values stays as it is, or a rare category would outweigh all the rest."""
    ordered = scaled[:: 1 + len(scaled) // QUANTILE_SAMPLES].T.clone(memory_format=torch.contiguous_format)
    ordered[own_units] = ordered[own_units].sort().values
    measured = ((ordered.diff() > 0).sum(1) > 1) & own_units
    deviations = torch.where(measured, scaled.std(0, correction=0).clamp(min=1e-6), 1)
    centres = scaled.mean(0)
    skew = ((scaled - centres) / deviations).pow(3).mean(0).abs()
    ranked = torch.where(measured, skew, -1).topk(min(MAX_RANKED, int(measured.sum()))).indices.sort().values
    ordered = ordered[ranked].contiguous()
    places = torch.linspace(0, ordered.shape[1] - 1, QUANTILE_KNOTS + 1).round().long()
    knots = ordered[:, places.to(scaled.device)].contiguous()
    ranks = (torch.searchsorted(ordered, knots) + torch.searchsorted(ordered, knots, right=True)) / 2
    rises = ranks.diff() * (knots.diff() > RESOLUTION) * (12**0.5 / ordered.shape[1])
    return Warp(centres=centres, deviations=deviations, ranked=ranked, knots=knots, rises=rises)


class KernelRidgeEnsemble(FittedModule):
    landmarks: Tensor
    """`[landmarks, warped columns]`: training samples."""
    feature_weights: Tensor
    """`[members, warped columns]`."""
    kernels: Tensor
    """`[members]`: which `kernel` each has."""
    coefficients: Tensor
    """`[members, landmarks, classes]`."""
    offset: Tensor

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__(**tensors)
        self.order: list[int] = self.kernels.tolist()

    def forward(self, warped: Tensor) -> Tensor:
        """`[samples, classes]`."""
        evidence = self.offset
        for member, kind in enumerate(self.order):
            weights = self.feature_weights[member]
            similarities = kernel(kind, warped * weights, self.landmarks * weights)
            evidence = torch.addmm(evidence, similarities, self.coefficients[member])
        return evidence


def evidence_of(scaled: Tensor, warp: Warp, ensemble: KernelRidgeEnsemble) -> Tensor:
    return in_tiles(lambda rows: ensemble(warp(rows)), scaled, 4 * len(ensemble.landmarks))


@dataclass(frozen=True)
class Solution:
    penalty: float
    coefficients: Tensor
    """`[landmarks, classes]`."""
    offset: Tensor
    residuals: Tensor
    """`[samples, classes]`."""
    left_out: Tensor
    """The residuals, had each sample and its copies been left out."""
    error: float
    """The weighted squared error of those left-out residuals."""


def solve_exactly(kernel: Tensor, targets: Tensor, weights: Tensor, penalties: Sequence[float]) -> Solution:
    """Solve with every sample for a landmark. The constant that is added to the kernel makes the offset."""

    def solution(penalty: float) -> Solution:
        system, ridge = kernel + 1, (penalty / weights).clamp(1e-3, 1e6)
        system.diagonal().add_(ridge)
        inverse = _inverse_root(system, rounding=1e-5)
        coefficients = ((targets.T @ inverse.T) @ inverse).T
        residuals, left_out = coefficients * ridge[:, None], coefficients / inverse.square_().sum(0)[:, None]
        error = float(left_out.square().sum(1) @ weights)
        return Solution(penalty, coefficients, coefficients.sum(0), residuals, left_out, error)

    return _best(map(solution, penalties))


def solve_on_landmarks(
    member: int, x: Tensor, landmarks: Tensor, targets: Tensor, weights: Tensor, penalties: Sequence[float]
) -> Solution:
    """Nyström's method, for `[augmentations, samples, features]`."""
    (augmentations, samples, _), size = x.shape, len(landmarks)
    among_landmarks = kernel(member, landmarks, landmarks)
    centre, roots = among_landmarks.mean(0), weights[:, None].sqrt()
    gram, means = x.new_zeros(size + 1, size + 1, dtype=torch.float64), x.new_empty(samples, size + 1)
    for rows in slices(samples, max(1, KERNEL_BLOCK // (size * augmentations))):
        basis = x.new_ones(augmentations, len(roots[rows]), size + 1)
        values = kernel(member, x[:, rows].flatten(0, 1), landmarks)
        torch.sub(values.view(augmentations, -1, size), centre, out=basis[..., :-1])
        means[rows] = basis.mul_(roots[rows]).mean(0)
        flat = basis.flatten(0, 1).T.contiguous()
        for band in _bands(size + 1):  # Cholesky reads only the lower half.
            gram[band, : band.stop] += matmul(flat[band], flat[: band.stop].T)
    gram /= augmentations
    moments = (means.T @ (roots * targets)).double()

    def solution(penalty: float, rows: slice) -> Solution:
        system = gram.clone()
        system[:-1, :-1] += penalty * among_landmarks
        inverse = _inverse_root(system, rounding=1e-7 * size**0.5 * float(gram.diagonal()[:-1].mean()) + 1e-6)
        solved, inverse = (inverse.T @ (inverse @ moments)).float(), inverse.float()
        # A sample and its copies are taken for one, at their mean.
        leverage = matmul(means[rows], inverse.T).square_().sum(1, keepdim=True).clamp_(max=MAX_LEVERAGE)
        residuals = targets[rows] - means[rows] @ solved / roots[rows]
        left_out = residuals / (1 - leverage)
        error = float(left_out.square().sum(1) @ weights[rows])
        return Solution(penalty, solved[:-1], solved[-1] - centre @ solved[:-1], residuals, left_out, error)

    if len(penalties) > 1:
        some = slice(None, None, 1 + samples // PENALTY_SAMPLES)
        penalties = [_best(solution(penalty, some) for penalty in penalties).penalty]
    return solution(penalties[0], slice(None))


def _best(solutions: Iterator[Solution]) -> Solution:
    """The error has one valley along the penalties, so the search ends where it rises."""
    best = next(solutions)
    for solution in solutions:
        if solution.error >= best.error:
            break
        best = solution
    return best


def _inverse_root(system: Tensor, rounding: float) -> Tensor:
    """Adds as little to the diagonal as outweighs the rounding of float32 products."""
    for growth in range(12):
        system.diagonal().add_(rounding * 10**growth)
        if (inverse := inverse_root(system)) is not None:
            return inverse
    return torch.zeros_like(system)


def _bands(size: int) -> list[slice]:
    return slices(size, -(-size // 6))
