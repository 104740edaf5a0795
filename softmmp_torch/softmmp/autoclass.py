"""AutoClass's choice of a component count: the best approximate marginal likelihood."""

import math

import torch
from torch import Tensor

from softmmp_torch.nn.mixture import statistics
from softmmp_torch.softmmp.em import (
    component_log_joint,
    fit_mixtures,
    maximize,
    posterior,
    seed_responsibilities,
    tally,
)

AUTOCLASS_COUNTS = 1, 2, 3, 4, 5, 6, 8, 12


def choose_counts(z: Tensor, weights: Tensor, floor: float, most: int, generator: torch.Generator) -> Tensor:
    """The most probable component count of each mixture, up to `most`, for centred samples."""
    sizes = (weights > 0).sum(1)
    weights = weights * (sizes / weights.sum(1))[:, None]
    evidence = []
    for count in AUTOCLASS_COUNTS:
        if count > min(most, z.shape[2]):
            break
        start = seed_responsibilities(z, weights, sizes.clamp(max=count), 2, count, generator)
        estimate = fit_mixtures(z, start, floor=floor, full=False, iterations=10)
        responsibilities = posterior(component_log_joint(estimate, statistics(z, full=False), floor))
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
    masses, components = estimate.masses.double(), responsibilities.shape[2]

    # Dirichlet(1) on the mixture's weights.
    total = masses.sum(2)
    assignments = math.lgamma(components) - (total + components).lgamma() + (masses + 1).lgamma().sum(2)

    # Normal-gamma on each feature, worth one sample of the whole class's mean and variance.
    n = masses[..., None]
    prior_variance = (z.square() @ weights[..., None])[..., 0] / weights.sum(1, keepdim=True) + floor
    prior_scatter = prior_variance[:, None, None].double()
    scatter = prior_scatter + n * (estimate.covariances + floor) + n / (n + 1) * estimate.means**2
    features = (
        ((n + 1) / 2).lgamma()
        - math.lgamma(0.5)
        + (prior_scatter.log() - (n + 1) * scatter.log() - (n + 1).log() - n * math.log(math.pi)) / 2
    )
    return assignments + features.sum((2, 3)) + entropy
