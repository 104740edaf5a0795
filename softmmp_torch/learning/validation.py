"""What a model keeps of its held-out samples: its calibration and its reject thresholds."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from softmmp_torch.learning.calibration import (
    calibrated_log_proba,
    fit_calibration,
    log_loss,
    rejection_curve,
)
from softmmp_torch.learning.folds import Folds


@dataclass(frozen=True)
class Validation:
    calibration: Tensor
    """The temperature and the power of `calibrated_log_proba`."""
    log_losses: Tensor
    """Before and after calibration."""
    confidence: Tensor
    wrong: Tensor
    weights: Tensor

    @property
    def error(self) -> float:
        return float((self.weights * self.wrong).double().sum() / self.weights.double().sum())

    def threshold(self, max_error: float) -> float:
        """The threshold that rejects least, with at most `max_error` errors among the rest.

        It is never below the least confidence seen, where nothing is known about the error.
        """
        thresholds, _, errors = rejection_curve(
            self.confidence.numpy(), self.wrong.numpy(), self.weights.numpy()
        )
        if errors.min() > max_error:
            raise ValueError(
                f"No threshold brings the validation error down to {max_error:g}; "
                f"the least within reach is {errors.min():.3g}."
            )
        return float(thresholds[(errors <= max_error).argmax()])


def validate(networks: Sequence[nn.Module], folds: Folds) -> Validation:
    """Run each fold's network on the samples that it never saw."""
    parts = []
    for fold in range(1, folds.n_folds):
        rows = folds.held_out_by == fold
        parts.append((*networks[fold](folds.x[0, rows]), folds.labels[rows], folds.sample_weights[rows]))
    scores, confidence, labels, weights = (torch.cat(part).cpu() for part in zip(*parts, strict=True))
    calibration = fit_calibration(scores, labels, weights)
    before_and_after = scores.log_softmax(1), calibrated_log_proba(scores, calibration)
    log_losses = torch.tensor([log_loss(log_p, labels, weights) for log_p in before_and_after])
    return Validation(calibration, log_losses, confidence, scores.argmax(1) != labels, weights)
