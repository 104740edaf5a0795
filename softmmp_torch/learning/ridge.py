"""Kernel ridge regression of the class indicators, with what each sample would get were it left out."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from softmmp_torch.nn.tiling import slices

BLOCK = 2**22
"""Kernel values held at a time."""


@dataclass(frozen=True)
class Solution:
    penalty: float
    coefficients: Tensor
    """`[landmarks, classes]`."""
    offset: Tensor
    left_out: Tensor
    """`[versions, samples, classes]`: each sample's values, had neither it nor its copies been trained on."""


def solve_exactly(
    kernel: Tensor, targets: Tensor, weights: Tensor, penalties: Sequence[float]
) -> Iterator[Solution]:
    """With every sample for a landmark. The constant that is added to the kernel makes the offset."""
    for penalty in penalties:
        system = kernel + 1
        system.diagonal().add_((penalty / weights).clamp(1e-3, 1e6))
        inverse = torch.cholesky_inverse(torch.linalg.cholesky_ex(system.mT).L)
        coefficients = inverse @ targets
        left_out = targets - coefficients / inverse.diagonal()[:, None]
        yield Solution(penalty, coefficients, coefficients.sum(0), left_out[None])


def solve_on_landmarks(
    kernel_of: Callable[[Tensor], Tensor],
    x: Tensor,
    landmarks: Tensor,
    targets: Tensor,
    weights: Tensor,
    penalties: Sequence[float],
) -> Iterator[Solution]:
    """Nyström's method, for `[versions, samples, features]`. The sums over the blocks are in float64."""
    size, versions = len(landmarks), len(x)
    among_landmarks = kernel_of(landmarks)
    centre = among_landmarks.mean(0)
    blocks = slices(x.shape[1], max(1, BLOCK // (size * versions)))

    def basis(rows: slice) -> Tensor:
        """`[versions, samples, landmarks + 1]`."""
        values = x.new_ones(versions, len(weights[rows]), size + 1)
        torch.sub(kernel_of(x[:, rows].flatten(0, 1)).view(versions, -1, size), centre, out=values[..., :-1])
        return values

    gram, moments = x.new_zeros(size + 1, size + 1).double(), x.new_zeros(size + 1, targets.shape[1]).double()
    for rows in blocks:
        roots = weights[rows, None].sqrt()
        weighted = basis(rows).mul_(roots)
        moments += weighted.sum(0).T.double() @ (roots * targets[rows]).double()
        _add_lower_half(gram, weighted.flatten(0, 1))

    for penalty in penalties:
        system = gram.clone()
        system[:-1, :-1] += penalty * versions * among_landmarks
        root = _cholesky(system, rounding=1e-7 * size**0.5 * float(gram.diagonal()[:-1].mean()) + 1e-6)
        solved = torch.cholesky_solve(moments, root).float()
        whitening = torch.linalg.solve_triangular(root, torch.eye(size + 1).to(root), upper=False).float().T
        parts = [_left_out(basis(rows), solved, whitening, targets[rows], weights[rows]) for rows in blocks]
        yield Solution(penalty, solved[:-1], solved[-1] - centre @ solved[:-1], torch.cat(parts, dim=1))


def _cholesky(system: Tensor, rounding: float) -> Tensor:
    """Adds as little to the diagonal as outweighs the rounding of float32 products."""
    for growth in range(12):
        system.diagonal().add_(rounding * 10**growth)
        root, failed = torch.linalg.cholesky_ex(system)
        if not failed:
            break
    return root


def _add_lower_half(gram: Tensor, rows: Tensor) -> None:
    """Cholesky reads no more, and torch has no product that skips the other half."""
    for band in slices(len(gram), -(-len(gram) // 4)):
        gram[band, : band.stop] += rows[:, band].T @ rows[:, : band.stop]


def _left_out(basis: Tensor, solved: Tensor, whitening: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Leaving out a sample's versions divides their residuals by 1 - their block of the hat matrix."""
    fitted = basis @ solved
    if LOO == 0:
        return fitted
    bands = slices(len(whitening), -(-len(whitening) // 4))  # The whitening is triangular.
    white = torch.cat([basis[..., : band.stop] @ whitening[: band.stop, band] for band in bands], dim=2)
    hat = torch.einsum("vsl,wsl->svw", white, white) * weights[:, None, None]
    kept = (1 + 1e-3) * torch.eye(len(basis)).to(hat) - hat
    return targets - torch.linalg.solve_ex(kept, (targets - fitted).transpose(0, 1)).result.transpose(0, 1)


LOO = 1
