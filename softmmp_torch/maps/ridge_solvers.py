"""Kernel ridge regression of the class indicators, with what each sample would get were it left out."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from softmmp_torch.linalg import inverse_root, matmul
from softmmp_torch.nn.tiling import slices

KERNEL_BLOCK = 2**22
"""Kernel values in one float32 product. Their sums are in float64."""
MAX_LEVERAGE = 0.95
PENALTY_SAMPLES = 1500
"""About this many samples choose among the penalties."""


@dataclass(frozen=True)
class Solution:
    penalty: float
    coefficients: Tensor
    """`[landmarks, classes]`."""
    offset: Tensor
    residuals: Tensor
    """`[samples, classes]`."""
    left_out: Tensor
    """The same, had each sample and its copies been left out."""
    error: float
    """Of those left-out values."""


def solve_exactly(kernel: Tensor, targets: Tensor, weights: Tensor, penalties: Sequence[float]) -> Solution:
    """With every sample for a landmark. The constant that is added to the kernel makes the offset."""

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
    kernel_of: Callable[[Tensor], Tensor],
    x: Tensor,
    landmarks: Tensor,
    targets: Tensor,
    weights: Tensor,
    penalties: Sequence[float],
) -> Solution:
    """Nyström's method, for `[versions, samples, features]`."""
    (versions, samples, _), size = x.shape, len(landmarks)
    among_landmarks = kernel_of(landmarks)
    centre, roots = among_landmarks.mean(0), weights[:, None].sqrt()
    gram, means = x.new_zeros(size + 1, size + 1, dtype=torch.float64), x.new_empty(samples, size + 1)
    for rows in slices(samples, max(1, KERNEL_BLOCK // (size * versions))):
        basis = x.new_ones(versions, len(roots[rows]), size + 1)
        torch.sub(kernel_of(x[:, rows].flatten(0, 1)).view(versions, -1, size), centre, out=basis[..., :-1])
        means[rows] = basis.mul_(roots[rows]).mean(0)
        flat = basis.flatten(0, 1).T.contiguous()
        for band in _bands(size + 1):  # Cholesky reads only the lower half.
            gram[band, : band.stop] += matmul(flat[band], flat[: band.stop].T)
    gram /= versions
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
