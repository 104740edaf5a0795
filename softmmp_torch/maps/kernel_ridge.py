"""An ensemble of kernel ridge regressions of the class indicators, each with its own feature
weights.

A member's weights come from the gradient of the member before it, as in Radhakrishnan and others'
recursive feature machines (2024). So columns that do not matter fade, and the kernel captures how
the others interact. A skewed column also enters as its rank.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from softmmp_torch.data.microaggregation import smoothed_quantiles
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
MIN_BAND = 128
"""A triangular product is cut into bands of at least so many rows."""
JITTER = 1e-4
"""Added to the diagonal of the landmarks' kernel. It keeps the coefficients small enough for
float32."""
MAX_LEVERAGE = 0.999
MAX_GROUP = 512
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
    return (
        matmul(x, -2 * landmarks.T)
        .add_(landmarks.square().sum(1))
        .add_(x.square().sum(1, keepdim=True))
    )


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
        standard = ((scaled - self.centres) / self.deviations).clamp(
            -CLIP_DEVIATIONS, CLIP_DEVIATIONS
        )
        if not len(self.ranked):
            return standard
        spans = (self.knots[:, 1:] - self.knots[:, :-1]).clamp(min=1e-6)
        passed = ((scaled[:, self.ranked, None] - self.knots[:, :-1]) / spans).clamp(0, 1)
        return torch.cat([standard, ((passed - 0.5) * self.rises).sum(2)], dim=1)

    def reconciled(self, warped: Tensor) -> Tensor:
        """Synthetic points, with each ranked column set to the value that has their rank."""
        standard, ranks = warped.tensor_split([len(self.centres)], dim=1)
        starts = self.rises.cumsum(1) - self.rises - self.rises.sum(1, keepdim=True) / 2
        passed = ((ranks[:, :, None] - starts) / self.rises.clamp(min=1e-6)).clamp(0, 1)
        scaled = standard * self.deviations + self.centres
        scaled[:, self.ranked] = self.knots[:, 0] + (passed * self.knots.diff()).sum(2)
        return self(scaled)


def fit_warp(scaled: Tensor, own_units: Tensor) -> Warp:
    """A column of two values stays as it is, or a rare category would outweigh all the rest."""
    ordered = scaled[:: 1 + len(scaled) // QUANTILE_SAMPLES].T.clone(
        memory_format=torch.contiguous_format
    )
    ordered[own_units] = ordered[own_units].sort().values
    measured = ((ordered.diff() > 0).sum(1) > 1) & own_units
    deviations = torch.where(measured, scaled.std(0, correction=0).clamp(min=1e-6), 1)
    centres = scaled.mean(0)
    skew = ((scaled - centres) / deviations).pow(3).mean(0).abs()
    ranked = (
        torch.where(measured, skew, -1)
        .topk(min(MAX_RANKED, int(measured.sum())))
        .indices.sort()
        .values
    )
    ordered = ordered[ranked].contiguous()
    quantiles = smoothed_quantiles(ordered.cpu().numpy(), np.linspace(0, 1, QUANTILE_KNOTS + 1))
    knots = torch.from_numpy(quantiles).to(scaled.device).contiguous()
    ranks = (
        torch.searchsorted(ordered, knots) + torch.searchsorted(ordered, knots, right=True)
    ) / 2
    rises = ranks.diff() * (knots.diff() > RESOLUTION) * (12**0.5 / ordered.shape[1])
    return Warp(centres=centres, deviations=deviations, ranked=ranked, knots=knots, rises=rises)


class KernelRidgeEnsemble(FittedModule):
    landmarks: Tensor
    """`[members, landmarks, warped columns]`: pseudo-inputs."""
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
        """The ensemble's predictions, `[samples, classes]`."""
        evidence = self.offset
        for member, kind in enumerate(self.order):
            weights = self.feature_weights[member]
            similarities = kernel(kind, warped * weights, self.landmarks[member] * weights)
            evidence = torch.addmm(evidence, similarities, self.coefficients[member])
        return evidence


def evidence_of(scaled: Tensor, warp: Warp, ensemble: KernelRidgeEnsemble) -> Tensor:
    return in_tiles(lambda rows: ensemble(warp(rows)), scaled, 4 * ensemble.landmarks.shape[1])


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


