"""An ensemble of kernel ridge regressions of the class indicators, each with its own feature weights.

A member's weights come from the gradient of the member before it, as in Radhakrishnan and others'
recursive feature machines (2024). So columns that do not matter fade, and the kernel captures how
the others interact. A skewed column also enters as its rank.
"""

import torch
from torch import Tensor

from softmmp_torch.linalg import matmul
from softmmp_torch.nn.tiling import in_tiles
from softmmp_torch.states import FittedModule

QUANTILE_KNOTS = 12
QUANTILE_SAMPLES = 5000
CLIP_DEVIATIONS = 6
MAX_RANKED = 128
"""Columns that enter as their rank too: the most skewed ones."""


def kernel(member: int, distances: Tensor) -> Tensor:
    """Of squared distances, which average 2: two Gaussian kernels, then Matérn's 3/2, then Laplace's.

    Later members see fewer columns, and may be rougher.
    """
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
    ordered = scaled[:: 1 + len(scaled) // QUANTILE_SAMPLES].T.sort().values
    measured = ((ordered.diff() > 0).sum(1) > 1) & own_units
    deviations = torch.where(measured, scaled.std(0, correction=0).clamp(min=1e-6), 1)
    centres = scaled.mean(0)
    skew = ((scaled - centres) / deviations).pow(3).mean(0).abs()
    ranked = torch.where(measured, skew, -1).topk(min(MAX_RANKED, int(measured.sum()))).indices.sort().values
    ordered = ordered[ranked].contiguous()
    places = torch.linspace(0, ordered.shape[1] - 1, QUANTILE_KNOTS + 1).round().long()
    knots = ordered[:, places.to(scaled.device)].contiguous()
    ranks = (torch.searchsorted(ordered, knots) + torch.searchsorted(ordered, knots, right=True)) / 2
    rises = ranks.diff() * (12**0.5 / ordered.shape[1])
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
            distances = squared_distances(
                warped * self.feature_weights[member], self.landmarks * self.feature_weights[member]
            )
            evidence = torch.addmm(evidence, kernel(kind, distances), self.coefficients[member])
        return evidence


def evidence_of(scaled: Tensor, warp: Warp, ensemble: KernelRidgeEnsemble) -> Tensor:
    return in_tiles(lambda rows: ensemble(warp(rows)), scaled, 4 * len(ensemble.landmarks))
