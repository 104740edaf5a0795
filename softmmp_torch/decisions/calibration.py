"""Calibration: from scores to probabilities, by temperature scaling with a bias for each class."""

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

POWERS = 0.2, 2.0
SLOPE_PRIOR, BIAS_PRIOR = 1.0, 0.3
"""The deviations of the normal priors on a covariate's slope, and on the rest of each class's bias."""


def calibrated_log_proba(scores: Tensor, calibration: Tensor, biases: Tensor) -> Tensor:
    """log softmax(bias - (gap / temperature) ^ power), a gap being a class's distance to the best score.

    The power tames the long tail of a density's gaps.
    """
    temperature, power = calibration
    gaps = (scores.amax(1, keepdim=True) - scores).clamp(min=1e-30)  # At 0 the power has no gradient.
    return (biases.to(scores.dtype) - (gaps / temperature) ** power).log_softmax(1)


@torch.enable_grad()
def fit_calibration(
    scores: Tensor, labels: Tensor, weights: Tensor, covariates: Tensor
) -> tuple[Tensor, Tensor]:
    """The temperature and the power, and the classes' biases, with the least log-loss.

    A class has few mistakes to learn its bias from. So the biases are mostly a linear function of
    `covariates`, `[classes, any]`, such as the log of each class's share.
    """
    scores, weights = scores.double(), weights.double() / weights.sum()
    size, covariates = 1 / float(weights.square().sum()), covariates.double() - covariates.double().mean(0)
    rivals = scores.scatter(1, scores.argmax(1, keepdim=True), -torch.inf).argmax(1)
    # As in Platt scaling, allow for one error more than was seen, or a clean sheet means certainty.
    smoothing = 1 / (len(labels) + 2)
    basis = torch.cat([SLOPE_PRIOR * covariates, BIAS_PRIOR * torch.eye(scores.shape[1])], dim=1)

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        x = torch.tensor(values, requires_grad=True)
        log_p = calibrated_log_proba(scores, x[:2].exp(), basis @ x[2:])
        own, other = (log_p.gather(1, classes[:, None])[:, 0] for classes in (labels, rivals))
        total = x[2:].square().sum() / 2 - size * own.lerp(other, smoothing) @ weights
        return total.item(), torch.autograd.grad(total, x)[0].numpy()

    typical = np.log(float((scores.amax(1) - scores.gather(1, rivals[:, None])[:, 0]).mean()) + 1e-12)
    bounds = [(typical - 12, typical + 6), tuple(np.log(POWERS)), *[(None, None)] * basis.shape[1]]
    start = np.append([typical - 2, 0.0], np.zeros(basis.shape[1]))
    x = torch.from_numpy(minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds).x)
    return x[:2].exp(), (basis @ x[2:]).float()


def log_loss(log_proba: Tensor, labels: Tensor, weights: Tensor) -> float:
    return -float((log_proba.gather(1, labels[:, None])[:, 0] * weights).sum() / weights.sum())
