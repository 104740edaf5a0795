"""EM for a batch of Gaussian mixtures, each on its own padded and weighted samples.

Samples are `[mixtures, features, samples]` with weights `[mixtures, samples]`, and responsibilities
`[mixtures, restarts, components, samples]`. Either step is one product with the samples'
statistics.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from softmmp_torch import distributed
from softmmp_torch.checks import MIN_SUBJECTS
from softmmp_torch.linalg import k_means, matmul
from softmmp_torch.nn.mixture import ABSENT, diagonal_coefficients, pack, statistics

MIN_COMPONENT_WEIGHT = 1e-6
"""A component with less than this share of its mixture's weight is dropped."""
AUTOCLASS_COUNTS = 1, 2, 3, 4, 5, 6, 8, 12


@dataclass(frozen=True)
class Estimate:
    """Maximum-likelihood parameters, each `[mixtures, restarts, components, ...]`."""

    masses: Tensor
    means: Tensor
    covariances: Tensor
    """Variances, or whole matrices. The floor is not yet added."""

    @property
    def logits(self) -> Tensor:
        shares = self.masses / self.masses.sum(-1, keepdim=True)
        return torch.where(shares > MIN_COMPONENT_WEIGHT, shares.log(), ABSENT)

    def coefficients(self, floor: float) -> Tensor:
        if self.covariances.ndim == self.means.ndim:
            return diagonal_coefficients(self.logits, self.means, self.covariances + floor)
        size = self.means.shape[-1]
        ridge = floor * torch.eye(size).to(self.means)
        root = torch.linalg.cholesky_ex((self.covariances + ridge).double()).L
        inverse = torch.linalg.solve_triangular(root, torch.eye(size).to(root), upper=False).to(
            self.means
        )
        precision = inverse.mT @ inverse
        linear = (precision @ self.means[..., None])[..., 0]
        log_root = root.diagonal(dim1=-2, dim2=-1).log().sum(-1).to(self.means)
        spread = (linear * self.means).sum(-1) + 2 * log_root + size * math.log(2 * math.pi)
        return torch.cat([pack(-precision / 2), linear, (self.logits - spread / 2)[..., None]], -1)


def fit_mixtures(
    z: Tensor,
    responsibilities: Tensor,
    *,
    floor: float,
    full: bool,
    iterations: int,
    subject_weights: Tensor | None = None,
) -> Estimate:
    """Alternate M and E from the given weighted responsibilities, and end on an M-step.

    `subject_weights`, `[mixtures, samples]`, are the total weights of the samples' subjects. With
    them, a component of fewer than `MIN_SUBJECTS` is dropped, and EM goes on until none is left.
    """
    lifted = statistics(distributed.shard(z), full=full)
    responsibilities = distributed.shard(responsibilities)
    weights = responsibilities.sum(2, keepdim=True)
    while True:
        estimate = maximize(
            distributed.all_reduce(tally(lifted, responsibilities)), z.shape[1], full=full
        )
        scarce = torch.zeros_like(estimate.masses, dtype=torch.bool)
        if subject_weights is not None:
            scarce = _scarce_components(
                estimate.masses, responsibilities, distributed.shard(subject_weights)
            )
        if iterations <= 0 and not scarce.any():
            return estimate
        estimate = replace(estimate, masses=estimate.masses.masked_fill(scarce, 0))
        responsibilities = posterior(estimate, lifted, floor).mul_(weights)
        iterations -= 1


def _scarce_components(masses: Tensor, responsibilities: Tensor, subject_weights: Tensor) -> Tensor:
    """The components that are means of too few subjects, but for each mixture's largest.

    The count is a lower bound on Kish's effective size, so one large group does not pass for many.
    """
    squares = distributed.all_reduce(responsibilities @ subject_weights[:, None, :, None])[..., 0]
    sizes = masses.square() / squares.clamp(min=1e-30)
    scarce = (masses > 0) & (sizes < MIN_SUBJECTS - 0.01)
    return scarce.scatter(2, sizes.argmax(2, keepdim=True), False)


