"""From scores to probabilities and reject thresholds, all measured on held-out samples."""

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

BRIER_TOP_K = 12
"""The Brier score looks at this many of a sample's best classes. The rest add next to nothing."""


def brier_score(scores: Tensor, labels: Tensor, weights: Tensor) -> float:
    """The Brier score of `[samples, classes]` at their best temperature.

    Models are chosen by this. It follows the error rate closely, but is far less noisy, and unlike
    the log-loss it is not ruled by a few outliers.
    """
    best, classes = scores.topk(min(BRIER_TOP_K, scores.shape[1]))
    gaps = (best[:, :1] - best).T.contiguous()
    gaps = gaps / gaps[1].median().clamp(min=1e-12)
    truth = (classes == labels[:, None]).T
    sharpness = 2 ** torch.arange(-2, 7, 0.25, device=scores.device)[:, None, None]
    p = (-sharpness * gaps).clamp_(min=-30).softmax(1)
    losses = 1 + (p * (p - 2 * truth)).sum(1)
    return float((losses @ weights).min() / weights.sum())


def calibrated_log_proba(scores: Tensor, calibration: Tensor) -> Tensor:
    """log softmax(-(gap / temperature) ^ power), a gap being a class's distance to the best score.

    The power tames the long tail of a density's gaps. The order of the classes never changes.
    """
    temperature, power = calibration
    gaps = scores.amax(1, keepdim=True) - scores
    return (-((gaps / temperature) ** power)).log_softmax(1)


def fit_calibration(scores: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """The temperature and the power with the least log-loss."""
    scores, weights = scores.double(), weights.double() / weights.sum()
    rivals = scores.scatter(1, scores.argmax(1, keepdim=True), -torch.inf).argmax(1)
    # As in Platt scaling, allow for one error more than was seen, or a clean sheet means certainty.
    doubt = 1 / (len(labels) + 2)

    def loss(logs: np.ndarray) -> float:
        log_p = calibrated_log_proba(scores, torch.from_numpy(np.exp(logs)))
        return (1 - doubt) * log_loss(log_p, labels, weights) + doubt * log_loss(log_p, rivals, weights)

    typical = np.log(float((scores.amax(1) - scores.gather(1, rivals[:, None])[:, 0]).mean()) + 1e-12)
    bounds = [(typical - 12, typical + 6), (np.log(0.2), np.log(2.0))]
    result = minimize(loss, np.array([typical - 2, 0.0]), method="L-BFGS-B", bounds=bounds)
    return torch.from_numpy(np.exp(result.x))


def log_loss(log_proba: Tensor, labels: Tensor, weights: Tensor) -> float:
    return -float((log_proba.gather(1, labels[:, None])[:, 0] * weights).sum() / weights.sum())


def rejection_curve(
    confidence: np.ndarray, wrong: np.ndarray, weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Every distinct threshold, rising, with the share it rejects and the error among the rest."""
    weights = np.ones(len(wrong)) if weights is None else weights.astype(np.float64)
    thresholds, level = np.unique(confidence, return_inverse=True)
    accepted = np.bincount(level, weights)[::-1].cumsum()[::-1]
    errors = np.bincount(level, weights * wrong)[::-1].cumsum()[::-1]
    return thresholds, 1 - accepted / accepted[0], errors / accepted
