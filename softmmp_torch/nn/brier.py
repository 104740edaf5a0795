"""The Brier score, by which validation makes every choice."""

import torch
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