def posterior(estimate: Estimate, lifted: Tensor, floor: float) -> Tensor:
    """The E-step: a softmax of log wₖ + log N(z | k), with exact zeros in place of slow
    subnormals."""
    coefficients = estimate.coefficients(floor)
    joint = matmul(coefficients.flatten(1, 2), lifted).unflatten(1, coefficients.shape[1:3])
    odds = joint.sub_(joint.amax(2, keepdim=True)).clamp_(min=-30).exp_()
    odds = torch.threshold_(odds, 1e-12, 0.0)
    return odds.div_(odds.sum(2, keepdim=True))


def tally(lifted: Tensor, responsibilities: Tensor) -> Tensor:
    """The sum of each component's statistics: all that the M-step needs of the samples."""
    return matmul(responsibilities.flatten(1, 2), lifted.mT).unflatten(
        1, responsibilities.shape[1:3]
    )


def maximize(sums: Tensor, size: int, *, full: bool) -> Estimate:
    masses = sums[..., -1]
    squares, means = (sums[..., :-1] / masses[..., None].clamp(min=1e-20)).tensor_split([-size], -1)
    if not full:
        return Estimate(masses, means, (squares - means**2).clamp(min=0))
    rows, columns = torch.triu_indices(size, size, device=sums.device)
    moments = squares.new_empty(*means.shape, size)
    moments[..., rows, columns] = moments[..., columns, rows] = squares
    # Rounding in the subtraction below must not outweigh the floor, however far out a component is.
    moments.diagonal(dim1=-2, dim2=-1).mul_(1 + 1e-5)
    return Estimate(masses, means, moments - means[..., None] * means[..., None, :])


def choose_counts(
    z: Tensor, weights: Tensor, floor: float, most: int, generator: torch.Generator
) -> Tensor:
    """The most probable component count of each mixture, up to `most`, for centred samples."""
    sizes = (weights > 0).sum(1)
    weights = weights * (sizes / weights.sum(1))[:, None]
    evidence = []
    for count in AUTOCLASS_COUNTS:
        if count > min(most, z.shape[2]):
            break
        start = k_means(z, weights, sizes.clamp(max=count), 2, count, generator)
        estimate = fit_mixtures(z, start, floor=floor, full=False, iterations=10)
        responsibilities = posterior(estimate, statistics(z, full=False), floor)
        evidence.append(cheeseman_stutz(z, weights, responsibilities, floor).amax(1))
    return sizes.new_tensor(AUTOCLASS_COUNTS)[torch.stack(evidence).argmax(0)].minimum(sizes)


def cheeseman_stutz(z: Tensor, weights: Tensor, responsibilities: Tensor, floor: float) -> Tensor:
    """log p(X) ≈ log p(X, R) + log p(X | θ) - log p(X, R | θ), `[mixtures, restarts]`.

    The first term is the exact marginal likelihood of the data completed by the responsibilities
    R, under conjugate priors. At EM's fixed point the other two add up to the entropy of R.
    """
    weighted = responsibilities * weights[:, None, None]
    entropy = -torch.xlogy(weighted, responsibilities).sum((2, 3))
    estimate = maximize(tally(statistics(z, full=False), weighted), z.shape[1], full=False)
    masses = estimate.masses.double()
    components = responsibilities.shape[2]

    # Dirichlet(1) on the mixture's weights.
    total = masses.sum(2)
    assignments = (
        math.lgamma(components) - (total + components).lgamma() + (masses + 1).lgamma().sum(2)
    )

    # Normal-gamma on each feature, worth one sample of the whole class's mean and variance.
    n = masses[..., None]
    prior_variance = (z.square() @ weights[..., None])[..., 0] / weights.sum(
        1, keepdim=True
    ) + floor
    prior_scatter = prior_variance[:, None, None].double()
    scatter = prior_scatter + n * (estimate.covariances + floor) + n / (n + 1) * estimate.means**2
    features = (
        ((n + 1) / 2).lgamma()
        - math.lgamma(0.5)
        + (prior_scatter.log() - (n + 1) * scatter.log() - (n + 1).log() - n * math.log(math.pi))
        / 2
    )
    return assignments + features.sum((2, 3)) + entropy
