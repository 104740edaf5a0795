"""The first κ and β of Eq. 1, which complete the EM fits into the start of the rounds."""

import math

import torch
from torch import Tensor

from softmmp_torch.data.folds import Folds
from softmmp_torch.nn.mixture import diagonal_coefficients
from softmmp_torch.softmmp.evaluator.densities import fold_densities
from softmmp_torch.softmmp.start import Mixtures
from softmmp_torch.states import Tensors

Scale = tuple[float | str, float | str]
"""The user's first κ and β. Either may be "auto"."""


def make_start(
    fits: Mixtures, floor: float, counts: Tensor, biases: Tensor, folds: Folds, scale: Scale
) -> Tensors:
    """All that the rounds start from. `biases` are added to the problems' log-densities, as priors
    are."""
    kappa, beta = scale
    log_beta, pivot = initial_scale(fits, floor, folds)
    if not isinstance(beta, str):
        log_beta = torch.full_like(log_beta, math.log(beta))
    log_kappa = math.log(math.log(2)) - log_beta.exp() * pivot  # f = ½ at the pivot
    if not isinstance(kappa, str):
        log_kappa = torch.full_like(log_kappa, math.log(kappa))
    start = {
        **vars(fits.frames),
        "logits": fits.logits,
        "means": fits.means,
        "variances": fits.variances,
        "floor": torch.tensor(floor, dtype=torch.float64),
        "counts": counts,
        "log_kappa": log_kappa + log_beta.exp() * biases,
        "log_beta": log_beta,
        "pivot": pivot,
    }
    return {name: tensor.contiguous() for name, tensor in start.items()}


def initial_scale(start: Mixtures, floor: float, folds: Folds) -> tuple[Tensor, Tensor]:
    """Every problem's first log β, and its pivot: the log-density at which f should be ½.

    The pivot lies midway between the median own-class and the median best-rival log-density, and
    the score differs by 2 between those. A fold's classes share both, so step 0 is the EM
    classifier.
    """
    some = torch.randperm(len(folds.labels), generator=torch.Generator().manual_seed(0))[:10_000]
    some = some.to(folds.labels.device)
    x = folds.x[:, -1, some]
    labels = folds.labels[some]
    coefficients = diagonal_coefficients(start.logits, start.means, start.variances + floor)
    densities = fold_densities(start.frames, coefficients[:, None], x).view(
        folds.n_folds, -1, len(some)
    )
    index = labels.expand(folds.n_folds, 1, -1)
    own = densities.gather(1, index)[:, 0].quantile(0.5, dim=1)
    rival = densities.scatter(1, index, -torch.inf).amax(1).quantile(0.5, dim=1)
    beta = 2 / (own - rival).clamp(min=1)
    pivot = (own + rival) / 2
    return beta.log().repeat_interleave(folds.n_classes), pivot.repeat_interleave(folds.n_classes)