def solve(
    member: int,
    x: Tensor,
    landmarks: Tensor,
    targets: Tensor,
    weights: Tensor,
    groups: Sequence[Tensor],
    penalties: Sequence[float],
    error_weights: Tensor | None = None,
) -> Solution:
    """Kernel ridge regression by Nyström's method, for `[augmentations, samples, features]`.

    With L·Lᵀ the kernel among the landmarks, this is ridge regression on the features
    L⁻¹·k(landmarks, x). A constant feature makes the offset. The penalty is the one of least
    leave-one-out error, by `error_weights` or else by `weights`. The `groups`, as `group_rows`
    gives them, are left out whole.
    """
    augmentations, samples, _ = x.shape
    size = len(landmarks)
    whitening = _inverse_root(kernel(member, landmarks, landmarks), JITTER)
    roots = weights.sqrt()
    judged = weights if error_weights is None else error_weights
    gram = x.new_zeros(size + 1, size + 1, dtype=torch.float64)
    means = x.new_empty(size + 1, samples)
    for rows in slices(samples, max(1, KERNEL_BLOCK // (size * augmentations))):
        similarities = kernel(member, landmarks, x[:, rows].flatten(0, 1))
        basis = functional.pad(_lower_product(whitening, similarities), (0, 0, 0, 1), value=1.0)
        # For the leverages, a sample and its copies are taken for one, at their mean.
        means[:, rows] = basis.view(size + 1, augmentations, -1).mul_(roots[rows]).mean(1)
        for band in _bands(size + 1):  # Cholesky reads only the lower half.
            gram[band, : band.stop] += matmul(basis[band], basis[: band.stop].T)
    gram /= augmentations
    moments = means @ (roots[:, None] * targets)

    def solution(penalty: float, rows: slice) -> Solution:
        inverse = _inverse_root(gram.float(), penalty)
        solved = inverse.T @ (inverse @ moments)
        factors = _lower_product(inverse, means[:, rows])
        residuals = targets[rows] - (solved.T @ means[:, rows] / roots[rows]).T
        scaled = _left_out(factors, residuals * roots[rows, None], groups)
        left_out = scaled / roots[rows, None]
        error = float(left_out.square().sum(1) @ judged[rows])
        return Solution(penalty, whitening.T @ solved[:-1], solved[-1], residuals, left_out, error)

    step = 1 + samples // PENALTY_SAMPLES if len(penalties) > 1 and not groups else 1
    best = _best(solution(penalty, slice(None, None, step)) for penalty in penalties)
    return best if step == 1 else solution(best.penalty, slice(None))


def group_rows(numbers: Tensor) -> list[Tensor]:
    """Gather the rows that share a number, as one `[groups, size]` for each size above 1.

    A group of more than `MAX_GROUP` rows is cut into pieces.
    """
    order = numbers.cpu().argsort(stable=True)
    sizes = numbers.cpu()[order].unique_consecutive(return_counts=True)[1]
    starts = sizes.cumsum(0) - sizes
    by_size = defaultdict(list)
    for start, size in zip(starts[sizes > 1].tolist(), sizes[sizes > 1].tolist(), strict=True):
        for piece in order[start : start + size].tensor_split(-(-size // MAX_GROUP)):
            by_size[len(piece)].append(piece)
    return [torch.stack(pieces).to(numbers.device) for pieces in by_size.values()]


def _left_out(factors: Tensor, residuals: Tensor, groups: Sequence[Tensor]) -> Tensor:
    """Return the residuals that the samples would have, had each one's group been left out.

    With the hat matrix H = `factors`ᵀ·`factors`, a group's are (I - H)⁻¹ times its own, over its
    block of H.
    """
    leverages = factors.square().sum(0).clamp_(max=MAX_LEVERAGE)
    left_out = residuals / (1 - leverages[:, None])
    for rows in groups:
        own = factors.T[rows]
        identity = torch.eye(rows.shape[1], device=rows.device)
        system = identity - MAX_LEVERAGE * own @ own.mT
        left_out[rows] = torch.linalg.solve_ex(system, residuals[rows]).result
    return left_out


def _best(solutions: Iterator[Solution]) -> Solution:
    """The error has one valley along the penalties, so the search ends where it rises."""
    best = next(solutions)
    for solution in solutions:
        if solution.error >= best.error:
            break
        best = solution
    return best


def _inverse_root(system: Tensor, ridge: float) -> Tensor:
    """L⁻¹, for L·Lᵀ = `system` + `ridge`·I. In place, the ridge grows until it outweighs
    rounding."""
    for growth in range(12):
        system.diagonal().add_(ridge * 10**growth)
        if (inverse := inverse_root(system)) is not None:
            return inverse
    return torch.zeros_like(system)


def _lower_product(lower: Tensor, matrix: Tensor) -> Tensor:
    """`lower @ matrix`, without most of the work on the triangle's zeros."""
    return torch.cat(
        [matmul(lower[band, : band.stop], matrix[: band.stop]) for band in _bands(len(lower))]
    )


def _bands(size: int) -> list[slice]:
    return slices(size, max(MIN_BAND, -(-size // 6)))
