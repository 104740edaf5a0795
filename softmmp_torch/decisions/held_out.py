"""The record of the held-out samples, on which every promise rests."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class HeldOut:
    """The held-out samples, each as seen by a model that never trained on it."""

    calibration: Tensor
    log_losses: Tensor
    """Before and after calibration."""
    confidence: Tensor
    wrong: Tensor
    weights: Tensor
    repeats: Tensor
    """How often a typical sample occurs, as its duplicates add no evidence."""

    @property
    def error(self) -> float:
        return float((self.weights * self.wrong).double().sum() / self.weights.double().sum())
